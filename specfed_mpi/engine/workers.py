"""Sends rounds to the workers and sorts out their replies.

It keeps each worker's copy of the sequences in step with the server's.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from msgspec import msgpack

from specfed_mpi.drafting.writing_on import Stint
from specfed_mpi.engine.federation import Federation
from specfed_mpi.engine.rounds import Ask, Exchange
from specfed_mpi.protocols.types import EVIDENCE_LEVELS, Answers, Candidates, Guess
from specfed_mpi.sequences.request import Request
from specfed_mpi.sequences.sequence import Generation, Plan, Sequence
from specfed_mpi.sequences.tree import Node, TreePosition
from specfed_mpi.transport.link import REPLY_HEADER
from specfed_mpi.transport.messages import (
    Admission,
    Audience,
    Entry,
    Found,
    Likelihood,
    Message,
    Question,
    Search,
    Task,
    Topic,
    WorkerReply,
    Writing,
)
from specfed_mpi.transport.wire import Cover, Wire, decode_covers

_REPLIES = msgpack.Decoder(list[WorkerReply])
_NONE: Iterator[Any] = repeat(None)  # This stands for the answers of a site that has been lost.


@dataclass
class Replies:
    """What the workers said in one exchange, apart from the answers that went into the trees.

    Each list follows the exchange's list of the same name, and None stands for NaN logits.
    """

    asks: list[list[dict[int, Any]]] = field(default_factory=list)  # By position, then by worker.
    weighings: list[dict[int, Likelihood | None]] = field(default_factory=list)
    searches: list[dict[int, Found]] = field(default_factory=list)
    lost: set[int] = field(default_factory=set)  # These workers are sites that will not reply.
    passes: dict[int, int] = field(default_factory=dict)  # Each writing worker made so many.


def _grouped[Key](pairs: Iterable[tuple[Key, int]]) -> dict[Key, list[int]]:
    """Workers that are to be sent the same thing share one record."""
    groups = defaultdict(list)
    for key, worker in pairs:
        groups[key].append(worker)
    return groups


def _unasked_chains(tree: list[TreePosition], worker: int) -> list[list[TreePosition]]:
    """Marks the positions that are new to a worker, and returns them as parent-to-child runs."""
    chains: list[list[TreePosition]] = []
    for position in tree:
        if not position.node.asked >> worker & 1:
            position.node.asked |= 1 << worker
            if chains and chains[-1][-1].path == position.path[:-1]:
                chains[-1].append(position)
            else:
                chains.append([position])
    return chains


def _covered(nodes: list[Node], cover: Cover, worker: int) -> list[Node]:
    """Adds a worker's own continuation to the tree, and returns the nodes that it has answered."""
    for node in nodes[cover.answered :]:
        node.asked &= ~(1 << worker)
    way = [nodes[cover.fork]]
    for symbol, level in cover.way:
        way.append(way[-1].child(Guess(symbol, "worker", ("way", level))))
    for node in way[1 : cover.known + 1]:
        node.asked |= 1 << worker
    return nodes[: cover.answered] + way[1 : cover.known + 1]


def _add_written(
    root: Node, start: tuple[int, ...], answers: list[Candidates], worker: int
) -> None:
    """Adds to the tree a run of a worker's own path, with its answers."""
    nodes = [root]
    for symbol in (*start, *(next(iter(answer.scores)) for answer in answers[:-1])):
        nodes.append(nodes[-1].child(Guess(symbol, "worker", ("way", EVIDENCE_LEVELS))))
    for node, answer in zip(nodes[len(start) :], answers, strict=True):
        node.asked |= 1 << worker
        node.answers.setdefault(worker, answer)


def _with_gaps[Item](answers: list[Item], failed: list[int]) -> Iterator[Item | None]:
    """Puts None back where a worker left out an answer."""
    sent, gaps = iter(answers), set(failed)
    return (None if n in gaps else next(sent) for n in range(len(answers) + len(failed)))


class Workers:
    """The `add_` methods fill a message, `send` posts it, and `collect` reads its replies."""

    def __init__(
        self, federation: Federation, wire: Wire, unpack: Callable[[bytes, int], list[Any]]
    ) -> None:
        """`unpack` splits a worker's buffer into the protocol's answers for so many positions."""
        self._federation, self._wire, self._unpack = federation, wire, unpack
        self._count, self._last_arrival = federation.worker_count, 0.0
        self.heartbeat, self.has_sites = federation.link.heartbeat, bool(federation.roster)
        self._start_message()

    def _start_message(self) -> None:
        self._common, self._exchange, self._working = Message(), Exchange(), set[int]()
        self._private: dict[int, Message] = defaultdict(Message)  # These are keyed by host.
        self._admissions: dict[tuple[Any, ...], Admission] = {}

    def _audience(self, workers: Iterable[int]) -> Audience:
        return None if len(listed := tuple(workers)) == self._count else listed

    def _messages_for(self, audience: Audience) -> list[Message]:
        """A prompt is broadcast only if every worker reads it."""
        if audience is None:
            return [self._common]
        hosts = enumerate(self._federation.placement)
        return [self._private[n] for n, workers in hosts if not set(audience).isdisjoint(workers)]

    def _admit(self, sequence: Sequence, workers: Iterable[int]) -> None:
        """Sends the prompt to those of the workers that do not have the sequence yet."""
        request, prompts = sequence.request, []
        for worker in workers:
            self._working.add(worker)
            if not (state := sequence.workers[worker]).is_admitted:
                state.is_admitted = True
                prompt = request.id if request.is_built_by(worker) else request.tokens[worker]
                prompts.append(((request.params_of(worker), prompt), worker))
        for (params, prompt), readers in _grouped(prompts).items() if prompts else ():
            key = self._audience(readers), params, prompt
            if key not in self._admissions:
                self._admissions[key] = Admission(*key, [])
                for message in self._messages_for(key[0]):
                    message.admitted.append(self._admissions[key])
            self._admissions[key].samples.append((sequence.slot, sequence.sample))

    def release(self, slots: list[int]) -> None:
        self._common.released += slots

    def forget_prompts(self, request_id: int) -> None:
        self._common.forgotten.append(request_id)

    def reweigh(self, sequence: Sequence) -> None:
        self._common.reweighted.append((sequence.slot, sequence.request.params.weights))

    def reset(self) -> None:
        """Gives up on every round in flight, and has the workers empty their caches."""
        self._start_message()
        self._common.clears_caches = True
        self._federation.forget()

    def add_search(self, request: Request) -> None:
        assert request.retrieval
        prompts, is_weighed = request.retrieval.prompts, request.retrieval.must_weigh
        searches = (((prompt, request.tokens[w]), w) for w, prompt in prompts.items())
        for (prompt, tokens), workers in _grouped(searches).items():
            for message in self._messages_for(audience := self._audience(workers)):
                message.searches.append(Search(audience, request.id, prompt, tokens, is_weighed))
        self._exchange.searches.append((request.id, list(prompts)))

    def add_prompt_piece(self, sequence: Sequence) -> None:
        readers = [w for w, state in sequence.workers.items() if state.is_reading_prompt]
        self._admit(sequence, readers)
        self._common.prompt_pieces.append(Task(self._audience(readers), sequence.slot))
        self._exchange.prompt_pieces.append(sequence)

    def add_weighing(self, sequence: Sequence) -> None:
        self._admit(sequence, sequence.workers)
        self._common.weighings.append(Task(self._audience(sequence.workers), sequence.slot))
        self._exchange.weighings.append(sequence)

    def add_drafts(self, plan: Plan) -> None:
        for sequence, tree in plan.positions.items():
            orders = []
            for worker in plan.workers:
                state = sequence.workers.get(worker)
                if state and (chains := _unasked_chains(tree, worker)):
                    asked = self._exchange.chains.setdefault(worker, [])
                    asked += [[position.node for position in chain] for chain in chains]
                    paths = tuple((chain[-1].path, len(chain)) for chain in chains)
                    orders.append(((tuple(sequence.take_unsent(state)), paths), worker))
            self._admit(sequence, [worker for _, worker in orders])
            for (committed, paths), workers in _grouped(orders).items():
                for path, wanted in paths:
                    where = self._audience(workers), sequence.slot
                    self._common.entries.append(
                        Entry(*where, len(committed), wanted, committed + path)
                    )
                    committed = ()
            for position in tree:
                position.node.is_planned = True

    def _catch_up(self, sequence: Sequence, asked: list[int]) -> None:
        """Sends the workers the prompt and the committed symbols that they lack."""
        self._admit(sequence, asked)
        unsent = ((tuple(sequence.take_unsent(sequence.workers[w])), w) for w in asked)
        for symbols, workers in _grouped(unsent).items():
            if symbols:
                entry = Entry(self._audience(workers), sequence.slot, len(symbols), 0, symbols)
                self._common.entries.append(entry)

    def add_writing(self, sequence: Generation, stints: dict[int, Stint]) -> None:
        """`stints` is keyed by worker."""
        self._catch_up(sequence, list(sequence.workers))
        room = sequence.guess_room
        for (passes, width), workers in _grouped((stints[w], w) for w in sequence.workers).items():
            where = self._audience(workers), sequence.slot
            self._common.writings.append(Writing(*where, min(passes, room + 1), width, room))
        for worker in sequence.workers:
            self._exchange.writings.setdefault(worker, []).append(sequence.root)

    def add_ask(self, ask: Ask) -> None:
        sequence, message = ask.sequence, self._common
        self._catch_up(sequence, [need.worker for need in ask.needs])
        for wanted, workers in _grouped(((n.width, n.tokens), n.worker) for n in ask.needs).items():
            where = self._audience(workers), sequence.slot
            message.questions.append(Question(*where, ask.topic, ask.position, *wanted))
        self._exchange.asks.append(ask)

    @property
    def has_work(self) -> bool:
        """Whether the next message asks for anything, so that it is worth a round."""
        return bool(self._working or self._exchange.searches)

    def send(self, began: float) -> Exchange:
        """Broadcasts the message, which the caller began to put together at the time `began`."""
        exchange = self._exchange
        self._common.working = self._audience(sorted(self._working))
        sizes = self._federation.send(self._common, self._private)
        self._start_message()
        exchange.request_bytes = self._shared_out(sizes)
        exchange.timing.sent_at = time.perf_counter()
        exchange.timing.sending_seconds = exchange.timing.sent_at - began
        return exchange

    def _shared_out(self, by_host: list[int]) -> list[int]:
        """Divides each host's bytes among its workers."""
        pairs = zip(by_host, self._federation.placement, strict=True)
        return self._federation.by_worker([size // len(workers) for size, workers in pairs])

    def _gather(self, exchange: Exchange) -> dict[int, WorkerReply]:
        """A site that has been lost has no entry."""
        timing, began = exchange.timing, time.perf_counter()
        by_host = self._federation.gather()
        earlier, self._last_arrival = self._last_arrival, (now := time.perf_counter())
        timing.waiting_seconds, timing.trip_seconds = now - began, now - timing.sent_at
        timing.gap_seconds = now - earlier
        timing.compute_seconds, timing.rows = [0.0] * self._count, [0] * self._count
        sizes = [REPLY_HEADER.size + len(r.data) if r and r.data else 0 for r in by_host]
        exchange.reply_bytes = self._shared_out(sizes)
        replies: dict[int, WorkerReply] = {}
        for workers, reply in zip(self._federation.placement, by_host, strict=True):
            if not reply:
                continue
            decoded = _REPLIES.decode(reply.data) if reply.data else [WorkerReply()]
            replies.update(zip(workers, decoded, strict=True))
            # The workers on a rank have one pass together, so those that replied share its cost.
            sharers = [worker for worker in workers if replies[worker] != WorkerReply()] or workers
            for worker in sharers:
                timing.compute_seconds[worker] = reply.seconds / len(sharers)
                timing.rows[worker] = reply.rows // len(sharers)
        return replies

    def _fill_trees(self, exchange: Exchange, replies: dict[int, WorkerReply]) -> None:
        for worker, chains in exchange.chains.items():
            if not (reply := replies.get(worker)):
                continue
            if reply.covers:
                covers = zip(chains, decode_covers(reply.covers), strict=True)
                chains = [_covered(nodes, cover, worker) for nodes, cover in covers]
            nodes = [node for chain in chains for node in chain]
            answers = self._unpack(reply.positions, len(nodes) - len(reply.failed_positions))
            for node, answer in zip(
                nodes, _with_gaps(answers, reply.failed_positions), strict=True
            ):
                if answer is None:
                    node.failed += (worker,)
                else:
                    node.answers.setdefault(worker, answer)
            exchange.timing.positions[worker] += len(nodes)

    def _fill_written(self, exchange: Exchange, replies: dict[int, WorkerReply]) -> None:
        for worker in exchange.writings.keys() & replies.keys():
            pairs = zip(exchange.writings[worker], replies[worker].written, strict=True)
            for root, runs in pairs:
                for start, data in runs:
                    answers = self._wire.decode_candidates(data)
                    exchange.timing.positions[worker] += len(answers)
                    _add_written(root, start, answers, worker)

    def _answers(self, exchange: Exchange, replies: dict[int, WorkerReply]) -> list[list[Answers]]:
        answers: dict[int, Iterator[Any]] = {
            worker: _with_gaps(self._wire.decode_candidates(reply.answers), reply.failed_answers)
            for worker, reply in replies.items()
        }
        by_ask = []
        for ask in exchange.asks:
            workers, positions = [need.worker for need in ask.needs], 1
            if ask.topic == Topic.GIVEN_TEXT:
                positions = len(ask.needs[0].tokens)
                for worker in workers:
                    exchange.timing.positions[worker] += positions
            sent = {worker: answers.get(worker, _NONE) for worker in workers}
            by_ask.append([{w: next(sent[w]) for w in workers} for _ in range(positions)])
        return by_ask

    def collect(self, exchange: Exchange) -> Replies:
        """Waits for the oldest exchange. Answers to drafts go straight into the trees' nodes."""
        replies = self._gather(exchange)
        exchange.timing.positions = [0] * self._count
        self._fill_trees(exchange, replies)
        self._fill_written(exchange, replies)
        has_more = {worker: iter(reply.has_more_pieces) for worker, reply in replies.items()}
        for sequence in exchange.prompt_pieces:
            for worker, state in sequence.workers.items():
                if state.is_reading_prompt:
                    state.is_reading_prompt = bool(next(has_more.get(worker, _NONE)))
        likelihoods = {worker: iter(reply.likelihoods) for worker, reply in replies.items()}
        found = {worker: dict(reply.found) for worker, reply in replies.items()}
        return Replies(
            self._answers(exchange, replies) if exchange.asks else [],
            [
                {w: next(likelihoods.get(w, _NONE)) for w in sequence.workers}
                for sequence in exchange.weighings
            ],
            [
                {w: found[w][id_] for w in workers if w in found}
                for id_, workers in exchange.searches
            ],
            set(range(self._count)) - replies.keys(),
            {worker: reply.passes for worker, reply in replies.items() if reply.passes},
        )
