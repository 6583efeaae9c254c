"""A rank that `Ensemble` has started: python -m specfed_mpi.library.host SOCKET OWNER_PID"""

import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from specfed_mpi.library.calls import CallServer, Event
from specfed_mpi.system.launch import prepare_environment
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.mpi import MpiLink
from specfed_mpi.worker.host import serve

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


def _listen(connection: Connection, server: CallServer, leave: Callable[[], None]) -> None:
    with suppress(EOFError, OSError):
        while True:
            server.inbox.put(connection.recv())
    leave()


def _serve_owner(link: MpiLink, stop: StopSignal, address: str, elders: list[int]) -> None:
    """Runs the calls of the program that started the ranks, until it hangs up or ends."""
    door = socket.socket(socket.AF_UNIX)
    door.connect(address)
    connection = Connection(door.detach())

    def send(event: Event) -> None:
        with suppress(OSError):  # The owner has gone.
            connection.send(event)

    def leave() -> None:
        stop.received = True
        server.inbox.put(None)

    server = CallServer(send)
    threading.Thread(target=_listen, args=(connection, server, leave), daemon=True).start()
    threading.Thread(target=_leave_with, args=(elders, leave), daemon=True).start()
    from specfed_mpi.library.session import Session

    server.run(session := Session(link, stop, server.emit))
    session.dismiss_sites()


def main(address: str, owner: str) -> None:
    prepare_environment()
    gc.set_threshold(100_000)  # A full collection walks all of torch, and stalls every call.
    stop = StopSignal()
    stop.install(signals=())
    link = MpiLink(_START_SECONDS, stop.wake)
    elders = [int(owner), os.getppid()]
    if link.rank:
        threading.Thread(target=_leave_with, args=(elders, lambda: None), daemon=True).start()
        serve(link, stop)
    else:
        _serve_owner(link, stop, address, elders)
    link.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
