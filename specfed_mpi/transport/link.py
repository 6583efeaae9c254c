"""What the server needs of a transport. Every worker rank replies to every request, in order."""

import struct
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

REQUEST_HEADER = struct.Struct("<BI?")  # The operation, the common size, and any private parts.
REPLY_HEADER = struct.Struct("<BfHI")  # The status, the seconds, the rows, and the data's size.
# A reply's status is 0, one of these, or the exit code of the rank's error.
SIGNALLED = 255  # The reply is a normal one, but the rank has been told to stop.
ABANDONED = 254  # The rank dropped its set-up work, because another rank failed.


class Operation(IntEnum):
    SET_UP = 0
    ROUND = 1
    STOP = 2


class Delivery(NamedTuple):
    """A request, as one rank receives it."""

    operation: Operation
    common: bytes  # Every rank gets this part.
    private: bytes = b""  # No other rank gets this part.


@dataclass
class Reply:
    data: bytes
    status: int = 0
    seconds: float = 0.0  # This is compute time, without any wait for shared cores.
    rows: int = 0  # The model ran this many rows, which prefix sharing hides from the server.


class Pulse(Protocol):
    """Tells the other ranks that this one is alive."""

    def progress(self) -> None: ...

    def set_timeout(self, timeout: float) -> None: ...

    def demanding(self) -> AbstractContextManager[None]:
        """Within this context, only calls to `progress` count as signs of life."""

    def raise_alarm(self) -> None:
        """Tells the other ranks that their share of this request is of no more use."""

    def is_alarmed(self) -> bool: ...


class Link(Protocol):
    rank: int
    size: int
    host: str
    library: str
    names: list[str]  # Error messages call each rank by its name here.

    @property
    def heartbeat(self) -> Pulse: ...

    def broadcast(self, operation: Operation, common: bytes, private: list[bytes]) -> None:
        """Sends a request and returns at once, so that several may be in flight.

        `private` has one part for each worker rank.
        """

    def gather(self) -> list[Reply]:
        """Waits for each worker rank's reply to the oldest request in flight."""

    def forget(self) -> None:
        """Gives up on the requests in flight, which an error has left behind."""

    def turn(self, ranks: list[int]) -> AbstractContextManager[None]:
        """Runs the body on `ranks` one after another, so that each has all their shared cores."""
