"""The workers' ranks, as the server calls them and hears of their failures."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from specfed_mpi.errors import Abandoned, Stopped, ending
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.link import ABANDONED, SIGNALLED, Link, Reply
from specfed_mpi.transport.wire import Operation


class Federation:
    def __init__(self, link: Link, stop: StopSignal) -> None:
        self.link, self.stop, self.size = link, stop, link.size - 1

    def gather(self) -> list[Reply]:
        replies = self.link.gather()
        if any(reply.status in (SIGNALLED, Stopped.exit_code) for reply in replies):
            self.stop.received = True
        for rank, reply in enumerate(replies, 1):
            if reply.status not in (0, SIGNALLED, ABANDONED):
                self.stop.check()
                raise ending(reply.status, f"{self.link.names[rank]}: {bytes(reply.data).decode()}")
        return replies

    def call(
        self,
        method: str,
        arguments: list[tuple[Any, ...]] | None = None,
        meanwhile: Callable[[], object] = lambda: None,
        downloads: bool = False,
    ) -> list[Any]:
        """Set-up: runs a Worker method on each rank, while rank 0 does its own share."""
        self.stop.check()
        call = method, arguments or [()] * self.size, downloads
        self.link.forget()
        self.link.broadcast(bytes([Operation.CALL]) + pickle.dumps(call))
        with suppress(Abandoned), self.stop.set_up(self.link.heartbeat if downloads else None):
            meanwhile()
        return [pickle.loads(reply.data) for reply in self.gather()]
