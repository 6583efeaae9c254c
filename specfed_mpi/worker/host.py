"""What every rank but 0 does: it hosts one or more workers, and replies to the server."""

import gc
import json
import sys
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, get_type_hints

from msgspec import Raw, msgpack

from specfed_mpi.errors import Abandoned, JobEnd
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.system.launch import large_imports
from specfed_mpi.system.machine import Machine, this_machine
from specfed_mpi.system.resources import Footprint
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.link import ABANDONED, SIGNALLED, Delivery, Link, Operation, Reply
from specfed_mpi.transport.messages import Message, trimmed
from specfed_mpi.transport.set_up import Assignment, DocumentsConfig, IndexingState
from specfed_mpi.worker.indexing import Indexing

if TYPE_CHECKING:
    from specfed_mpi.transport.mpi import MpiLink

_MESSAGES = msgpack.Decoder(Message)
_SET_UP_METHODS: dict[str, Callable[..., Any]] = {}


def _set_up[Method: Callable[..., Any]](method: Method) -> Method:
    """Lets the server call a method. Its arguments are checked against its annotations."""
    _SET_UP_METHODS[method.__name__] = method
    return method


def free_memory() -> None:
    """Models hold reference cycles, and PyTorch keeps a GPU's freed memory for itself."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


class WorkerHost:
    """The server calls the set-up methods in their order here, and then sends rounds.

    torch is imported on the way, so that a job that is refused for its settings ends at once.
    """

    def __init__(self, link: Link, stop: StopSignal | None = None) -> None:
        self._link, self._stop = link, stop or StopSignal()
        self._indexing = Indexing([])

    @_set_up
    def greet(self, timeout: float, server_name: str) -> Machine:
        self.unload()
        self._link.heartbeat.set_timeout(timeout)
        self._link.names[0] = server_name
        return this_machine()

    @_set_up
    def describe(self, specs: list[ModelSpec]) -> list[str]:
        """Returns each worker's `Card` as JSON, whose integers can be larger than MessagePack's."""
        with large_imports():
            from specfed_mpi.models.loading import LocalModel

            self._model = LocalModel(*specs)
        return [json.dumps(card.to_json()) for card in self._model.cards]

    @_set_up
    def open_documents(self, configs: list[DocumentsConfig | None]) -> None:
        self._indexing = Indexing(configs)

    @_set_up
    def await_documents(self) -> IndexingState:
        return self._indexing.wait_briefly()

    @_set_up
    def name_changes(self, versions: list[str | None]) -> list[str | None]:
        """Says how each worker's documents differ from those of an earlier version."""
        pairs = zip(self._indexing.corpora, versions, strict=True)
        return [one.changes_since(version) if one and version else None for one, version in pairs]

    @_set_up
    def fetch(self) -> tuple[Footprint, list[str], Machine]:
        """Downloads the weights. The list has each worker's revision."""
        return self._model.fetch(), self._model.revisions, this_machine()

    @_set_up
    def load(self, threads: int) -> Footprint:
        from specfed_mpi.system.threads import use_threads

        use_threads(threads)
        return self._model.load(self._link.heartbeat.progress)

    @_set_up
    def start(self, assignment: Assignment) -> None:
        from specfed_mpi.worker.readers import reader_for
        from specfed_mpi.worker.responder import Responder
        from specfed_mpi.worker.retrieving import Retriever

        self._sharers = assignment.sharers
        model, sources_of = self._model, self._indexing.sources_of
        retrievers = [Retriever(card, *sources_of(n)) for n, card in enumerate(model.cards)]
        reader = reader_for(model, assignment.reader)
        self.responder = Responder(reader, assignment, model.adapters, retrievers)

    @_set_up
    def unload(self) -> None:
        self._indexing = Indexing([])
        vars(self).pop("responder", None)
        if "_model" in vars(self):
            del self._model
            free_memory()

    def _call(self, delivery: Delivery) -> Reply:
        name, can_abandon = msgpack.decode(delivery.common, type=tuple[str, bool])
        method = _SET_UP_METHODS[name]
        *types, _ = get_type_hints(method).values()
        parts = zip(msgpack.decode(delivery.private, type=list[Raw]), types, strict=True)
        arguments = [msgpack.decode(part, type=type_) for part, type_ in parts]
        with self._stop.set_up(self._link.heartbeat if can_abandon else None):
            return Reply(msgpack.encode(getattr(self, name)(*arguments)))

    def _turn_takers(self, message: Message) -> list[int]:
        """The ranks on these cores that have a model to run, if this is one of them."""
        ranks = [
            rank
            for rank, workers in self._sharers.items()
            if message.working is None or not set(workers).isdisjoint(message.working)
        ]
        return ranks if self._link.rank in ranks else [self._link.rank]

    def _round(self, delivery: Delivery) -> Reply:
        common, runner = _MESSAGES.decode(delivery.common), self.responder.reader.runner
        private = _MESSAGES.decode(delivery.private) if delivery.private else Message()
        with self._link.heartbeat.demanding(), self._link.turn(self._turn_takers(common)):
            began, rows = time.perf_counter(), runner.rows_computed
            data = msgpack.encode(list(map(trimmed, self.responder.respond(common, private))))
            return Reply(data, 0, time.perf_counter() - began, runner.rows_computed - rows)

    def __call__(self, delivery: Delivery) -> Reply:
        """An error goes to the server, which reports it once."""
        is_round = delivery.operation == Operation.ROUND
        try:
            reply = self._round(delivery) if is_round else self._call(delivery)
        except Abandoned:
            return Reply(b"", ABANDONED)
        except Exception as error:
            return _failure(error, may_quote_passage=is_round and self._indexing.has_documents)
        reply.status = SIGNALLED if self._stop.received else 0
        return reply


def serve(link: MpiLink, stop: StopSignal) -> None:
    """Replies to the server until it says to stop."""
    host = WorkerHost(link, stop)
    while (delivery := link.receive()).operation != Operation.STOP:
        link.reply(host(delivery))


def _failure(error: Exception, may_quote_passage: bool) -> Reply:
    """A library's message can hold any value that it was given, so one may have to stay here."""
    if not isinstance(error, JobEnd):
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-4))
        message = (
            "its message is withheld, as it may quote a passage" if may_quote_passage else error
        )
        error = JobEnd(f"{type(error).__name__}: {message}\n{frames}")
    return Reply(str(error).encode(errors="replace"), error.exit_code)
