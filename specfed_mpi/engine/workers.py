"""The workers as submit and collect: keeps their copies of the sequences in step."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from specfed_mpi.engine.federation import Federation
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.protocols.types import WHOLE, Answers, Need
from specfed_mpi.transport.link import REPLY_HEADER_BYTES, REQUEST_HEADER_BYTES, Reply
from specfed_mpi.transport.wire import Admission, Entry, Operation, Question, Round, Wire

Key = TypeVar("Key")
_WHOLE_BYTES_AT_ONCE = 2**25


def _masks(pairs: Iterable[tuple[Key, int]]) -> dict[Key, int]:
    """For each key, a bit for each worker that came with it."""
    masks: dict[Key, int] = {}
    for key, worker in pairs:
        masks[key] = masks.get(key, 0) | 1 << worker
    return masks


def _admissions(sequence: Sequence, workers: list[int], known: list[int]) -> list[Admission]:
    masks = _masks((sequence.workers[worker].prompt, worker) for worker in workers)
    own = sequence.request.terms, sequence.sample
    return [Admission(sequence.slot, mask, *own, prompt, known) for prompt, mask in masks.items()]


class Plan(NamedTuple):
    depths: dict[Sequence, int]  # how many of each one's guesses are scored
    workers: list[int]


class Ask(NamedTuple):
    sequence: Sequence
    position: int
    needs: list[Need]

    @property
    def is_for_whole(self) -> bool:
        return self.needs[0].width == WHOLE

    def questions(self) -> list[Question]:
        """Workers that are asked the same share one record."""
        masks = _masks(((width, tokens), worker) for worker, width, tokens in self.needs)
        slot = self.sequence.slot
        return [Question(slot, mask, self.position, w, list(t)) for (w, t), mask in masks.items()]


@dataclass
class Flight:
    """A request, and in time its replies."""

    request_bytes: int
    sending_seconds: float
    asked: list[list[tuple[Sequence, int]]] = field(default_factory=list)  # positions, by worker
    replies: list[Reply] = field(default_factory=list)
    reply_bytes: list[int] = field(default_factory=list)
    waiting_seconds: float = 0.0
    has_texts: bool = False

    @property
    def positions(self) -> list[int]:
        return [sum(wanted for _, wanted in asked) for asked in self.asked]


class Workers:
    def __init__(
        self,
        federation: Federation,
        wire: Wire,
        unpack: Callable[[memoryview, int], list[Any]],
        vocabulary_size: int,
    ) -> None:
        self._federation, self._wire, self._unpack = federation, wire, unpack
        self._next = Round()
        self.whole_answers_at_once = max(
            _WHOLE_BYTES_AT_ONCE // (4 * vocabulary_size * federation.size), 1
        )

    def release(self, slots: list[int]) -> None:
        self._next.released += slots

    def start_afresh(self) -> None:
        self._next = Round(starts_afresh=True)

    def _send(self, request: bytes, began: float) -> Flight:
        self._federation.link.broadcast(request)
        return Flight(REQUEST_HEADER_BYTES + len(request), time.perf_counter() - began)

    def _wait(self, flight: Flight) -> None:
        began = time.perf_counter()
        flight.replies = self._federation.gather()
        flight.waiting_seconds = time.perf_counter() - began
        flight.reply_bytes = [REPLY_HEADER_BYTES + len(reply.data) for reply in flight.replies]

    def submit(self, plan: Plan) -> Flight:
        began, message, self._next = time.perf_counter(), self._next, Round()
        asked: list[list[tuple[Sequence, int]]] = [[] for _ in range(self._federation.size)]
        for sequence, depth in plan.depths.items():
            new, feeds = [], []
            for worker in plan.workers:
                view = sequence.workers.get(worker)
                if view and (wanted := depth + 1 - len(view.answers)) > 0:
                    if sequence.introduce(view):
                        new.append(worker)
                    feeds.append(((sequence.sync(view, depth), wanted), worker))
                    asked[worker].append((sequence, wanted))
            if new:
                message.admitted += _admissions(sequence, new, sequence.tokens)
            for (keep, wanted), mask in _masks(feeds).items():
                added, settled = sequence.continuation(keep, depth), len(sequence.tokens)
                message.entries.append(Entry(sequence.slot, mask, settled, keep, wanted, added))
        flight = self._send(self._wire.encode_round(message), began)
        flight.asked = asked
        return flight

    def submit_texts(self, asks: list[Ask]) -> Flight:
        """Each ask names the tokens that follow a new sequence's prompt."""
        began, message, self._next = time.perf_counter(), self._next, Round()
        asked: list[list[tuple[Sequence, int]]] = [[] for _ in range(self._federation.size)]
        for ask in asks:
            message.admitted += _admissions(ask.sequence, list(ask.sequence.workers), [])
            message.texts += ask.questions()
            for need in ask.needs:
                asked[need.worker].append((ask.sequence, len(need.tokens)))
        flight = self._send(self._wire.encode_round(message), began)
        flight.asked, flight.has_texts = asked, True
        return flight

    def collect(self, flight: Flight) -> None:
        """Adds each answer to its sequence."""
        self._wait(flight)
        for worker, count in enumerate(flight.positions):
            data, start = flight.replies[worker].data, 0
            answers = (
                self._wire.decode_candidates(data)
                if flight.has_texts
                else self._unpack(data, count)
            )
            for sequence, wanted in flight.asked[worker]:
                sequence.workers[worker].answers += answers[start : (start := start + wanted)]

    def ask(self, operation: Operation, asks: list[Ask]) -> tuple[Flight, list[Answers]]:
        """Each ask's answers, by worker."""
        began = time.perf_counter()
        questions = [question for ask in asks for question in ask.questions()]
        flight = self._send(self._wire.encode_questions(operation, questions), began)
        self._wait(flight)
        replies = [iter(self._wire.decode_candidates(reply.data)) for reply in flight.replies]
        flight.replies = []  # a step's report keeps its flights, and whole distributions are large
        return flight, [{n.worker: next(replies[n.worker]) for n in ask.needs} for ask in asks]
