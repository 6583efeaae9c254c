"""The transport's twin in one process: the same bytes, with no MPI."""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

from specfed_mpi.transport.link import Link, Reply


class _NoPulse:
    """One process cannot outlive a part of itself."""

    def progress(self) -> None:
        pass

    def set_timeout(self, timeout: float) -> None:
        pass

    def demanding(self) -> nullcontext[None]:
        return nullcontext()

    def raise_alarm(self) -> None:
        pass

    def is_alarmed(self) -> bool:
        return False


class LocalLink:
    def __init__(
        self, size: int, worker_on: Callable[[Link], Callable[[memoryview], Reply]], rank: int = 0
    ) -> None:
        self.rank, self.size, self.host, self.library = rank, size, socket.gethostname(), "none"
        self.names, self.heartbeat = [f"rank {other}" for other in range(size)], _NoPulse()
        ranks = range(1, 1 if rank else size)
        self.workers = [worker_on(LocalLink(size, worker_on, other)) for other in ranks]
        self._requests = deque[bytes]()

    def broadcast(self, request: bytes) -> None:
        self._requests.append(request)

    def gather(self) -> list[Reply]:
        request = memoryview(self._requests.popleft())
        return [answer(request) for answer in self.workers]

    def forget(self) -> None:
        while self._requests:
            self.gather()

    def turn(self, ranks: list[int]) -> nullcontext[None]:
        return nullcontext()
