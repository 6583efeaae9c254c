"""A script under mpirun or srun: its rank 0 is the server, and its other ranks the workers."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Generator
from functools import cache, partial
from typing import Any

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.job.console import Console
from specfed_mpi.library.calls import CLOSED, Caller, CallServer, result_of
from specfed_mpi.library.launcher import refuse_forked_child
from specfed_mpi.settings import Settings
from specfed_mpi.system.launch import prepare_environment
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.mpi import MpiLink
from specfed_mpi.worker.host import serve

_in_use = threading.Lock()


@cache
def server_link() -> MpiLink:
    """Returns on rank 0 alone. The others serve its ensembles until its script ends."""
    prepare_environment(is_users_script=True)
    link = MpiLink(Settings().timeout, (stop := StopSignal()).wake)
    if link.rank:
        stop.install(signals=())
        # The launcher passes Ctrl-C to every rank, and rank 0 decides what it means.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        serve(link, stop)
        link.close()
        raise SystemExit(0)
    atexit.register(link.close)
    return link


class LaunchedRanks:
    """A thread runs the server, so that Ctrl-C in the script never interrupts a collective."""

    def __init__(self, given: dict[str, Any]) -> None:
        link = server_link()
        from specfed_mpi.library.session import Session

        if not _in_use.acquire(blocking=False):
            raise InputError("These ranks hold another ensemble. Close that first.")
        self._owner_pid, self._stop = os.getpid(), StopSignal()
        self.caller = Caller(lambda call: self._server.inbox.put(call))
        self._server = CallServer(self.caller.deliver)
        session = Session(link, self._stop, self._server.emit)

        def serve_and_unload() -> None:
            self._server.run(session)
            self._stop.received = False
            session.unload()

        self._thread = threading.Thread(target=serve_and_unload, daemon=True)
        self._thread.start()
        atexit.register(self.close)  # This runs before the link closes.
        try:
            result_of(self.call("load", given, Console().is_live, sys.argv))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> Generator[str, None, Any]:
        refuse_forked_child(self._owner_pid)
        return self.caller.call(method, *arguments)

    def close(self) -> None:
        if os.getpid() == self._owner_pid:
            self.caller.end(partial(JobEnd, CLOSED))
            self._stop.received = True
            self._server.inbox.put(None)
            self._thread.join()
            atexit.unregister(self.close)
            _in_use.release()
