"""Turns INT, TERM and USR1 into an orderly stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from specfed_mpi.errors import Abandoned, Stopped
from specfed_mpi.transport.link import Pulse

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_WAKE = signal.SIGUSR2  # Another thread of this process sends this to end a blocked download.


class _Interruption(BaseException):
    """This is a BaseException, so that a library's `except Exception` lets it through."""


class StopSignal:
    def __init__(self) -> None:
        self.received = False
        self._interrupts = self._can_wake = self._was_woken = False
        self._pulse: Pulse | None = None

    def install(self, signals: tuple[int, ...] = _SIGNALS) -> None:
        for number in (*signals, _WAKE):
            signal.signal(number, self._handle)
        self._can_wake = True

    def wake(self) -> None:
        if self._can_wake and self._interrupts:
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    def ignore(self) -> None:
        """Ignores the stop signals from now on.

        Python drops its handlers as it shuts down, so a second TERM would otherwise kill the rank.
        """
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received |= number != _WAKE
        if self._interrupts and (self.received or (self._pulse and self._pulse.is_alarmed())):
            self._was_woken = not self.received
            self._interrupts = False
            raise _Interruption

    def check(self) -> None:
        if self.received:
            raise Stopped("Stopped by a signal.")

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Lets a signal interrupt slow work that is safe to drop, such as a download.

        Never use this around an MPI call.
        """
        try:
            self._interrupts = True
            self.check()
            yield
        except BaseException:
            self.check()  # An interrupted import can surface as any error.
            raise
        finally:
            self._interrupts = False

    @contextmanager
    def set_up(self, pulse: Pulse | None) -> Iterator[None]:
        """Wraps this rank's part of a set-up step that all ranks take.

        With a pulse, a failure on one rank makes the others abandon the step.
        """
        self._pulse, self._was_woken = pulse, False
        try:
            with self.interruptible():
                yield
        except BaseException:
            if self._was_woken:
                raise Abandoned from None
            if pulse:
                pulse.raise_alarm()
            raise
        finally:
            self._pulse = None
