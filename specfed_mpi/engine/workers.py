"""The workers as submit and collect: keeps their copies of the sequences in step."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specfed_mpi.engine.federation import Federation
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.protocols.types import Candidates, Need
from specfed_mpi.transport.link import REPLY_HEADER_BYTES, REQUEST_HEADER_BYTES, Reply
from specfed_mpi.transport.wire import Admission, Entry, Operation, Question, Round, Wire


class Plan(NamedTuple):
    depths: dict[Sequence, int]  # how many of each one's guesses are scored
    workers: list[int]


class Ask(NamedTuple):
    sequence: Sequence
    position: int
    needs: list[Need]


@dataclass
class Flight:
    """A request, and in time its replies."""

    request_bytes: int
    sending_seconds: float
    asked: list[list[tuple[Sequence, int]]] = field(default_factory=list)  # positions, by worker
    replies: list[Reply] = field(default_factory=list)
    waiting_seconds: float = 0.0

    @property
    def reply_bytes(self) -> list[int]:
        return [REPLY_HEADER_BYTES + len(reply.data) for reply in self.replies]

    @property
    def positions(self) -> list[int]:
        return [sum(wanted for _, wanted in asked) for asked in self.asked]


class Workers:
    def __init__(
        self, federation: Federation, wire: Wire, unpack: Callable[[memoryview, int], list[Any]]
    ) -> None:
        self._federation, self._wire, self._unpack = federation, wire, unpack
        self._next = Round()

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

    def submit(self, plan: Plan) -> Flight:
        began, message, self._next = time.perf_counter(), self._next, Round()
        asked: list[list[tuple[Sequence, int]]] = [[] for _ in range(self._federation.size)]
        for sequence, depth in plan.depths.items():
            # Workers that need the same tokens share one record.
            prompts: dict[tuple[int, ...], int] = {}
            feeds: dict[tuple[int, int], int] = {}
            for worker in plan.workers:
                view = sequence.workers.get(worker)
                if view and (wanted := depth + 1 - len(view.answers)) > 0:
                    if sequence.introduce(view):
                        prompts[view.prompt] = prompts.get(view.prompt, 0) | 1 << worker
                    key = sequence.sync(view, depth), wanted
                    feeds[key] = feeds.get(key, 0) | 1 << worker
                    asked[worker].append((sequence, wanted))
            slot, tokens = sequence.slot, sequence.tokens
            for prompt, mask in prompts.items():
                terms = sequence.request.terms
                message.admitted.append(
                    Admission(slot, mask, terms, sequence.sample, prompt, tokens)
                )
            for (keep, wanted), mask in feeds.items():
                added = sequence.continuation(keep, depth)
                message.entries.append(Entry(slot, mask, len(tokens), keep, wanted, added))
        flight = self._send(self._wire.encode_round(message), began)
        flight.asked = asked
        return flight

    def collect(self, flight: Flight) -> None:
        """Adds each answer to its sequence."""
        self._wait(flight)
        for worker, count in enumerate(flight.positions):
            answers, start = self._unpack(flight.replies[worker].data, count), 0
            for sequence, wanted in flight.asked[worker]:
                sequence.workers[worker].answers += answers[start : (start := start + wanted)]

    def ask(
        self, operation: Operation, asks: list[Ask]
    ) -> tuple[Flight, list[dict[int, Candidates]]]:
        """Each ask's answers, by worker."""
        began, questions = time.perf_counter(), []
        for sequence, position, needs in asks:
            masks: dict[tuple[int, tuple[int, ...]], int] = {}
            for worker, width, tokens in needs:
                masks[width, tokens] = masks.get((width, tokens), 0) | 1 << worker
            for (width, tokens), mask in masks.items():
                questions.append(Question(sequence.slot, mask, position, width, list(tokens)))
        flight = self._send(self._wire.encode_questions(operation, questions), began)
        self._wait(flight)
        replies = [iter(self._wire.decode_candidates(reply.data)) for reply in flight.replies]
        return flight, [{n.worker: next(replies[n.worker]) for n in ask.needs} for ask in asks]
