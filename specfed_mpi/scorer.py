"""A worker's share of a round: run the model, and turn its logits into the protocol's reply."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from specfed_mpi.models.loading import LocalModel, use_threads
from specfed_mpi.models.runner import Feed
from specfed_mpi.models.vocabulary import ModelView
from specfed_mpi.protocols.compression import Scheme
from specfed_mpi.protocols.exact import Race
from specfed_mpi.protocols.sampling import Sampling
from specfed_mpi.protocols.types import Place
from specfed_mpi.transport.wire import Entry, Round, Wire, encode_payloads


@dataclass(frozen=True)
class Uplink:
    """What a worker sends under the paper's protocols."""

    sampling: Sampling
    scheme: Scheme
    k: int
    dtype: str


@dataclass(frozen=True)
class Assignment:
    worker: int
    sharers: list[int]  # the workers that take turns on these cores, this one included
    threads: int
    blocks: int
    view: ModelView
    wire: Wire
    protocol: Race | Uplink


class Scorer:
    def __init__(
        self, model: LocalModel, assignment: Assignment, on_layer: Callable[[], None]
    ) -> None:
        use_threads(assignment.threads)
        self._runner = model.load(assignment.view, assignment.blocks, on_layer)
        self._bit, self._wire = 1 << assignment.worker, assignment.wire
        self._protocol = protocol = assignment.protocol
        self._ids = torch.from_numpy(assignment.view.ids).to(model.device)
        if isinstance(protocol, Uplink):
            self._compressor = protocol.scheme.build(protocol.k, len(self._ids), protocol.dtype)
        self._samples: dict[int, tuple[int, int]] = {}  # by slot: prompt index, sample number
        self._held: dict[int, dict[int, torch.Tensor]] = {}  # by slot and position: [V] scores

    def score(self, message: Round) -> tuple[bytes, int]:
        """The reply, and the rows that the model ran for it."""
        for slot in message.released:
            self._runner.cache.release(slot)
            self._held.pop(slot, None)
        for new in message.admitted:
            if new.workers & self._bit:
                self._runner.cache.admit(new.slot, new.tokens)
                self._samples[new.slot], self._held[new.slot] = (new.index, new.sample), {}
        entries = [entry for entry in message.entries if entry.workers & self._bit]
        if not entries:
            return b"", 0
        return self._answer(entries), self._runner.rows_computed

    def _answer(self, entries: list[Entry]) -> bytes:
        rows = []  # (slot, position)
        for entry in entries:
            held = self._held[entry.slot].items()
            self._held[entry.slot] = {
                at: row for at, row in held if entry.settled <= at <= entry.keep
            }
            end = entry.keep + len(entry.tokens) + 1
            rows += [(entry.slot, position) for position in range(end - entry.wanted, end)]
        logits = self._runner.logits([Feed(e.slot, e.keep, e.tokens, e.wanted) for e in entries])
        if isinstance(self._protocol, Uplink):
            distributions = self._protocol.sampling.distributions(logits)
            return encode_payloads([self._compressor.encode(row) for row in distributions])
        places = [Place(*self._samples[slot], position) for slot, position in rows]
        scores = self._protocol.scores(logits, places, self._ids)
        for (slot, position), row in zip(rows, scores, strict=True):
            self._held[slot][position] = row
        return self._wire.encode_candidates(self._protocol.candidates(scores, self._ids))

    def ask_again(self, ask: int, rows: list[tuple[int, int]]) -> bytes:
        assert isinstance(self._protocol, Race)
        scores = torch.stack([self._held[slot][position] for slot, position in rows])
        return self._wire.encode_candidates(self._protocol.candidates(scores, self._ids, ask))
