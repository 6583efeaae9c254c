"""The transport over MPI: `Ibcast` carries each round's drafts, and `Igatherv` the Top-K buffers.

Both are the non-blocking forms, so several rounds can be in flight. A receiver must know a
collective's size, so each is preceded by a small one of fixed size. The sender posts the two
together, and the second costs no extra trip. `Iscatterv` carries what only one rank may read.
"""

import faulthandler
import os
import socket
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import mpi4py

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.system.launch import check_launcher
from specfed_mpi.transport.bell import Bell
from specfed_mpi.transport.heartbeat import Heartbeat
from specfed_mpi.transport.link import REPLY_HEADER, REQUEST_HEADER, Delivery, Operation, Reply

_IDLE_SECONDS = 5.0  # A rank that has waited this long, as a notebook's does, polls less often.
_LONGEST_WAIT = 0.05  # A rank polls again after this many seconds, even if no bell has rung.
_SIZE = struct.Struct("<I")
# By default a broadcast is relayed down a tree. A relay that is busy with its model would hold up
# the ranks below it, and on a slow link each hop costs a trip. So rank 0 sends to each directly.
_FLAT_BROADCAST = {
    "MPIR_CVAR_IBCAST_INTRA_ALGORITHM": "tsp_tree",
    "MPIR_CVAR_IBCAST_TREE_KVAL": "1024",
    "MPIR_CVAR_IBCAST_DEVICE_COLLECTIVE": "0",
    "OMPI_MCA_coll_libnbc_ibcast_algorithm": "1",
}


@contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """Ends the process if an MPI call blocks, which no Python thread can while it holds the GIL."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _split(data: bytearray, sizes: list[int]) -> list[bytes]:
    view = memoryview(data)
    return [bytes(view[start:end]) for start, end in pairwise(accumulate(sizes, initial=0))]


class MpiLink:
    def __init__(self, timeout: float, on_alarm: Callable[[], None] = lambda: None) -> None:
        for name, value in _FLAT_BROADCAST.items():
            os.environ.setdefault(name, value)
        mpi4py.rc(initialize=False, finalize=False)
        try:
            from mpi4py import MPI
        except ImportError, RuntimeError:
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
            # Collectives on one communicator must be posted in the same order on every rank.
            # Rank 0 runs ahead with its requests, so each kind of message has a communicator.
            self._requests, self._headers, self._replies, beats = (
                self._comm.Dup() for _ in range(4)
            )
            self._bell = Bell(self._all_gather)
        self.rank, self.size, self.host = self._comm.rank, self._comm.size, socket.gethostname()
        self.names = [f"rank {rank}" for rank in range(self.size)]
        self._in_flight = deque[tuple[Any, bytearray]]()  # Each is a gather of reply headers.
        self._forgotten = 0  # Nobody wants the replies to this many of the oldest requests.
        self._sending: list[Any] = []
        self._lock = threading.Lock()
        self.heartbeat = Heartbeat(beats, self._lock, timeout, self._on_silence)
        self.heartbeat.on_alarm = on_alarm

    def _all_gather(self, part: bytes) -> list[bytes]:
        """Every rank's part has the same size."""
        self._comm.Allgather(part, parts := bytearray(len(part) * self._comm.size))
        return _split(parts, [len(part)] * self._comm.size)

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
        time.sleep(0.2)  # A launcher drops output that it has not yet forwarded.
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

    def _await(self, request: Any, senders: Sequence[int]) -> None:
        """Waits for a message that its senders may not have begun yet."""
        self._bell.wait(0)  # Unheard rings would in time fill their sender's buffer.
        with self.heartbeat.waiting():
            self._poll(request.Test, self._bell.neighbours.issuperset(senders))

    def _complete(self, post: Callable[..., Any], *arguments: Any) -> None:
        """Receives a message that is known to be on its way."""
        with self._lock:
            request = post(*arguments)
        self._poll(request.Test)

    def _announce(self, requests: list[Any], ranks: Sequence[int]) -> None:
        """Keeps the posted sends until they complete, and wakes their receivers."""
        with self._lock:
            self._sending += [request for request in requests if not request.Test()]
        for rank in ranks:
            self._bell.ring(rank)

    def broadcast(self, operation: Operation, common: bytes, private: list[bytes]) -> None:
        comm, byte, sizes = self._requests, self._mpi.BYTE, [0, *map(len, private)]
        header = REQUEST_HEADER.pack(operation, len(common), any(sizes))
        with self._lock:
            posted = [comm.Ibcast(bytearray(header)), comm.Ibcast(bytearray(common))]
            if any(sizes):
                packed = b"".join(map(_SIZE.pack, sizes[1:]))
                posted.append(comm.Iscatterv([packed, self._each(_SIZE.size), byte], bytearray()))
                posted.append(comm.Iscatterv([b"".join(private), sizes, byte], bytearray()))
            if operation != Operation.STOP:
                headers = bytearray(REPLY_HEADER.size * (self.size - 1))
                layout = [headers, self._each(REPLY_HEADER.size), byte]
                self._in_flight.append((self._headers.Igatherv(b"", layout), headers))
        self._announce(posted, range(1, self.size))
        self.heartbeat.exchange_number += 1

    def _each(self, size: int) -> list[int]:
        """The counts of a collective in which each worker rank has `size` bytes."""
        return [0] + [size] * (self.size - 1)

    def receive(self) -> Delivery:
        comm, private = self._requests, bytearray()
        with self._lock:
            request = comm.Ibcast(header := bytearray(REQUEST_HEADER.size))
        self._await(request, [0])
        operation, size, has_private = REQUEST_HEADER.unpack(header)
        self._complete(comm.Ibcast, common := bytearray(size))
        if has_private:
            self._complete(comm.Iscatterv, None, packed := bytearray(_SIZE.size))
            self._complete(comm.Iscatterv, None, private := bytearray(*_SIZE.unpack(packed)))
        self.heartbeat.exchange_number += 1
        return Delivery(Operation(operation), bytes(common), bytes(private))

    def reply(self, reply: Reply) -> None:
        rows = min(reply.rows, 2**16 - 1)
        header = REPLY_HEADER.pack(reply.status, reply.seconds, rows, len(reply.data))
        with self._lock:
            posted = [
                self._headers.Igatherv(header, None),
                self._replies.Igatherv(reply.data, None),
            ]
        self._announce(posted, [0])

    def _gather_oldest(self) -> list[Reply]:
        request, packed = self._in_flight.popleft()
        self._await(request, range(1, self.size))
        headers = list(REPLY_HEADER.iter_unpack(packed))
        sizes = [size for *_, size in headers]
        data = bytearray(sum(sizes))
        self._complete(self._replies.Igatherv, b"", [data, [0, *sizes], self._mpi.BYTE])
        parts = zip(_split(data, sizes), headers, strict=True)
        return [Reply(part, *header[:-1]) for part, header in parts]

    def gather(self) -> list[Reply]:
        while self._forgotten:
            self._gather_oldest()
            self._forgotten -= 1
        return self._gather_oldest()

    def forget(self) -> None:
        self._forgotten = len(self._in_flight)

    @contextmanager
    def turn(self, ranks: list[int]) -> Iterator[None]:
        """An empty message passes the cores on from each rank to the next."""
        place = ranks.index(self.rank)
        if place:
            with self._lock:
                request = self._comm.Irecv(bytearray(), ranks[place - 1])
            self._await(request, [ranks[place - 1]])
        try:
            yield
        finally:
            following = ranks[place + 1 : place + 2]
            with self._lock:
                posted = [self._comm.Isend(b"", rank) for rank in following]
            self._announce(posted, following)

    def close(self) -> None:
        if self.rank == 0:
            while self._in_flight:  # MPI wants every message received.
                self._gather_oldest()
            self.broadcast(Operation.STOP, b"", [b""] * (self.size - 1))
        self._poll(lambda: not self._sending)
        self._bell.close()
        self.heartbeat.close()
        with _exit_after(self.heartbeat.timeout):
            self._mpi.Finalize()
