"""A rank that `Ensemble` has started: python -m specfed_mpi.library.host SOCKET OWNER_PID"""

import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import psutil

from specfed_mpi.errors import JobEnd
from specfed_mpi.system.launch import check_world, prepare_environment
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.mpi import MpiLink
from specfed_mpi.worker.serve import serve

_START_SECONDS = 120.0
_WATCH_SECONDS = 0.25
_LEAVING_SECONDS = 4.0


def _leave_with(pids: list[int], leave: Callable[[], None]) -> None:
    """A closed socket is no sign enough, since the owner's forked children keep it open."""
    with suppress(psutil.Error):
        elders = list(map(psutil.Process, pids))
        while all(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in elders):
            time.sleep(_WATCH_SECONDS)
    leave()
    time.sleep(_LEAVING_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


class _Server:
    def __init__(self, link: MpiLink, stop: StopSignal, address: str) -> None:
        self._link, self._stop = link, stop
        door = socket.socket(socket.AF_UNIX)
        door.connect(address)
        self._connection = Connection(door.detach())
        self._calls, self._lock = SimpleQueue[Any](), threading.Lock()
        self._current = self._cancelled = 0  # calls' numbers
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, method, arguments = self._connection.recv()
                if method != "cancel":
                    self._calls.put((number, method, arguments))
                    continue
                with self._lock:
                    self._cancelled = number
                    self._stop.received = self._current <= number
        self.leave()

    def leave(self) -> None:
        with self._lock:
            self._cancelled, self._stop.received = sys.maxsize, True
        self._calls.put(None)

    def _send(self, kind: str, value: Any) -> None:
        with suppress(OSError):  # the owner has gone
            self._connection.send((self._current, kind, value))

    def _start(self, is_live: bool, workers: int) -> None:
        from specfed_mpi.library.session import QuietConsole, Session

        check_world(self._link.size, self._link.library, workers, [])
        console = QuietConsole(lambda text: self._send("text", text), is_live)
        self._session = Session(self._link, self._stop, console)

    def run(self) -> None:
        while call := self._calls.get():
            number, method, arguments = call
            with self._lock:
                self._current, self._stop.received = number, number <= self._cancelled
            try:
                function = self._start if method == "start" else getattr(self._session, method)
                self._send("result", function(*arguments))
            except JobEnd as error:
                self._send("error", (error.exit_code, str(error)))
            except Exception:
                self._send("error", (JobEnd.exit_code, f"rank 0 failed:\n{traceback.format_exc()}"))


def main(address: str, owner: str) -> None:
    prepare_environment()
    stop = StopSignal()
    stop.install(signals=())
    link = MpiLink(_START_SECONDS, stop.wake)
    server = None if link.rank else _Server(link, stop, address)
    watched = [int(owner), os.getppid()], server.leave if server else lambda: None
    threading.Thread(target=_leave_with, args=watched, daemon=True).start()
    if server:
        server.run()
    else:
        serve(link, stop)
    link.close()
    gc.freeze()  # spares Python's shutdown a walk over torch's objects


if __name__ == "__main__":
    main(*sys.argv[1:])
