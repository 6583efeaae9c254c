"""Turns INT, TERM and USR1 into an orderly stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from specfed_mpi.errors import Stopped

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class _Interruption(BaseException):
    """Not an Exception, so that library code which catches those lets it through."""


class StopSignal:
    def __init__(self) -> None:
        self.received = False
        self._interrupts = False

    def install(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, self._handle)

    def ignore(self) -> None:
        """For Python's shutdown, which drops handlers and so lets a second TERM kill the rank."""
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = True
        if self._interrupts:
            self._interrupts = False
            raise _Interruption

    def check(self) -> None:
        if self.received:
            raise Stopped("Stopped by a signal.")

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For slow set-up work that is safe to drop, such as a download. Never around MPI calls."""
        try:
            self._interrupts = True
            self.check()
            yield
        except BaseException:
            self.check()  # an interrupted import can surface as any error
            raise
        finally:
            self._interrupts = False
