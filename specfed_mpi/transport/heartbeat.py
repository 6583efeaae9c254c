"""Notices a rank that has stopped answering.

Rank 0 watches every worker, and rank 1 watches rank 0. A rank beats while it makes progress, or
while it does set-up work of unknown length. A rank that waits for a message says so. If
every rank is waiting, the job is deadlocked.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_BEAT, _FAREWELL, _WAITING = b"\0", b"\1", b"\2"
_ALARM_TAG = 1  # An alarm holds the number of the exchange that failed.


class Heartbeat:
    def __init__(
        self,
        comm: Any,
        lock: threading.Lock,
        timeout: float,
        on_silence: Callable[[int | None], None],
    ) -> None:
        """`on_silence` is called with the silent rank, or with None in a deadlock."""
        self._is_waiting, self._stall = False, 0.0
        self.timeout, self.exchange_number = timeout, 0
        self.on_alarm: Callable[[], None] = lambda: None
        self._failed_request = -1
        self._comm, self._lock, self._on_silence = comm, lock, on_silence
        watched = {0: range(1, comm.size), 1: [0]}.get(comm.rank, [])
        self._watchers = [0] if comm.rank else list(range(1, min(comm.size, 2)))
        self._silence = dict.fromkeys(watched, 0.0)
        self._sending: list[Any] = []
        self._progressed, self._patient, self._closing = True, True, False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def progress(self) -> None:
        self._progressed = True

    def set_timeout(self, timeout: float) -> None:
        self.timeout = timeout
        self._wake.set()

    @contextmanager
    def demanding(self) -> Iterator[None]:
        """In this block, the rank beats only if it has called `progress` since its last beat."""
        self._patient = False
        try:
            yield
        finally:
            self._patient = True

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._is_waiting, self._stall = True, 0.0
        try:
            yield
        finally:
            self._is_waiting = False

    def raise_alarm(self) -> None:
        message, comm = self.exchange_number.to_bytes(8), self._comm
        with self._lock:
            others = (rank for rank in range(comm.size) if rank != comm.rank)
            self._sending += [comm.Isend(message, rank, _ALARM_TAG) for rank in others]

    def is_alarmed(self) -> bool:
        return self._failed_request == self.exchange_number

    def _has_message(self, **envelope: int) -> bool:
        """Probes twice, since a probe that finds nothing may make MPI deliver a message."""
        return bool(self._comm.Iprobe(**envelope) or self._comm.Iprobe(**envelope))

    def _hear_alarms(self) -> None:
        while self._has_message(tag=_ALARM_TAG):
            self._comm.Recv(message := bytearray(8), tag=_ALARM_TAG)
            self._failed_request = max(self._failed_request, int.from_bytes(message))
        if self.is_alarmed():
            self.on_alarm()

    def _send(self, message: bytes) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending += [self._comm.Isend(message, rank) for rank in self._watchers]

    def _listen(self, rank: int) -> None:
        message = bytearray(1)
        while self._has_message(source=rank, tag=0):
            self._comm.Recv(message, rank, 0)
            self._silence[rank] = 0.0
            if message == _BEAT:
                self._stall = 0.0
            if message == _FAREWELL:
                del self._silence[rank]
                return

    def _run(self) -> None:
        while self._silence or not self._closing:
            interval = 0.002 if self._closing else min(self.timeout / 10, 2.0)
            woken = self._wake.wait(interval)
            self._wake.clear()
            with self._lock:
                if not self._closing and (self._progressed or self._patient):
                    self._progressed = False
                    self._send(_WAITING if self._is_waiting else _BEAT)
                if self._is_waiting and not woken and not self._comm.rank:
                    self._stall += interval
                for rank in list(self._silence):
                    # Waits are counted in place of clock time, so a suspended job can resume.
                    self._silence[rank] += 0 if woken else interval
                    self._listen(rank)
                self._hear_alarms()
            for rank, seconds in self._silence.items():
                if seconds > self.timeout:
                    self._on_silence(rank)
            # A deadlock is reported later than a silent rank, so that such a rank gets named.
            if self._stall > 2 * self.timeout:
                self._on_silence(None)

    def close(self) -> None:
        with self._lock:
            self._closing = True
            self._send(_FAREWELL)
        self._wake.set()
        self._thread.join()
        self._hear_alarms()  # MPI requires that every message be received.
        for request in self._sending:
            request.Wait()
