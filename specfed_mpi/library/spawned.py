"""Ranks that a program starts for itself. It holds no MPI, so no rank's death can end it."""

import sys
import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from specfed_mpi.command_line import settings_from
from specfed_mpi.errors import JobEnd
from specfed_mpi.library.calls import CLOSED, Call, Caller, result_of
from specfed_mpi.library.launcher import RankProcesses, refuse_forked_child


class _Disconnected(JobEnd):
    """The socket to rank 0 has closed."""


def _send(sender: ThreadPoolExecutor, connection: Connection, call: Call) -> None:
    with suppress(RuntimeError):  # An unfinished stream may be cancelled as Python exits.
        sender.submit(connection.send, call)


def _listen(connection: Connection, caller: Caller) -> None:
    """This holds no reference to the ranks, so that they still end when they are collected."""
    with suppress(EOFError, OSError):
        while True:
            caller.deliver(connection.recv())
    caller.end(_Disconnected)


class SpawnedRanks:
    """Threads read and write the socket, so that Ctrl-C never cuts a message in half."""

    def __init__(self, given: dict[str, Any]) -> None:
        workers = len(settings_from(given).workers)
        self._sender, self._ranks = ThreadPoolExecutor(1), RankProcesses(workers + 1)
        connection, self._after_death = self._ranks.connection, threading.Lock()
        self._caller = Caller(partial(_send, self._sender, connection))
        try:
            threading.Thread(target=_listen, args=(connection, self._caller), daemon=True).start()
            is_live = "ipykernel" in sys.modules or sys.stderr.isatty()
            result_of(self.call("load", given, is_live, []))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any) -> Generator[str, None, Any]:
        refuse_forked_child(self._ranks.owner_pid)
        try:
            return (yield from self._caller.call(method, *arguments))
        except _Disconnected:
            with self._after_death:
                raise self._ranks.end_after_death() from None

    def close(self) -> None:
        self._caller.end(partial(JobEnd, CLOSED))
        self._ranks.close()
        self._sender.shutdown()
