"""The transport over MPI. Messages go point to point, so no worker waits for another."""

import faulthandler
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import mpi4py

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.system.launch import check_launcher
from specfed_mpi.transport.bell import Bell
from specfed_mpi.transport.heartbeat import Heartbeat
from specfed_mpi.transport.link import REPLY_HEADER, Reply
from specfed_mpi.transport.wire import Operation

_IDLE_SECONDS = 5.0  # after which a waiting rank, such as a notebook's, looks less often
_LONGEST_WAIT = 0.05  # seconds, for a bell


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
            self._bell = Bell(self._comm.allgather)
        self.rank, self.size, self.host = self._comm.rank, self._comm.size, socket.gethostname()
        self.names = [f"rank {rank}" for rank in range(self.size)]
        self._in_flight = self._forgotten = 0  # requests
        self._sending: list[Any] = []
        self._lock = threading.Lock()
        self.heartbeat = Heartbeat(beats, self._lock, timeout, self._on_silence)
        self.heartbeat.on_alarm = on_alarm

    def _on_silence(self, rank: int | None) -> None:
        what = (
            "No rank has made progress" if rank is None else f"{self.names[rank]} has not answered"
        )
        self.abort(
            f"{what} for {self.heartbeat.timeout:g} s (--timeout). "
            "Finished generations are saved; the same command with the same --out resumes."
        )

    def abort(self, message: str) -> NoReturn:
        print(f"error: {message}", file=sys.stderr, flush=True)
        time.sleep(0.2)  # a launcher drops output that it has not yet forwarded
        with self._lock:
            self._comm.Abort(JobEnd.exit_code)
        os._exit(JobEnd.exit_code)

    def _poll(self, attempt: Callable[[], Any], is_rung: bool = False) -> Any:
        """Polls, because a blocking call spins and takes a core from whoever is working."""
        began = time.perf_counter()
        while True:
            self.heartbeat.progress()
            with self._lock:
                self._sending = [request for request in self._sending if not request.Test()]
                # An attempt that finds nothing may still be what delivers the message.
                if result := attempt() or attempt():
                    return result
            waited = time.perf_counter() - began
            if waited < 2e-4:
                os.sched_yield()
            elif is_rung and not self._sending:
                if self._bell.wait(min(4 * waited, _LONGEST_WAIT)):
                    began = time.perf_counter()
            else:
                time.sleep(min(waited / 20, 1e-3 if waited < _IDLE_SECONDS else 1e-2))

    def _send(self, data: bytes, ranks: Sequence[int]) -> None:
        with self._lock:
            self._sending += [self._comm.Isend(data, rank) for rank in ranks]
        for rank in ranks:
            self._bell.ring(rank)

    def _receive(self, rank: int) -> memoryview:
        status = self._mpi.Status()
        self._bell.wait(0)  # unheard rings would in time fill their sender's buffer
        with self.heartbeat.waiting():
            message = self._poll(
                lambda: self._comm.Improbe(rank, status=status), rank in self._bell.neighbours
            )
        with self._lock:
            request = message.Irecv(data := bytearray(status.Get_count()))
        self._poll(request.Test)
        return memoryview(data)

    def broadcast(self, request: bytes) -> None:
        self._send(request, range(1, self.size))
        self._in_flight += 1
        self.heartbeat.request_number += 1

    def receive(self) -> memoryview:
        request = self._receive(0)
        self.heartbeat.request_number += 1
        return request

    def reply(self, reply: Reply) -> None:
        header = REPLY_HEADER.pack(reply.status, reply.seconds, min(reply.rows, 2**16 - 1))
        self._send(header + reply.data, [0])

    def gather(self) -> list[Reply]:
        for _ in range(self._forgotten + 1):
            messages = [self._receive(rank) for rank in range(1, self.size)]
            self._in_flight -= 1
        self._forgotten = 0
        return [Reply(m[REPLY_HEADER.size :], *REPLY_HEADER.unpack_from(m)) for m in messages]

    def forget(self) -> None:
        self._forgotten = self._in_flight

    @contextmanager
    def turn(self, ranks: list[int]) -> Iterator[None]:
        place = ranks.index(self.rank)
        if place:
            self._receive(ranks[place - 1])
        try:
            yield
        finally:
            self._send(b"", ranks[place + 1 : place + 2])

    def close(self) -> None:
        if self.rank == 0:
            self._forgotten = 0
            while self._in_flight:  # MPI wants every message received
                self.gather()
            self.broadcast(bytes([Operation.STOP]))
        self._poll(lambda: not self._sending)
        self._bell.close()
        self.heartbeat.close()
        with _exit_after(self.heartbeat.timeout):
            self._mpi.Finalize()
