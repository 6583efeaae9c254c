"""What the ranks need of a transport. Each worker answers each of rank 0's requests, in order."""

import struct
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

REPLY_HEADER = struct.Struct("<BfH")  # status, seconds, rows
# Statuses. Any other but 0 is an exit code.
SIGNALLED = 255  # with a normal reply
ABANDONED = 254  # because another rank failed


@dataclass
class Reply:
    data: memoryview
    status: int = 0
    seconds: float = 0.0  # of compute, without any wait for shared cores
    rows: int = 0  # that the model ran, which prefix sharing hides from the server


class Pulse(Protocol):
    def progress(self) -> None: ...

    def set_timeout(self, timeout: float) -> None: ...

    def demanding(self) -> AbstractContextManager[None]:
        """Within this, only calls to `progress` keep the rank alive."""

    def raise_alarm(self) -> None:
        """Tells the other ranks that their share of this request is of no more use."""

    def is_alarmed(self) -> bool: ...


class Link(Protocol):
    rank: int
    size: int
    host: str
    library: str
    names: list[str]  # by rank, for messages

    @property
    def heartbeat(self) -> Pulse: ...

    def broadcast(self, request: bytes) -> None:
        """Returns at once, so several requests may be in flight."""

    def gather(self) -> list[Reply]:
        """The replies to the oldest request in flight."""

    def forget(self) -> None:
        """Gives up on the requests in flight, which an error has left behind."""

    def turn(self, ranks: list[int]) -> AbstractContextManager[None]:
        """Runs the body on `ranks` one after another, so that each has all their shared cores."""
