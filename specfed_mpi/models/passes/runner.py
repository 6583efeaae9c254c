"""Runs one model over many ragged sequences. The draft and the workers all use this."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from specfed_mpi.models.passes.batch import MOST_TABLE_ENTRIES, Batch
from specfed_mpi.models.passes.cache import (
    BLOCK,
    BlockCache,
    CachedSequence,
    Provision,
    Tokens,
    blocks_for,
    common_length,
)
from specfed_mpi.models.passes.states import StateKeeper


class Feed(NamedTuple):
    """Asks for a continuation's logits. Feeds for one slot form a tree, and share their rows."""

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

        `states` is how many states a recurrent model may keep, and 0 for any other model.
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
        """Yields each pass's logits [wanted rows, vocabulary] in float32, in the feeds' order.

        A GPU may still be computing them. A row with NaN activations has NaN logits, as may the
        later positions of its branch, and it changes no other row.
        """
        for feed in {feed.slot: feed for feed in feeds if feed.settled}.values():
            self._settle(feed)
        return self._run(self._plan((self.cache.sequences[feed.slot], feed) for feed in feeds))

    def logits(self, feeds: list[Feed]) -> torch.Tensor:
        return torch.cat(list(self.passes(feeds)))

    def read_prompt_piece(
        self, slot: int, prompt: Sequence[int], most_tokens: int, adapter: int = 0
    ) -> bool:
        """Reads the next whole blocks of a long prompt, and tells whether another piece is due.

        It runs at most `most_tokens` rows, and leaves at most that many to the slot's first feed.
        The slot holds what was read until that feed, or until it is released. It may be admitted
        before or after the pieces, and `adapter` matters only until then.
        """
        if most_tokens < BLOCK:
            raise ValueError(f"A piece of a prompt must have at least {BLOCK} tokens.")
        prompt = tuple(prompt)
        sequence = self.cache.sequences.setdefault(slot, CachedSequence(prompt, adapter))
        start = cached = self.cache.cached_length(prompt[:-1], sequence.adapter)
        if self._states:
            start = self._states.tokens_read(sequence, prompt[:cached])
        if len(prompt) - start <= most_tokens:
            return False
        end = (start + most_tokens) // BLOCK * BLOCK
        end = cached if start < cached < end else end
        piece = CachedSequence(prompt[:end], sequence.adapter, read_ahead=sequence.read_ahead)
        batches = self._plan([(piece, Feed(slot, (), 0))])
        sequence.read_ahead = read = piece.branches[0]
        read.tokens, has_more = piece.prompt, len(prompt) - end > most_tokens
        if self._states:
            read.states = {end: read.states[end]}
            # Later prompts may well part where this one parts from the cache, or near its end.
            if end == cached or not has_more:
                self._states.keep_prefix((sequence.adapter, piece.prompt), read.states[end])
        deque(self._run(batches), maxlen=0)
        return has_more

    def _plan(self, feeds: Iterable[tuple[CachedSequence, Feed]]) -> deque[Batch]:
        batches, self._table_entries = deque([Batch()]), 0
        for sequence, feed in feeds:
            if not (provision := self.cache.provide(sequence, feed.tokens, feed.wanted)):
                provision = self.cache.make_room(sequence, feed.tokens, feed.wanted)
                batches.append(Batch())
            self._add(batches, sequence, feed, provision)
        self.cache.end_plan()
        self.rows_computed += sum(len(batch.tokens) for batch in batches)
        return batches

    def _run(self, batches: deque[Batch]) -> Iterator[torch.Tensor]:
        while batches:
            if (batch := batches.popleft()).tokens:
                with torch.inference_mode():
                    logits = self._forward(batch).float()
                if batch.wanted:
                    yield logits

    def _add(
        self, batches: deque[Batch], sequence: CachedSequence, feed: Feed, provision: Provision
    ) -> None:
        prompt = sequence.prompt
        (branch, known, copy), end = provision, len(prompt) + len(feed.tokens)
        start, path = min(known, end - feed.wanted), None
        if self._states:
            path = self._states.path(sequence, branch, start, end, feed.wanted, feed.settled)
            start = path.at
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
            batch.adapters.append(sequence.adapter)
            if copy:
                batch.copies.append(copy)
            if path:
                batch.pieces += path.pieces(row, stop)
            start, copy = stop, None
