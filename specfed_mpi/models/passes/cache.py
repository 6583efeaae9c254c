"""Bookkeeping for the paged KV cache: reference-counted blocks, found again by their tokens."""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import xxhash

from specfed_mpi.errors import JobEnd

BLOCK = 32  # tokens
# Keeping every idle block would in time touch the whole pool. So only a long prompt's stay until
# their memory is needed, and of the others just the newest few.
_LONG_PROMPT = 256  # tokens
_RECENT_BLOCKS = _LONG_PROMPT // BLOCK

Copy = tuple[int, int, int]  # from block, to block, tokens
Tokens = tuple[int, ...]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def keyed_blocks(tokens: Sequence[int], adapter: int = 0) -> Iterator[tuple[bytes, Tokens]]:
    """Yields each block's key: a hash of all the tokens before it, and the tokens in it.

    The adapter salts the hashes, since each adapter gives the same tokens other keys and values.
    """
    before = b"%d" % adapter if adapter else b""
    for start in range(0, len(tokens), BLOCK):
        held = tuple(tokens[start : start + BLOCK])
        yield before, held
        before = xxhash.xxh3_128_digest(before + array("I", held).tobytes())


def common_length(first: Tokens, second: Tokens) -> int:
    """Counts the tokens that both start with. It searches from the end, where branches part."""
    length = same = min(len(first), len(second))
    while first[:same] != second[:same]:
        same = max(2 * same - length - 4, 0)
    return next((n for n in range(same, length) if first[n] != second[n]), length)


@dataclass(eq=False)
class State:
    """Stands for what a model's recurrent layers hold after some tokens.

    A route keeps that in `layers`, or in a StatePool for as long as this object lives.
    """

    layers: dict[Any, Any] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Branch:
    """One continuation of a prompt, whose keys and values are computed or planned."""

    tokens: Tokens
    blocks: list[int]
    states: dict[int, State] = field(default_factory=dict)  # by tokens read, with the prompt's


@dataclass(slots=True)
class CachedSequence:
    prompt: Tokens
    adapter: int = 0
    branches: list[Branch] = field(default_factory=list)
    # This holds the start of the prompt that was read in pieces, until there is a first branch.
    read_ahead: Branch | None = None
    # If it is set, this much of the prompt stays after the sequence ends, however long it is.
    lasting_tokens: int | None = None


class Provision(NamedTuple):
    branch: Branch
    known: int  # tokens, with the prompt's, that need not be run
    copy: Copy | None


class _Index:
    """Finds blocks by the tokens that they hold."""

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
        """Finds the block that starts with most of these tokens. Returns (how many, block)."""
        followers = self._followers.get(before, [])
        at = bisect_left(followers, tokens)
        matches = (
            (common_length(tokens, other), self.blocks[before, other])
            for other in followers[max(at - 1, 0) : at + 1]
        )
        return max(matches, default=(0, 0))


class BlockCache:
    """Gives out blocks to sequences, and remembers which tokens each block holds.

    Live sequences always share the whole blocks that their prompts have in common, short of a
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
        self._sources: list[int] = []  # idle blocks that planned copies read
        # Idle blocks that the index knows, the oldest first.
        self._recent, self._lasting = OrderedDict[int, None](), OrderedDict[int, None]()

    @property
    def used_blocks(self) -> int:
        return len(self._references)

    def cached_length(self, tokens: Tokens, adapter: int) -> int:
        """Counts the first tokens that the cache has in whole blocks."""
        keys = keyed_blocks(tokens[: len(tokens) // BLOCK * BLOCK], adapter)
        return BLOCK * sum(1 for _ in takewhile(self._index.blocks.__contains__, keys))

    def admit(self, slot: int, prompt: Sequence[int], adapter: int = 0) -> None:
        """Starts a sequence, which keeps the pieces of its prompt that the slot has read."""
        sequence, earlier = CachedSequence(tuple(prompt), adapter), self.sequences.get(slot)
        read = earlier.read_ahead if earlier and earlier.adapter == adapter else None
        if read and sequence.prompt[: len(read.tokens)] == read.tokens:
            sequence.read_ahead = read
        else:
            self.release(slot)
        self.sequences[slot] = sequence

    def release(self, slot: int) -> None:
        sequence = self.sequences.pop(slot, None)
        if sequence and sequence.read_ahead:
            self._shorten(sequence.read_ahead, 0)
        if sequence and sequence.branches:
            branch = self._keep_longest(sequence)
            self._publish(branch, sequence.prompt + branch.tokens, sequence.adapter)
            is_long = len(sequence.prompt) >= _LONG_PROMPT
            lasting = blocks_for(len(sequence.prompt)) if is_long else 0
            if sequence.lasting_tokens is not None:
                lasting = sequence.lasting_tokens // BLOCK
            # The last first, so that no block is evicted before those that follow it.
            for number, block in reversed(list(enumerate(branch.blocks))):
                self._let_go(block, self._lasting if number < lasting else self._recent)

    def prune(self, sequence: CachedSequence, useful: Callable[[Tokens], int]) -> None:
        """Cuts each branch to its useful length, and drops those that another one covers.

        This frees room that planned rows may use, so no later row may share a pass with them.
        """
        for branch in sequence.branches:
            if (length := useful(branch.tokens)) < len(branch.tokens):
                branch.tokens, end = branch.tokens[:length], len(sequence.prompt) + length
                branch.states = {at: state for at, state in branch.states.items() if at <= end}
                self._shorten(branch, blocks_for(end))
        if len(sequence.branches) > 1:
            kept: list[Branch] = []
            for branch in sorted(sequence.branches, key=lambda branch: -len(branch.tokens)):
                covers = (b for b in kept if b.tokens[: len(branch.tokens)] == branch.tokens)
                if cover := next(covers, None):
                    cover.states |= branch.states
                    self._shorten(branch, 0)
                else:
                    kept.append(branch)
            sequence.branches = kept

    def make_room(self, sequence: CachedSequence, tokens: Tokens, wanted: int) -> Provision:
        """Frees other branches' blocks until `provide` succeeds.

        Rows that are already planned may use those blocks, so the new rows need a later pass.
        """
        self.end_plan()
        self.prune(sequence, lambda held: common_length(held, tokens))
        # One branch each is all that the scheduler counts. It cannot count a draft's own tokens.
        holders = [other for other in self.sequences.values() if other.branches]
        for other in holders:
            self._keep_longest(other)
        while not (provision := self.provide(sequence, tokens, wanted)):
            if not holders:
                raise JobEnd("The KV cache is full.")
            self._shorten(holders.pop().branches.pop(), 0)
        return provision

    def end_plan(self) -> None:
        """Lets go of the idle blocks that the calls to `provide` held as sources of copies."""
        while self._sources:
            self._let_go(self._sources.pop(), self._recent)

    def provide(self, sequence: CachedSequence, tokens: Tokens, wanted: int) -> Provision | None:
        """Finds blocks for a continuation, whose last `wanted` rows will be run in any case.

        It starts from the longest prefix that has been computed or planned. Whole blocks are
        shared, and a part of one is copied. Returns None if there is no room.
        """
        if not sequence.branches:
            return self._begin(sequence, tokens, wanted)
        matches = [(common_length(branch.tokens, tokens), branch) for branch in sequence.branches]
        same, branch = max(matches, key=lambda match: (match[0], -len(match[1].tokens)))
        known, end = len(sequence.prompt) + same, len(sequence.prompt) + len(tokens)
        if same == len(tokens):
            return Provision(branch, known, None)
        whole, part = divmod(known, BLOCK)
        is_unshared = not part or self._references[branch.blocks[whole]] == 1
        extends = is_unshared and same == len(branch.tokens)
        if blocks_for(end) - whole - (extends and part > 0) > self._size - self.used_blocks:
            return None
        if extends:
            last = branch.blocks[-1]
            if part and last in self._index.keys and len(self._index.keys[last][1]) > part:
                self._index.discard(last)
            branch.tokens = tokens
            self._extend(branch, end)
            return Provision(branch, known, None)
        states = {at: state for at, state in branch.states.items() if at <= known}
        fork = Branch(tokens, list(map(self._hold, branch.blocks[:whole])), states)
        self._extend(fork, end)
        sequence.branches.append(fork)
        copy = (branch.blocks[whole], fork.blocks[whole], part) if part else None
        return Provision(fork, known, copy)

    def _begin(self, sequence: CachedSequence, tokens: Tokens, wanted: int) -> Provision | None:
        text, shared, length, source = sequence.prompt + tokens, list[int](), 0, 0
        if sequence.read_ahead:  # The index gives these blocks back before any block is taken.
            self._shorten(sequence.read_ahead, 0)
        for key in keyed_blocks(text[: len(text) - wanted], sequence.adapter):
            if len(key[1]) < BLOCK or key not in self._index.blocks:
                length, source = self._index.closest(*key)
                break
            shared.append(self._index.blocks[key])
        new = blocks_for(len(text)) - sum(block in self._references for block in shared)
        if (spare := self._size - self.used_blocks - new) < 0:
            return None
        if length and source not in self._references:
            if spare:  # an idle source must outlive this plan
                self._sources.append(self._hold(source))
            else:
                length = 0
        sequence.branches.append(branch := Branch(tokens, list(map(self._hold, shared))))
        if sequence.read_ahead:
            branch.states, sequence.read_ahead = sequence.read_ahead.states, None
        self._extend(branch, len(text))
        self._publish(branch, sequence.prompt, sequence.adapter)
        copy = (source, branch.blocks[len(shared)], length) if length else None
        return Provision(branch, len(shared) * BLOCK + length, copy)

    def _keep_longest(self, sequence: CachedSequence) -> Branch:
        sequence.branches.sort(key=lambda branch: -len(branch.tokens))
        while len(sequence.branches) > 1:
            self._shorten(sequence.branches.pop(), 0)
        return sequence.branches[0]

    def _shorten(self, branch: Branch, blocks: int) -> None:
        while len(branch.blocks) > blocks:
            self._let_go(branch.blocks.pop(), self._recent)

    def _publish(self, branch: Branch, text: Tokens, adapter: int) -> None:
        for block, key in zip(branch.blocks, keyed_blocks(text, adapter), strict=False):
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

    def _extend(self, branch: Branch, tokens: int) -> None:
        while len(branch.blocks) * BLOCK < tokens:
            branch.blocks.append(self._hold(self._take()))

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        if len(self._recent) <= _RECENT_BLOCKS and self._touched < self._size:
            self._touched += 1
            return self._touched - 1
        self._index.discard(block := next(iter(self._recent or self._lasting)))
        return block
