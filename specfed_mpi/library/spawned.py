"""Ranks that a program starts for itself. It holds no MPI, so no rank's death can end it."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from specfed_mpi.command_line import settings_from
from specfed_mpi.errors import JobEnd, ending
from specfed_mpi.library.launcher import RankProcesses, refuse_forked_child


def _listen(connection: Connection, inbox: SimpleQueue[Any]) -> None:
    with suppress(EOFError, OSError):
        while True:
            inbox.put(connection.recv())
    inbox.put(None)


class SpawnedRanks:
    """Threads read and write the socket, so that Ctrl-C never cuts a message in half."""

    def __init__(self, given: dict[str, Any]) -> None:
        workers = len(settings_from(given).workers)
        self._inbox, self._sender = SimpleQueue[Any](), ThreadPoolExecutor(1)
        self._numbers, self._has_died = count(1), False
        self._ranks = RankProcesses(workers + 1)
        self._connection = self._ranks.connection
        try:
            arguments = self._connection, self._inbox
            threading.Thread(target=_listen, args=arguments, daemon=True).start()
            self.call("start", "ipykernel" in sys.modules or sys.stderr.isatty(), workers)
            self.call("load", given)
        except BaseException:
            self.close()
            raise

    def _death(self) -> JobEnd:
        self._has_died = True
        return self._ranks.end_after_death()

    def call(self, method: str, *arguments: Any) -> Any:
        refuse_forked_child(self._ranks.owner_pid)
        if self._has_died:
            raise self._death()
        number = next(self._numbers)
        try:
            self._sender.submit(self._connection.send, (number, method, arguments))
            while message := self._inbox.get():
                answered, kind, value = message
                if answered != number:  # of a call that was interrupted
                    continue
                if kind != "text":
                    break
                print(value, end="", file=sys.stderr, flush=True)
        except BaseException:
            self._sender.submit(self._connection.send, (number, "cancel", ()))
            raise
        if not message:
            raise self._death()
        if kind == "error":
            raise ending(*value)
        return value

    def close(self) -> None:
        self._ranks.close()
        self._sender.shutdown()
