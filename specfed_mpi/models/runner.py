"""Runs one model over many ragged sequences. The draft and the workers all use this."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from specfed_mpi.models.batch import Batch
from specfed_mpi.models.cache import BlockCache, blocks_for


class Feed(NamedTuple):
    slot: int
    keep: int  # tokens of the continuation that stand
    tokens: list[int]  # what follows them
    wanted: int  # logits are returned after this many of the last tokens


class Runner:
    def __init__(
        self, forward: Callable[[Batch], torch.Tensor], blocks: int, most_rows: int
    ) -> None:
        self.cache = BlockCache(blocks)
        self.rows_computed = 0  # by the last call
        self._forward, self._most_rows = forward, most_rows

    @torch.inference_mode()
    def logits(self, feeds: list[Feed]) -> torch.Tensor:
        """[wanted positions in order, V] in float32. A GPU may still be computing them."""
        batches = self._plan(feeds)
        self.rows_computed = sum(len(batch.tokens) for batch in batches)
        parts = [self._forward(batch) for batch in batches]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).float()

    def _plan(self, feeds: list[Feed]) -> list[Batch]:
        sequences = [self.cache.sequences[feed.slot] for feed in feeds]
        for sequence, feed in zip(sequences, feeds, strict=True):
            standing = len(sequence.prompt) + feed.keep
            sequence.tokens[standing:] = feed.tokens
            sequence.computed = min(sequence.computed, standing, len(sequence.tokens) - feed.wanted)
        self.cache.make_room(sum(blocks_for(len(s.tokens)) - len(s.blocks) for s in sequences))
        batches = [Batch()]
        for sequence, feed in zip(sequences, feeds, strict=True):
            copy = None if sequence.blocks else self.cache.share_prefix(sequence)
            end = len(sequence.tokens)
            self.cache.reserve(sequence, end)
            while (start := sequence.computed) < end:
                if len(batches[-1].tokens) == self._most_rows:
                    batches.append(Batch())
                batch = batches[-1]
                row = len(batch.tokens)
                stop = sequence.computed = min(end, start + self._most_rows - row)
                batch.tokens += sequence.tokens[start:stop]
                batch.wanted += range(row + max(end - feed.wanted - start, 0), len(batch.tokens))
                batch.segments.append((row, stop - start, start))
                batch.tables.append(sequence.blocks[: blocks_for(stop)])
                if copy:
                    batch.copies.append(copy)
                    copy = None
        return batches
