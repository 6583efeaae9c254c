"""A transport within one process. It carries the same bytes as MPI does.

Tests run workers on it. A job of sites alone uses one of size 1, and so needs no MPI.
"""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

from specfed_mpi.transport.link import Delivery, Link, Operation, Reply


class _NoPulse:
    """Within one process no rank can fall silent, so nothing is watched."""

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
        self, size: int, host_on: Callable[[Link], Callable[[Delivery], Reply]], rank: int = 0
    ) -> None:
        self.rank, self.size, self.host, self.library = rank, size, socket.gethostname(), "none"
        self.names, self.heartbeat = [f"rank {other}" for other in range(size)], _NoPulse()
        ranks = range(1, 1 if rank else size)
        self.hosts = [host_on(LocalLink(size, host_on, other)) for other in ranks]
        self._requests = deque[list[Delivery]]()

    def broadcast(self, operation: Operation, common: bytes, private: list[bytes]) -> None:
        self._requests.append([Delivery(operation, common, part) for part in private])

    def gather(self) -> list[Reply]:
        deliveries = zip(self.hosts, self._requests.popleft(), strict=True)
        return [answer(delivery) for answer, delivery in deliveries]

    def forget(self) -> None:
        while self._requests:
            self.gather()

    def turn(self, ranks: list[int]) -> nullcontext[None]:
        return nullcontext()
