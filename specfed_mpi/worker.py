"""Ranks 1..M: receive, score, reply."""

import pickle
import time
import traceback
from typing import TYPE_CHECKING, Any

from specfed_mpi.errors import JobEnd
from specfed_mpi.machine import Machine, this_machine
from specfed_mpi.signals import StopSignal
from specfed_mpi.transport.link import SIGNALLED, Link, Reply
from specfed_mpi.transport.wire import Operation, decode_ask

if TYPE_CHECKING:
    from specfed_mpi.models.card import Card
    from specfed_mpi.models.loading import Footprint
    from specfed_mpi.scorer import Assignment


class Worker:
    """The server calls the public methods by name, in this order.

    torch is imported on the way, so that a job refused for its settings ends at once.
    """

    def __init__(self, link: Link) -> None:
        self._link = link

    def greet(self, timeout: float, server_name: str) -> Machine:
        self._link.heartbeat.set_timeout(timeout)
        self._link.names[0] = server_name
        return this_machine()

    def describe(self, name: str, device: str, dtype: str, gpu_mode: str) -> "Card":
        from specfed_mpi.models.loading import LocalModel

        self._model = LocalModel(name, device, dtype, gpu_mode)
        return self._model.card

    def fetch(self, allow_pickle: bool) -> "tuple[Footprint, Machine]":
        return self._model.fetch(allow_pickle), this_machine()

    def load(self, assignment: "Assignment") -> None:
        from specfed_mpi.scorer import Scorer

        self._assignment = assignment
        self._scorer = Scorer(self._model, assignment, self._link.heartbeat.progress)

    def answer(self, request: memoryview, stop: StopSignal) -> Reply:
        if request[0] == Operation.CALL:
            method, arguments = pickle.loads(request[1:])
            with stop.interruptible():
                result: Any = getattr(self, method)(*arguments[self._link.rank - 1])
            return Reply(memoryview(pickle.dumps(result)))
        with self._link.heartbeat.demanding():
            if request[0] == Operation.ASK_AGAIN:
                return Reply(memoryview(self._scorer.ask_again(*decode_ask(request))))
            message = self._assignment.wire.decode_round(request)
            named = 0
            for entry in message.entries:
                named |= entry.workers
            queue = [worker + 1 for worker in self._assignment.sharers if named >> worker & 1]
            with self._link.turn(queue if self._link.rank in queue else [self._link.rank]):
                began = time.perf_counter()
                data, rows = self._scorer.score(message)
                return Reply(memoryview(data), seconds=time.perf_counter() - began, rows=rows)


def serve(link: Link, stop: StopSignal) -> None:
    """Answers until told to stop. Errors go to the server, which reports them once."""
    worker = Worker(link)
    while (request := link.receive())[0] != Operation.STOP:
        try:
            reply = worker.answer(request, stop)
            reply.status = SIGNALLED if stop.received else 0
        except Exception as error:
            reply = _failure(error)
        link.reply(reply)


def _failure(error: Exception) -> Reply:
    if not isinstance(error, JobEnd):
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-4))
        error = JobEnd(f"{type(error).__name__}: {error}\n{frames}")
    return Reply(memoryview(str(error).encode(errors="replace")), error.exit_code)
