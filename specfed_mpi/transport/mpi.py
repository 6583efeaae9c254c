"""The transport over MPI's collectives."""

import faulthandler
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import mpi4py
import numpy as np

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.system.launch import check_launcher
from specfed_mpi.transport.heartbeat import Heartbeat
from specfed_mpi.transport.link import Reply
from specfed_mpi.transport.wire import Operation

_HEADER = np.dtype([("size", "<u4"), ("status", "u1"), ("seconds", "<f4"), ("rows", "<u2")])
_IDLE_SECONDS = 5.0  # after which a waiting rank, such as a notebook's, looks less often


@contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """For MPI calls that block, and hold the GIL while they do."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class MpiLink:
    def __init__(self, timeout: float, on_alarm: Callable[[], None] = lambda: None) -> None:
        mpi4py.rc(initialize=False, finalize=False)
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError):
            raise InputError(
                "No MPI library was found. Load your site's MPI module, or: pip install mpich"
            ) from None
        self._mpi = MPI
        vendor, version = MPI.get_vendor()
        self.library = f"{vendor} {'.'.join(map(str, version))}"
        check_launcher(self.library)
        with _exit_after(timeout):
            MPI.Init_thread(MPI.THREAD_SERIALIZED)
            self._comm = MPI.COMM_WORLD
            beats = self._comm.Dup()
        self.rank, self.size, self.host = self._comm.rank, self._comm.size, socket.gethostname()
        self.names = [f"rank {rank}" for rank in range(self.size)]
        self._awaits_replies = False
        self._lock = threading.Lock()
        self.heartbeat = Heartbeat(beats, self._lock, timeout, self._on_silence)
        self.heartbeat.on_alarm = on_alarm

    def _on_silence(self, rank: int) -> None:
        self.abort(
            f"{self.names[rank]} has not answered for {self.heartbeat.timeout:g} s (--timeout). "
            "Finished generations are saved; the same command with the same --out resumes."
        )

    def abort(self, message: str) -> NoReturn:
        print(f"error: {message}", file=sys.stderr, flush=True)
        time.sleep(0.2)  # a launcher drops output that it has not yet forwarded
        with self._lock:
            self._comm.Abort(JobEnd.exit_code)
        os._exit(JobEnd.exit_code)

    def _complete(self, start: Callable[..., Any], *arguments: Any) -> None:
        """Polls, because a blocking call spins and takes a core from whoever is working."""
        with self._lock:
            request = start(*arguments)
        began = time.perf_counter()
        while True:
            self.heartbeat.progress()
            with self._lock:
                # A collective has several steps, and each test advances only one.
                if any(request.Test() for _ in range(4)):
                    return
            waited = time.perf_counter() - began
            if waited < 2e-4:
                os.sched_yield()
            else:
                time.sleep(min(waited / 20, 1e-3 if waited < _IDLE_SECONDS else 1e-2))

    def broadcast(self, request: bytes) -> None:
        if self._awaits_replies:  # an error cut the last exchange short
            self.gather()
        self._complete(self._comm.Ibcast, np.array([len(request)], "<u4").view(np.uint8))
        self._complete(self._comm.Ibcast, bytearray(request))
        self._awaits_replies = True
        self.heartbeat.request_number += 1

    def receive(self) -> memoryview:
        size = np.zeros(1, "<u4")
        self._complete(self._comm.Ibcast, size.view(np.uint8))
        request = bytearray(int(size[0]))
        self._complete(self._comm.Ibcast, request)
        self.heartbeat.request_number += 1
        return memoryview(request)

    def reply(self, reply: Reply) -> None:
        fields = len(reply.data), reply.status, reply.seconds, min(reply.rows, 2**16 - 1)
        header = np.array([fields], _HEADER)
        self._complete(self._comm.Igather, header.view(np.uint8), None)
        self._complete(self._comm.Igatherv, reply.data, None)

    def gather(self) -> list[Reply]:
        headers = np.zeros(self.size, _HEADER)
        self._complete(self._comm.Igather, bytes(_HEADER.itemsize), headers.view(np.uint8))
        sizes = headers["size"].tolist()
        data = np.empty(sum(sizes), np.uint8)
        self._complete(self._comm.Igatherv, b"", (data, sizes))
        self._awaits_replies = False
        parts = np.split(data, np.cumsum(sizes)[:-1])
        return [
            Reply(part.data, *header[1:])
            for part, header in zip(parts[1:], headers[1:].tolist(), strict=True)
        ]

    @contextmanager
    def turn(self, ranks: list[int]) -> Iterator[None]:
        place = ranks.index(self.rank)
        if place:
            self._complete(self._comm.Irecv, bytearray(), ranks[place - 1])
        try:
            yield
        finally:
            if place + 1 < len(ranks):
                self._complete(self._comm.Isend, b"", ranks[place + 1])

    def close(self) -> None:
        if self.rank == 0:
            self.broadcast(bytes([Operation.STOP]))
        self.heartbeat.close()
        with _exit_after(self.heartbeat.timeout):
            self._mpi.Finalize()
