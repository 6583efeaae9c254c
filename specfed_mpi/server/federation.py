"""The workers, as the server talks to them."""

import pickle
from collections.abc import Callable
from typing import Any

from specfed_mpi.errors import Stopped, ending
from specfed_mpi.signals import StopSignal
from specfed_mpi.transport.link import (
    SIGNALLED,
    Link,
    Reply,
)
from specfed_mpi.transport.wire import Operation


class Federation:
    def __init__(self, link: Link, stop: StopSignal) -> None:
        self.link, self.stop, self.size = link, stop, link.size - 1

    def gather(self) -> list[Reply]:
        replies = self.link.gather()
        if any(reply.status in (SIGNALLED, Stopped.exit_code) for reply in replies):
            self.stop.received = True
        for rank, reply in enumerate(replies, 1):
            if reply.status not in (0, SIGNALLED):
                self.stop.check()
                raise ending(reply.status, f"{self.link.names[rank]}: {bytes(reply.data).decode()}")
        return replies

    def call(
        self, method: str, arguments: list[tuple[Any, ...]], meanwhile: Callable[[], None]
    ) -> list[Any]:
        """Set-up: runs a Worker method on each rank, while rank 0 does its own share."""
        self.stop.check()
        self.link.broadcast(bytes([Operation.CALL]) + pickle.dumps((method, arguments)))
        with self.stop.interruptible():
            meanwhile()
        return [pickle.loads(reply.data) for reply in self.gather()]
