"""Ranks that a program starts for itself. It holds no MPI, so no rank's death can end it."""

import sys
import threading
import weakref
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from specfed_mpi.command_line import settings_from
from specfed_mpi.engine.placement import sharing_groups
from specfed_mpi.errors import JobEnd
from specfed_mpi.library.calls import CLOSED, Call, Caller, result_of
from specfed_mpi.library.launcher import RankProcesses, refuse_forked_child


class _Disconnected(JobEnd):
    """The socket to rank 0 has closed."""


def _rank_count(given: dict[str, Any]) -> int:
    """All the ranks are on this machine, so workers that can share a model always do."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    _, *every = (settings := settings_from(given)).model_specs()
    specs = [spec for worker, spec in enumerate(every) if worker not in settings.sites]
    with disable_progress_bars():
        return 1 + (len(sharing_groups(specs)) if len(specs) > 1 else len(specs))


def _send(connection: Connection, outbox: SimpleQueue[Call | None]) -> None:
    with suppress(OSError):  # The listener reports a socket that has closed.
        while call := outbox.get():
            connection.send(call)


def _listen(connection: Connection, caller: Caller) -> None:
    """This holds no reference to the ranks, so that they still end when they are collected."""
    with suppress(EOFError, OSError):
        while True:
            caller.deliver(connection.recv())
    caller.end(_Disconnected)


class SpawnedRanks:
    """Threads read and write the socket, so that Ctrl-C never cuts a message in half."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._ranks, self._outbox = RankProcesses(_rank_count(given)), SimpleQueue[Call | None]()
        connection, self._after_death = self._ranks.connection, threading.Lock()
        self.caller = Caller(self._outbox.put)
        self._stop_sending = weakref.finalize(self, self._outbox.put, None)
        try:
            threading.Thread(target=_send, args=(connection, self._outbox), daemon=True).start()
            threading.Thread(target=_listen, args=(connection, self.caller), daemon=True).start()
            is_live = "ipykernel" in sys.modules or sys.stderr.isatty()
            result_of(self.call("load", given, is_live, []))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> Generator[str, None, Any]:
        refuse_forked_child(self._ranks.owner_pid)
        try:
            return (yield from self.caller.call(method, *arguments))
        except _Disconnected:
            with self._after_death:
                raise self._ranks.end_after_death() from None

    def close(self) -> None:
        self.caller.end(partial(JobEnd, CLOSED))
        self._ranks.close()
        self._stop_sending()
