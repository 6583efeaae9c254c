"""Runs one model over many ragged sequences. The draft and the workers all use this."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from specfed_mpi.models.batch import Batch
from specfed_mpi.models.cache import BlockCache, CachedSequence, Copy, blocks_for


class Feed(NamedTuple):
    slot: int
    keep: int  # tokens of the continuation that stand
    tokens: list[int]  # what follows them
    wanted: int  # logits are returned after this many of the last tokens


class Runner:
    def __init__(
        self,
        forward: Callable[[Batch], torch.Tensor],
        blocks: int,
        most_rows: int,
        most_wanted: int,
    ) -> None:
        """A pass has at most `most_rows` rows, and gives logits for at most `most_wanted`."""
        self.cache = BlockCache(blocks)
        self.rows_computed = 0  # by the last call
        self._forward, self._most_rows, self._most_wanted = forward, most_rows, most_wanted

    def passes(self, feeds: list[Feed]) -> Iterator[torch.Tensor]:
        """Pieces of [wanted positions in order, V] in float32. A GPU may still be at work."""
        sequences = [self.cache.sequences[feed.slot] for feed in feeds]
        for sequence, feed in zip(sequences, feeds, strict=True):
            standing = sequence.prompt_length + feed.keep
            sequence.tokens[standing:] = feed.tokens
            sequence.computed = min(sequence.computed, standing, len(sequence.tokens) - feed.wanted)
        batches = [Batch()]
        with self.cache.planning(sequences):
            for sequence, feed in zip(sequences, feeds, strict=True):
                copy, end = self.cache.provide(sequence, feed.wanted), len(sequence.tokens)
                self._add(batches, sequence, sequence.computed, end, feed.wanted, copy)
                sequence.computed = end
        return self._run(batches)

    def logits(self, feeds: list[Feed]) -> torch.Tensor:
        return torch.cat(list(self.passes(feeds)))

    def again(self, places: list[tuple[int, int]]) -> torch.Tensor:
        """The logits at (slot, position in the continuation) once more, with nothing undone."""
        batches = [Batch()]
        for slot, position in places:
            sequence = self.cache.sequences[slot]
            end = sequence.prompt_length + position
            self._add(batches, sequence, end - 1, end, 1, None)
        return torch.cat(list(self._run(batches)))

    def _run(self, batches: list[Batch]) -> Iterator[torch.Tensor]:
        self.rows_computed = sum(len(batch.tokens) for batch in batches)
        for batch in batches:
            with torch.inference_mode():
                logits = self._forward(batch).float()
            if batch.wanted:
                yield logits

    def _add(
        self,
        batches: list[Batch],
        sequence: CachedSequence,
        start: int,
        end: int,
        wanted: int,
        copy: Copy | None,
    ) -> None:
        while start < end:
            batch = batches[-1]
            if len(batch.tokens) == self._most_rows or len(batch.wanted) == self._most_wanted:
                batches.append(batch := Batch())
            row, first_wanted = len(batch.tokens), max(end - wanted, start)
            stop = min(
                end,
                start + self._most_rows - row,
                first_wanted + self._most_wanted - len(batch.wanted),
            )
            batch.tokens += sequence.tokens[start:stop]
            batch.wanted += range(row + first_wanted - start, len(batch.tokens))
            batch.segments.append((row, stop - start, start))
            batch.tables.append(sequence.blocks[: blocks_for(stop)])
            if copy:
                batch.copies.append(copy)
            start, copy = stop, None
