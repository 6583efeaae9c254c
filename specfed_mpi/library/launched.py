"""A script under mpirun or srun: its rank 0 is the server, and its other ranks the workers."""

import atexit
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from specfed_mpi.command_line import settings_from
from specfed_mpi.errors import InputError
from specfed_mpi.job.console import Console
from specfed_mpi.settings import Settings
from specfed_mpi.system.launch import check_world, prepare_environment
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.mpi import MpiLink
from specfed_mpi.worker.serve import serve

_STOP = StopSignal()
_in_use = threading.Lock()


@cache
def server_link() -> MpiLink:
    """Returns on rank 0 alone. The others serve its ensembles until its script ends."""
    prepare_environment()
    link = MpiLink(Settings().timeout, _STOP.wake)
    if link.rank:
        _STOP.install(signals=())
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher tells all, and rank 0 decides
        serve(link, _STOP)
        link.close()
        raise SystemExit(0)
    atexit.register(link.close)
    return link


@contextmanager
def _interrupt_between_rounds() -> Iterator[None]:
    """Ctrl-C inside a collective would leave the ranks out of step."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda *_: setattr(_STOP, "received", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if _STOP.received:
            _STOP.received = False
            raise KeyboardInterrupt from None


class LaunchedRanks:
    def __init__(self, given: dict[str, Any]) -> None:
        link = server_link()
        check_world(link.size, link.library, len(settings_from(given).workers), sys.argv)
        from specfed_mpi.library.session import QuietConsole, Session

        terminal = Console()
        self._session = Session(link, _STOP, QuietConsole(terminal.draw, terminal.is_live))
        if not _in_use.acquire(blocking=False):
            raise InputError("These ranks hold another ensemble. Close that first.")
        try:
            self.call("load", given)
        except BaseException:
            _in_use.release()
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        with _interrupt_between_rounds():
            return getattr(self._session, method)(*arguments)

    def close(self) -> None:
        _in_use.release()
        self.call("unload")
