"""The workers as submit and collect: keeps their copies of the sequences in step."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from specfed_mpi.engine.federation import Federation
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.tree import Node, Spot
from specfed_mpi.protocols.types import WHOLE, Answers, Guess, Need
from specfed_mpi.transport.link import REPLY_HEADER, Reply
from specfed_mpi.transport.wire import (
    Admission,
    Cover,
    Entry,
    Message,
    Operation,
    Question,
    Wire,
    decode_covers,
)

Key = TypeVar("Key")
_WHOLE_BYTES_AT_ONCE = 2**25


def _masks(pairs: Iterable[tuple[Key, int]]) -> dict[Key, int]:
    """For each key, a bit for each worker that came with it."""
    masks: dict[Key, int] = {}
    for key, worker in pairs:
        masks[key] = masks.get(key, 0) | 1 << worker
    return masks


def _admissions(sequence: Sequence, workers: Iterable[int]) -> list[Admission]:
    """For those of the workers that are new to it."""
    new = [worker for worker in workers if not sequence.workers[worker].is_admitted]
    for worker in new:
        sequence.workers[worker].is_admitted = True
    masks = _masks(((sequence.request.params_of(w), sequence.workers[w].prompt), w) for w in new)
    slot, sample = sequence.slot, sequence.sample
    return [
        Admission(slot, mask, params, sample, prompt) for (params, prompt), mask in masks.items()
    ]


def _chains(spots: list[Spot], bit: int) -> list[list[Spot]]:
    """The spots that a worker has not been asked for, as runs from parent to child."""
    chains: list[list[Spot]] = []
    for spot in spots:
        if not spot.node.asked & bit:
            spot.node.asked |= bit
            if chains and chains[-1][-1].path == spot.path[:-1]:
                chains[-1].append(spot)
            else:
                chains.append([spot])
    return chains


def _follow(nodes: list[Node], cover: Cover, worker: int) -> list[Node]:
    """Adds a worker's own way to the tree, and returns the nodes that its answers are for."""
    for node in nodes[cover.answered :]:
        node.asked &= ~(1 << worker)
    way = [nodes[cover.fork]]
    for symbol, level in cover.way:
        way.append(way[-1].child(Guess(symbol, "worker", ("way", level))))
    for node in way[1 : cover.known + 1]:
        node.asked |= 1 << worker
    return nodes[: cover.answered] + way[1 : cover.known + 1]


class Plan(NamedTuple):
    spots: dict[Sequence, list[Spot]]  # to be scored, in the order of their paths
    workers: list[int]

    @property
    def depth(self) -> int:
        return max((len(spot.path) for own in self.spots.values() for spot in own), default=0)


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
class PendingRound:
    """A request, and in time its replies."""

    request_bytes: int
    sending_seconds: float
    sent_at: float
    chains: list[list[list[Node]]] = field(default_factory=list)  # by worker
    positions: list[int] = field(default_factory=list)  # scored, by worker
    replies: list[Reply] = field(default_factory=list)
    reply_bytes: list[int] = field(default_factory=list)
    waiting_seconds: float = 0.0
    trip_seconds: float = 0.0  # from sending to the replies
    gap_seconds: float = 0.0  # from the replies before these


class Workers:
    def __init__(
        self,
        federation: Federation,
        wire: Wire,
        unpack: Callable[[memoryview, int], list[Any]],
        symbols: int,
        sends_covers: bool,
    ) -> None:
        self._federation, self._wire, self._unpack = federation, wire, unpack
        self._next, self._sends_covers, self._last_arrival = Message(), sends_covers, 0.0
        self.whole_answers_at_once = max(_WHOLE_BYTES_AT_ONCE // (4 * symbols * federation.size), 1)

    def release(self, slots: list[int]) -> None:
        self._next.released += slots

    def start_afresh(self) -> None:
        self._next = Message(starts_afresh=True)
        self._federation.link.forget()

    def _send(self, operation: Operation, began: float) -> PendingRound:
        message, self._next = self._next, Message()
        message.operation = operation
        self._federation.link.broadcast(request := self._wire.encode(message))
        now = time.perf_counter()
        return PendingRound(len(request), now - began, now)

    def wait(self, flight: PendingRound) -> None:
        """For the oldest flight."""
        began = time.perf_counter()
        flight.replies = self._federation.gather()
        earlier, self._last_arrival = self._last_arrival, (now := time.perf_counter())
        flight.waiting_seconds, flight.trip_seconds = now - began, now - flight.sent_at
        flight.gap_seconds = now - earlier
        flight.reply_bytes = [REPLY_HEADER.size + len(reply.data) for reply in flight.replies]

    def submit(self, plan: Plan) -> PendingRound:
        began, message = time.perf_counter(), self._next
        asked: list[list[list[Node]]] = [[] for _ in range(self._federation.size)]
        for sequence, spots in plan.spots.items():
            # Workers that are asked the same share their records, which keep each one's order.
            orders = []
            for worker in plan.workers:
                if (view := sequence.workers.get(worker)) and (own := _chains(spots, 1 << worker)):
                    asked[worker] += [[spot.node for spot in chain] for chain in own]
                    paths = tuple((chain[-1].path, len(chain)) for chain in own)
                    orders.append(((tuple(sequence.news(view)), paths), worker))
            message.admitted += _admissions(sequence, (worker for _, worker in orders))
            for (news, paths), mask in _masks(orders).items():
                for path, wanted in paths:
                    entry = Entry(sequence.slot, mask, len(news), wanted, [*news, *path])
                    message.entries.append(entry)
                    news = ()
            for spot in spots:
                spot.node.is_planned = True
        flight = self._send(Operation.SCORE, began)
        flight.chains = asked
        return flight

    def collect(self, flight: PendingRound) -> None:
        """Adds each answer to its node."""
        for worker, chains in enumerate(flight.chains):
            data = flight.replies[worker].data
            if self._sends_covers:
                covers, data = decode_covers(data, len(chains))
                chains = [_follow(*pair, worker) for pair in zip(chains, covers, strict=True)]
            nodes = [node for chain in chains for node in chain]
            for node, answer in zip(nodes, self._unpack(data, len(nodes)), strict=True):
                node.answers.setdefault(worker, answer)
            flight.positions.append(len(nodes))
        flight.chains = []

    def submit_texts(self, asks: list[Ask]) -> PendingRound:
        """Each ask names the symbols that follow a new sequence's prompt."""
        began = time.perf_counter()
        for ask in asks:
            self._next.admitted += _admissions(ask.sequence, ask.sequence.workers)
            self._next.questions += ask.questions()
        return self._send(Operation.READ, began)

    def text_answers(self, flight: PendingRound, asks: list[Ask]) -> list[list[Answers]]:
        """For each ask, by position."""
        decoded = [self._wire.decode_candidates(reply.data) for reply in flight.replies]
        flight.positions, replies = list(map(len, decoded)), list(map(iter, decoded))
        return [
            [{n.worker: next(replies[n.worker]) for n in ask.needs} for _ in ask.needs[0].tokens]
            for ask in asks
        ]

    def ask(self, operation: Operation, asks: list[Ask]) -> PendingRound:
        began = time.perf_counter()
        for ask in asks:
            views = ask.sequence.workers
            news = ((tuple(ask.sequence.news(views[n.worker])), n.worker) for n in ask.needs)
            for own, mask in _masks(news).items():
                if own:
                    self._next.entries.append(Entry(ask.sequence.slot, mask, len(own), 0, [*own]))
            self._next.questions += ask.questions()
        return self._send(operation, began)

    def answers(self, flight: PendingRound, asks: list[Ask]) -> list[Answers]:
        """Each ask's, by worker."""
        replies = [iter(self._wire.decode_candidates(reply.data)) for reply in flight.replies]
        flight.replies = []  # a step's report keeps its flights, and whole distributions are large
        return [{n.worker: next(replies[n.worker]) for n in ask.needs} for ask in asks]
