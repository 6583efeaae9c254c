"""Bookkeeping for the paged KV cache: reference-counted blocks, found again by their tokens."""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import xxhash

from specfed_mpi.errors import JobEnd

BLOCK = 32  # tokens
# Keeping every idle block would in time touch the whole pool. So only a long prompt's stay until
# their memory is needed, and of the others just the newest few.
_LONG_PROMPT = 256  # tokens
_RECENT_BLOCKS = 16

Copy = tuple[int, int, int]  # from block, to block, tokens
Tokens = tuple[int, ...]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def keyed_blocks(tokens: Sequence[int]) -> Iterator[tuple[bytes, Tokens]]:
    """For each block, a hash of all the tokens before it, and its own tokens."""
    before = b""
    for start in range(0, len(tokens), BLOCK):
        own = tuple(tokens[start : start + BLOCK])
        yield before, own
        before = xxhash.xxh3_128_digest(before + array("I", own).tobytes())


def _common_length(first: Tokens, second: Tokens) -> int:
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@dataclass(slots=True)
class CachedSequence:
    tokens: list[int]  # prompt and continuation
    prompt_length: int
    settled: int  # tokens that it came with, which are never rolled back and so may be shared
    computed: int = 0  # tokens whose keys and values are in the blocks
    blocks: list[int] = field(default_factory=list)


class _Index:
    """Blocks by the tokens that they hold."""

    def __init__(self) -> None:
        self.blocks: dict[tuple[bytes, Tokens], int] = {}
        self.keys: dict[int, tuple[bytes, Tokens]] = {}
        self._followers: dict[bytes, list[Tokens]] = {}  # sorted

    def add(self, block: int, key: tuple[bytes, Tokens]) -> None:
        self.blocks[key], self.keys[block] = block, key
        insort(self._followers.setdefault(key[0], []), key[1])

    def discard(self, block: int) -> None:
        if key := self.keys.pop(block, None):
            followers = self._followers[key[0]]
            del self.blocks[key], followers[bisect_left(followers, key[1])]
            if not followers:
                del self._followers[key[0]]

    def closest(self, before: bytes, tokens: Tokens) -> tuple[int, int]:
        """How many of these tokens the best block starts with, and that block."""
        followers = self._followers.get(before, [])
        at = bisect_left(followers, tokens)
        matches = (
            (_common_length(tokens, other), self.blocks[before, other])
            for other in followers[max(at - 1, 0) : at + 1]
        )
        return max(matches, default=(0, 0))


class BlockCache:
    """Live sequences always share the whole blocks that their prompts have in common, short of a
    prompt's last token. The scheduler counts on that.
    """

    def __init__(self, blocks: int) -> None:
        self._size = blocks
        self.clear()

    def clear(self) -> None:
        self.sequences: dict[int, CachedSequence] = {}
        self._index = _Index()
        self._references: dict[int, int] = {}
        self._touched = 0  # later blocks have never been used, and so take no memory
        self._empty: list[int] = []
        # Idle blocks that the index knows, the oldest first.
        self._recent, self._lasting = OrderedDict[int, None](), OrderedDict[int, None]()

    @property
    def used_blocks(self) -> int:
        return len(self._references)

    def admit(self, slot: int, prompt: Sequence[int], continuation: Sequence[int] = ()) -> None:
        tokens = [*prompt, *continuation]
        self.sequences[slot] = CachedSequence(tokens, len(prompt), len(tokens))

    def release(self, slot: int) -> None:
        if sequence := self.sequences.pop(slot, None):
            self._publish(sequence, sequence.computed)
            is_long = sequence.prompt_length >= _LONG_PROMPT
            lasting = blocks_for(sequence.prompt_length) if is_long else 0
            # The last first, so that no block is evicted before those that follow it.
            for number, block in reversed(list(enumerate(sequence.blocks))):
                self._let_go(block, self._lasting if number < lasting else self._recent)

    @contextmanager
    def planning(self, sequences: list[CachedSequence]) -> Iterator[None]:
        """Around the calls to `provide` for one round."""
        wanted = sum(max(blocks_for(len(s.tokens)) - len(s.blocks), 0) for s in sequences)
        self._spare, self._sources = self._size - self.used_blocks - wanted, list[int]()
        yield
        for block in self._sources:
            self._let_go(block, self._recent)

    def provide(self, sequence: CachedSequence, wanted: int) -> Copy | None:
        """Gives a sequence blocks for all its tokens, of which the last `wanted` must be run.

        A new one starts from the longest prefix that has been computed or planned. Whole blocks
        are shared, and a part of one is returned as a copy to be made.
        """
        if sequence.blocks:
            self._extend(sequence)
            return None
        usable, length, source = min(sequence.settled, len(sequence.tokens) - wanted), 0, 0
        for key in keyed_blocks(sequence.tokens[:usable]):
            if len(key[1]) < BLOCK or key not in self._index.blocks:
                length, source = self._index.closest(*key)
                break
            sequence.blocks.append(self._hold(self._index.blocks[key]))
        shared = len(sequence.blocks)
        if length and source not in self._references:
            # An idle source must outlive this plan, which a full cache cannot afford.
            self._spare -= 1
            if self._spare < 0:
                length = 0
            else:
                self._sources.append(self._hold(source))
        sequence.computed = shared * BLOCK + length
        self._extend(sequence)
        self._publish(sequence, sequence.prompt_length)
        return (source, sequence.blocks[shared], length) if length else None

    def _publish(self, sequence: CachedSequence, length: int) -> None:
        keys = keyed_blocks(sequence.tokens[:length])
        for block, key in zip(sequence.blocks, keys, strict=False):
            twin = self._index.blocks.get(key)
            is_whole = block in self._index.keys and len(self._index.keys[block][1]) == BLOCK
            if twin in self._references or is_whole:
                continue
            if twin is not None:
                self._index.discard(self._hold(twin))
                self._let_go(twin, self._recent)
            self._index.discard(block)
            self._index.add(block, key)

    def _hold(self, block: int) -> int:
        self._recent.pop(block, None)
        self._lasting.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1
        return block

    def _let_go(self, block: int, idle: OrderedDict[int, None]) -> None:
        self._references[block] -= 1
        if not self._references[block]:
            del self._references[block]
            if block in self._index.keys:
                idle[block] = None
            else:
                self._empty.append(block)

    def _extend(self, sequence: CachedSequence) -> None:
        while len(sequence.blocks) * BLOCK < len(sequence.tokens):
            sequence.blocks.append(self._hold(self._take()))

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        if len(self._recent) <= _RECENT_BLOCKS and self._touched < self._size:
            self._touched += 1
            return self._touched - 1
        if not (idle := self._recent or self._lasting):
            raise JobEnd("The KV cache is full.")  # the scheduler counts blocks, so this is a bug
        self._index.discard(block := next(iter(idle)))
        return block
