"""Runs one model over many ragged sequences. The draft and the workers all use this."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from specfed_mpi.models.passes.batch import MOST_TABLE_ENTRIES, Batch
from specfed_mpi.models.passes.cache import BlockCache, Provision, Tokens, blocks_for, common_length
from specfed_mpi.models.passes.states import StateKeeper


class Feed(NamedTuple):
    """Several for one slot make a tree, whose common rows are run once."""

    slot: int
    tokens: Tokens  # the whole continuation
    wanted: int  # logits are returned after this many of the last tokens
    settled: int = 0  # tokens of the continuation that later feeds will start with too


class Runner:
    def __init__(
        self,
        forward: Callable[[Batch], torch.Tensor],
        blocks: int,
        most_rows: int,
        most_wanted: int,
        states: int = 0,
    ) -> None:
        """A pass has at most `most_rows` rows, and gives logits for at most `most_wanted`.

        states: how many a recurrent model may keep; 0 for any other model.
        """
        self.cache, self._states = BlockCache(blocks), StateKeeper(states) if states else None
        self.rows_computed = 0  # since it was made
        self._forward, self._most_rows, self._most_wanted = forward, most_rows, most_wanted

    def clear(self) -> None:
        self.cache.clear()
        if self._states:
            self._states.clear()

    def _settle(self, feed: Feed) -> None:
        sequence, settled = self.cache.sequences[feed.slot], feed.tokens[: feed.settled]

        def useful(tokens: Tokens) -> int:
            same = common_length(tokens, settled)
            return len(tokens) if same == len(settled) else same

        self.cache.prune(sequence, useful)
        if self._states:
            self._states.settle(sequence, feed.settled)

    def passes(self, feeds: list[Feed]) -> Iterator[torch.Tensor]:
        """Pieces of [wanted positions in order, V] in float32. A GPU may still be at work."""
        for feed in {feed.slot: feed for feed in feeds if feed.settled}.values():
            self._settle(feed)
        batches, self._table_entries = deque([Batch()]), 0
        for feed in feeds:
            sequence = self.cache.sequences[feed.slot]
            if not (provision := self.cache.provide(sequence, feed.tokens, feed.wanted)):
                provision = self.cache.make_room(sequence, feed.tokens, feed.wanted)
                batches.append(Batch())
            self._add(batches, sequence.prompt, feed, provision)
        self.cache.end_plan()
        self.rows_computed += sum(len(batch.tokens) for batch in batches)
        return self._run(batches)

    def logits(self, feeds: list[Feed]) -> torch.Tensor:
        return torch.cat(list(self.passes(feeds)))

    def _run(self, batches: deque[Batch]) -> Iterator[torch.Tensor]:
        while batches:
            if (batch := batches.popleft()).tokens:
                with torch.inference_mode():
                    logits = self._forward(batch).float()
                if batch.wanted:
                    yield logits

    def _add(self, batches: deque[Batch], prompt: Tokens, feed: Feed, provision: Provision) -> None:
        (branch, known, copy), end = provision, len(prompt) + len(feed.tokens)
        start, route = min(known, end - feed.wanted), None
        if self._states:
            route = self._states.route(prompt, branch, start, end, feed.wanted, feed.settled)
            start = route.at
        while start < end:
            batch = batches[-1]
            self._table_entries += blocks_for(end)
            if (
                len(batch.tokens) == self._most_rows
                or len(batch.wanted) == self._most_wanted
                or self._table_entries > MOST_TABLE_ENTRIES
            ):
                batches.append(batch := Batch())
                self._table_entries = blocks_for(end)
            row, first_wanted = len(batch.tokens), max(end - feed.wanted, start)
            stop = min(
                end,
                start + self._most_rows - row,
                first_wanted + self._most_wanted - len(batch.wanted),
            )
            batch.tokens += prompt[start:stop]
            batch.tokens += feed.tokens[max(start - len(prompt), 0) : max(stop - len(prompt), 0)]
            batch.wanted += range(row + first_wanted - start, len(batch.tokens))
            batch.segments.append((row, stop - start, start))
            batch.tables.append(branch.blocks[: blocks_for(stop)])
            if copy:
                batch.copies.append(copy)
            if route:
                batch.pieces += route.pieces(row, stop)
            start, copy = stop, None
