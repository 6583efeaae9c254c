"""Decides which sequences are in the batch, within the blocks that the models' caches have."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from specfed_mpi.models.passes.cache import BLOCK, blocks_for
from specfed_mpi.sequences.choices import ChoiceScoring
from specfed_mpi.sequences.request import DRAFT
from specfed_mpi.sequences.sequence import Generation, Sequence

_PROMPT_TOKENS_PER_ROUND = 1024  # This keeps a round short, and so the answer to a signal quick.
_ERRORS_PER_ROUND = 1024


class Capacity(NamedTuple):
    batch_size: int
    most_batches: int  # This many batches may be in flight at once, to hide a slow link.
    blocks: int  # Each model's cache has this many.
    longest_draft: int
    prompt_piece: int  # A prompt of over twice this many tokens is read this many each round.


class _Ledger:
    """An upper bound on the blocks that one model's cache uses. Shared blocks count once.

    The scheduler never asks a cache what it holds, since that would cost a trip.
    """

    def __init__(self) -> None:
        self.used = 0
        self._sharers = Counter[bytes]()

    def unshared(self, hashes: list[bytes]) -> int:
        """Counts a prompt's new blocks. A hash covers all earlier blocks, so those come last."""
        known = (n for n in range(len(hashes), 0, -1) if hashes[n - 1] in self._sharers)
        return len(hashes) - next(known, 0)

    def enter(self, hashes: list[bytes], blocks: int) -> None:
        self.used += blocks - len(hashes) + self.unshared(hashes)
        self._sharers.update(hashes)

    def leave(self, hashes: list[bytes], blocks: int) -> None:
        for key in hashes:
            self._sharers[key] -= 1
            if not self._sharers[key]:
                del self._sharers[key]
        self.used -= blocks - len(hashes) + self.unshared(hashes)


class Scheduler:
    """Sequences take blocks as they grow. When a cache is full, the newest sequence is evicted.

    An evicted sequence goes back to the head of the queue, and later goes on where it was.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.active: dict[Sequence, dict[int, int]] = {}  # Each has its blocks, by model.
        self.ledgers: dict[int, _Ledger] = defaultdict(_Ledger)
        self._waiting = deque[Sequence]()  # The evicted come first, and then the next new one.
        # A request may have thousands of samples, so they are made only as places come free.
        self._unstarted: dict[int, Iterator[Sequence]] = {}
        self._free_slots = list(reversed(range(capacity.batch_size * capacity.most_batches)))
        self._vacated: list[int] = []
        self._finished: list[Sequence] = []
        # A sample under `one_of` is held back until these, which score its choices, have ended.
        self._scorings: dict[Sequence, ChoiceScoring] = {}

    def add(self, request_id: int, sequences: Iterator[Sequence]) -> None:
        self._unstarted[request_id] = sequences
        self._refill()

    def abort(self, request_id: int) -> None:
        """Sequences in the batch keep their slots until the rounds that have them are back."""
        self._unstarted.pop(request_id, None)
        self._waiting = deque(s for s in self._waiting if s.request.id != request_id)
        self._scorings = {s: one for s, one in self._scorings.items() if s.request.id != request_id}
        self._refill()
        for sequence in self.active:
            if sequence.request.id == request_id:
                sequence.fail("The request was aborted.")

    def _refill(self) -> None:
        while self._unstarted and not self._waiting:
            request_id, sequences = next(iter(self._unstarted.items()))
            if sequence := next(sequences, None):
                self._waiting.append(sequence)
            else:
                del self._unstarted[request_id]

    def _take_waiting(self) -> Sequence:
        sequence = self._waiting.popleft()
        self._refill()
        return sequence

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def queued_requests(self) -> int:
        return len(self._unstarted)

    @property
    def is_idle(self) -> bool:
        return not (self.active or self._waiting or self._finished)

    def _most_tokens(self, sequence: Sequence) -> int:
        """The continuation that fits with a whole cache. The last token is never read."""
        longest = max(state.prompt_length for state in sequence.workers.values())
        return min(sequence.token_limit - 1, self.capacity.blocks * BLOCK - longest)

    def _wanted_blocks(self, sequence: Sequence) -> dict[int, int] | None:
        """By model, the blocks for a sequence and its next draft. It fails if none can hold it."""
        most = self._most_tokens(sequence)
        if sequence.cached_tokens > most:
            sequence.fail(
                f"The sample has outgrown the cache of {self.capacity.blocks * BLOCK} tokens. To "
                "run it again, delete its row and resume with more memory or a larger "
                "--cache-tokens."
            )
            return None
        tokens = min(sequence.cached_tokens + self.capacity.longest_draft, most)
        return {m: blocks_for(state.prompt_length + tokens) for m, state in sequence.models.items()}

    def _grant(self, sequence: Sequence, blocks: dict[int, int]) -> None:
        self.active[sequence] = blocks
        rooms = (blocks[m] * BLOCK - state.prompt_length for m, state in sequence.models.items())
        sequence.reserved_tokens = min(*rooms, sequence.token_limit - 1)

    def _remove(self, sequence: Sequence) -> None:
        for model, blocks in self.active.pop(sequence).items():
            self.ledgers[model].leave(sequence.request.shared_blocks[model], blocks)
        self._free_slots.append(sequence.slot)
        self._vacated.append(sequence.slot)

    def drop_unweighted_workers(self, sequence: Sequence) -> None:
        """A worker whose weight has turned out to be 0 does no more work on the sequence."""
        request = sequence.request
        for worker in [w for w in sequence.workers if not request.params.weights[w]]:
            sequence.drop_worker(worker)
            if blocks := self.active.get(sequence):
                self.ledgers[worker].leave(request.shared_blocks[worker], blocks.pop(worker))

    def _grow(self, sequence: Sequence, busy: set[Sequence]) -> bool:
        """Returns False if it must wait, because the sequence to evict is still in a round."""
        if not (wanted := self._wanted_blocks(sequence)):
            return True
        granted, size = self.active[sequence], self.capacity.blocks
        extra = {model: max(wanted[model] - granted[model], 0) for model in granted}
        while any(self.ledgers[model].used + more > size for model, more in extra.items()):
            if (newest := next(reversed(self.active))) in busy or newest.finish_reason:
                return False
            self._remove(newest)
            newest.evict()
            self._waiting.appendleft(newest)
            if newest is sequence:
                return True
        for model, more in extra.items():
            self.ledgers[model].used += more
        self._grant(sequence, {model: granted[model] + extra[model] for model in granted})
        return True

    def _is_held_up(self, sequence: Sequence) -> bool:
        """A request is weighed once, by its first sequence, and its others wait for the result."""
        return sequence.awaits_weights and any(
            other.request.id == sequence.request.id for other in self.active
        )

    def _admit_next(self, growing: int) -> int | None:
        """Moves the first waiting sequence into the batch, or among the finished if it has failed.

        Returns the prompt tokens that a worker must read for it, or None if it has to wait.
        """
        sequence, capacity = self._waiting[0], self.capacity
        request, draft = sequence.request, sequence.models.get(DRAFT)
        if request.error:
            sequence.fail(request.error)
        elif self._is_held_up(sequence):
            return None
        elif request.retrieval:
            self.drop_unweighted_workers(sequence)
        if draft and draft.prompt_length + self._most_tokens(sequence) > capacity.blocks * BLOCK:
            del sequence.models[DRAFT]  # The draft's longer prompt must not cut the sample short.
        if sequence.error or not (wanted := self._wanted_blocks(sequence)):
            self._finished.append(self._take_waiting())
            return 0
        hashes = request.shared_blocks
        shared = {m: len(hashes[m]) - self.ledgers[m].unshared(hashes[m]) for m in wanted}
        # A block is left for each sequence that may grow, or this one would soon be evicted.
        if any(
            self.ledgers[model].used + blocks - shared[model] + growing > capacity.blocks
            for model, blocks in wanted.items()
        ):
            return None
        unread = {
            w: state.prompt_length - BLOCK * shared[w] for w, state in sequence.workers.items()
        }
        delays_others = any(isinstance(s, Generation) and not s.finish_reason for s in self.active)
        # Weighing reads the prompt without its passage first, in the blocks that pieces would hold.
        may_split = delays_others and not sequence.awaits_weights
        for worker, state in sequence.workers.items():
            state.is_reading_prompt = may_split and unread[worker] > 2 * capacity.prompt_piece
        for model, blocks in wanted.items():
            self.ledgers[model].enter(hashes[model], blocks)
        newest = next(reversed(self.active), None)
        self._grant(self._take_waiting(), wanted)
        sequence.slot = self._free_slots.pop()
        sequence.admitted_at = sequence.admitted_at or time.perf_counter()
        is_repeat = newest and newest.request.tokens == request.tokens
        return sequence.cached_tokens + (0 if is_repeat else max(unread.values()))

    def _admit(self, places: int) -> None:
        budget = _PROMPT_TOKENS_PER_ROUND
        growing = sum(s.reserved_tokens < s.token_limit - 1 for s in self.active)
        while self._waiting and len(self.active) < places and budget > 0:
            # The ledger counts a prompt's blocks as shared from its admission. So nothing is
            # admitted behind a prompt that is still being read.
            newest, sequence = next(reversed(self.active), None), self._waiting[0]
            if (newest and newest.is_reading_prompt) or len(self._finished) >= _ERRORS_PER_ROUND:
                return
            if (tokens := self._admit_next(growing)) is None:
                return
            budget -= tokens
            growing += not sequence.error and sequence.reserved_tokens < sequence.token_limit - 1

    def schedule(self, busy: set[Sequence], batches: int) -> list[Sequence]:
        """Admits what fits. Returns the unfinished sequences, each with room for a draft.

        `busy` holds the sequences that are in a round in flight, which cannot be evicted.
        """
        capacity = self.capacity
        for sequence in [s for s in self.active if not s.finish_reason]:
            wanted = min(sequence.cached_tokens + capacity.longest_draft, sequence.token_limit - 1)
            if (
                sequence.reserved_tokens < wanted
                and sequence in self.active
                and not self._grow(sequence, busy)
            ):
                return []
        self._admit(capacity.batch_size * min(batches, capacity.most_batches))
        return [sequence for sequence in self.active if not sequence.finish_reason]

    def take_vacated(self) -> list[int]:
        """Returns the slots that the models must release before the next round."""
        vacated, self._vacated = self._vacated, []
        return vacated

    def take_finished(self, busy: set[Sequence]) -> list[Sequence]:
        done = [s for s in self.active if s.finish_reason and s not in busy]
        for sequence in done:
            self._remove(sequence)
        finished, self._finished = self._finished + done, []
        return [result for sequence in finished if (result := self._result_of(sequence))]

    def _result_of(self, sequence: Sequence) -> Sequence | None:
        """Returns the sample that is complete now that this sequence has ended, if any."""
        if scoring := self._scorings.pop(sequence, None):
            scoring.unfinished -= 1
            return None if scoring.unfinished else scoring.finish()
        if isinstance(sequence, Generation) and sequence.request.choices:
            windows = (scoring := ChoiceScoring(sequence)).sequences
            self._scorings |= dict.fromkeys(windows, scoring)
            self._waiting.extendleft(reversed(windows))
            return None if windows else sequence
        return sequence
