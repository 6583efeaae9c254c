"""The messages of a round, from the server's side."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from specfed_mpi.server.federation import Federation
from specfed_mpi.server.sequence import Sequence
from specfed_mpi.transport.link import (
    REPLY_HEADER_BYTES,
    REQUEST_HEADER_BYTES,
    Reply,
)
from specfed_mpi.transport.wire import Admission, Entry, Round, Wire, encode_ask


class RoundMeter:
    """One row of the `rounds` table as it fills."""

    def __init__(self, workers: int) -> None:
        per_worker = ("compute_seconds", "scored_positions", "downlink_bytes", "uplink_bytes")
        self.row: dict[str, Any] = defaultdict(float, {n: np.zeros(workers) for n in per_worker})

    @contextmanager
    def timing(self, column: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.row[column] += time.perf_counter() - began

    def count_traffic(self, request: bytes, replies: list[Reply]) -> None:
        self.row["downlink_bytes"] += REQUEST_HEADER_BYTES + len(request)
        self.row["uplink_bytes"] += [REPLY_HEADER_BYTES + len(reply.data) for reply in replies]


class Rounds:
    """Keeps the workers' copies of the sequences in step, and collects their answers."""

    def __init__(
        self, federation: Federation, wire: Wire, decode: Callable[[memoryview, int], list[Any]]
    ) -> None:
        self._federation, self._wire, self._decode = federation, wire, decode
        self.released: list[int] = []

    def score(
        self, depths: dict[Sequence, int], workers: list[int], meter: RoundMeter
    ) -> list[int]:
        """Has `workers` answer up to each sequence's depth. Returns the rows that each ran."""
        with meter.timing("broadcast_seconds"):
            message, self.released = Round(self.released), []
            asked: list[list[tuple[Sequence, int]]] = [[] for _ in range(self._federation.size)]
            for sequence, depth in depths.items():
                for worker, wanted in self._add(message, sequence, depth, workers):
                    asked[worker].append((sequence, wanted))
            request = self._wire.encode_round(message)
            self._federation.link.broadcast(request)
        with meter.timing("gather_seconds"):
            replies = self._federation.gather()
        meter.count_traffic(request, replies)
        for worker, reply in enumerate(replies):
            count = sum(wanted for _, wanted in asked[worker])
            meter.row["scored_positions"][worker] = count
            meter.row["compute_seconds"][worker] = reply.seconds
            answers = iter(self._decode(reply.data, count))
            for sequence, wanted in asked[worker]:
                sequence.workers[worker].answers += [next(answers) for _ in range(wanted)]
        return [reply.rows for reply in replies]

    @staticmethod
    def _add(
        message: Round, sequence: Sequence, depth: int, workers: list[int]
    ) -> Iterator[tuple[int, int]]:
        """Workers that need the same tokens share one record. Yields (worker, positions)."""
        prompts: dict[tuple[int, ...], int] = defaultdict(int)
        feeds: dict[tuple[int, int, tuple[int, ...]], int] = defaultdict(int)
        for worker in workers:
            view = sequence.workers[worker]
            if (wanted := depth + 1 - len(view.answers)) <= 0:
                continue
            if not view.is_admitted:
                view.is_admitted = True
                prompts[tuple(view.prompt)] |= 1 << worker
            feed = sequence.feed(view, depth, wanted)
            feeds[feed.keep, wanted, tuple(feed.tokens)] |= 1 << worker
            yield worker, wanted
        slot, (index, sample, settled) = sequence.slot, sequence.place()
        for prompt, mask in prompts.items():
            message.admitted.append(Admission(slot, mask, index, sample, list(prompt)))
        for (keep, wanted, tokens), mask in feeds.items():
            message.entries.append(Entry(slot, mask, settled, keep, wanted, list(tokens)))

    def ask_again(self, ask: int, sequences: list[Sequence], meter: RoundMeter) -> None:
        """Replaces the answers at each sequence's first uncommitted position with wider ones."""
        request = encode_ask(ask, [(sequence.slot, len(sequence.tokens)) for sequence in sequences])
        self._federation.link.broadcast(request)
        replies = self._federation.gather()
        meter.count_traffic(request, replies)
        meter.row["second_asks"] += len(sequences)
        for worker, reply in enumerate(replies):
            answers = self._decode(reply.data, len(sequences))
            for sequence, answer in zip(sequences, answers, strict=True):
                sequence.workers[worker].answers[0] = answer
