"""Ranks 1..M: receive, score, reply."""

import pickle
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from specfed_mpi.errors import Abandoned, JobEnd
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.system.launch import large_imports
from specfed_mpi.system.machine import Machine, this_machine
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.link import ABANDONED, SIGNALLED, Link, Reply
from specfed_mpi.transport.wire import Operation

if TYPE_CHECKING:
    from specfed_mpi.models.card import Card
    from specfed_mpi.system.resources import Footprint
    from specfed_mpi.transport.mpi import MpiLink
    from specfed_mpi.worker.scorer import Assignment


class Worker:
    """The server calls the public methods by name, in this order.

    torch is imported on the way, so that a job refused for its settings ends at once.
    """

    def __init__(self, link: Link, stop: StopSignal | None = None) -> None:
        self._link, self._stop = link, stop or StopSignal()

    def greet(self, timeout: float, server_name: str) -> Machine:
        self.unload()
        self._link.heartbeat.set_timeout(timeout)
        self._link.names[0] = server_name
        return this_machine()

    def describe(self, spec: ModelSpec) -> "Card":
        with large_imports():
            from specfed_mpi.models.loading import LocalModel

            self._model = LocalModel(spec)
        return self._model.card

    def fetch(self) -> "tuple[Footprint, Machine]":
        return self._model.fetch(), this_machine()

    def load(self, threads: int) -> "Footprint":
        from specfed_mpi.system.threads import use_threads

        use_threads(threads)
        return self._model.load(self._link.heartbeat.progress)

    def start(self, assignment: "Assignment") -> None:
        from specfed_mpi.worker.scorer import Scorer

        self._assignment = assignment
        self.scorer = Scorer(self._model, assignment)

    def unload(self) -> None:
        for name in ("scorer", "_model"):
            vars(self).pop(name, None)

    def _call(self, request: memoryview) -> Reply:
        method, arguments, downloads = pickle.loads(request[1:])
        with self._stop.set_up(self._link.heartbeat if downloads else None):
            result: Any = getattr(self, method)(*arguments[self._link.rank - 1])
        return Reply(memoryview(pickle.dumps(result)))

    def _in_turn(self, records: list[Any], work: Callable[[], tuple[bytes, int]]) -> Reply:
        named = 0
        for record in records:
            named |= record.workers
        queue = [worker + 1 for worker in self._assignment.sharers if named >> worker & 1]
        with self._link.turn(queue if self._link.rank in queue else [self._link.rank]):
            began = time.perf_counter()
            data, rows = work()
            return Reply(memoryview(data), seconds=time.perf_counter() - began, rows=rows)

    def _answer(self, request: memoryview) -> Reply:
        if request[0] == Operation.CALL:
            return self._call(request)
        with self._link.heartbeat.demanding():
            message = self._assignment.wire.decode(request)
            records = message.questions or message.entries
            return self._in_turn(records, partial(self.scorer.answer, message))

    def __call__(self, request: memoryview) -> Reply:
        """Errors go to the server, which reports them once."""
        try:
            reply = self._answer(request)
        except Abandoned:
            return Reply(memoryview(b""), ABANDONED)
        except Exception as error:
            return _failure(error)
        reply.status = SIGNALLED if self._stop.received else 0
        return reply


def serve(link: "MpiLink", stop: StopSignal) -> None:
    """Answers until told to stop."""
    worker = Worker(link, stop)
    while (request := link.receive())[0] != Operation.STOP:
        link.reply(worker(request))


def _failure(error: Exception) -> Reply:
    if not isinstance(error, JobEnd):
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-4))
        error = JobEnd(f"{type(error).__name__}: {error}\n{frames}")
    return Reply(memoryview(str(error).encode(errors="replace")), error.exit_code)
