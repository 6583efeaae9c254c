"""Decides which sequences are in the batch, within the blocks that the models' caches have."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from specfed_mpi.engine.request import DRAFT
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.models.passes.cache import BLOCK, blocks_for

_PROMPT_TOKENS_PER_ROUND = 1024  # keeps a round short, and so the answer to a signal quick
_ERRORS_PER_ROUND = 1024


class _Ledger:
    """The most blocks that one model's cache can be using. Shared ones count once."""

    def __init__(self) -> None:
        self.used = 0
        self._sharers = Counter[bytes]()

    def unshared(self, hashes: list[bytes]) -> int:
        """A block's hash covers all before it, so the known ones come first."""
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
    """Sequences take blocks as they grow. When a cache is full, the newest one is put back."""

    def __init__(
        self, batch_size: int, blocks: int, longest_draft: int, most_batches: int = 1
    ) -> None:
        """most_batches: that may be in flight at once."""
        self.batch_size, self.most_batches = batch_size, most_batches
        self._blocks, self._longest_draft = blocks, longest_draft
        self.active: dict[Sequence, dict[int, int]] = {}  # oldest first, with its blocks by model
        self.ledgers: dict[int, _Ledger] = defaultdict(_Ledger)
        self._sources: deque[Iterator[Sequence]] = deque()
        self._waiting: deque[Sequence] = deque()  # those put back, then the next new one
        self._free_slots = list(reversed(range(batch_size * most_batches)))
        self._vacated: list[int] = []
        self._finished: list[Sequence] = []

    def add(self, sequences: Iterator[Sequence]) -> None:
        self._sources.append(sequences)

    def _next(self) -> Sequence | None:
        while self._sources and not self._waiting:
            if sequence := next(self._sources[0], None):
                self._waiting.append(sequence)
            else:
                self._sources.popleft()
        return self._waiting[0] if self._waiting else None

    @property
    def has_waiting(self) -> bool:
        return bool(self._next())

    @property
    def is_idle(self) -> bool:
        return not self.active and not self._next()

    def _most_room(self, sequence: Sequence) -> int:
        """With a whole cache to itself. The last token is never read, so it needs no room."""
        longest = max(len(view.prompt) for view in sequence.workers.values())
        return min(sequence.limit - 1, self._blocks * BLOCK - longest)

    def _wanted_blocks(self, sequence: Sequence) -> dict[int, int] | None:
        """By model, for its tokens and a draft. Fails a sequence that outgrew the cache."""
        most = self._most_room(sequence)
        if sequence.held > most:
            sequence.fail(
                f"The sample has outgrown the cache of {self._blocks * BLOCK} tokens. To run it "
                "again, delete its row and resume with more memory or a larger --cache-tokens."
            )
            return None
        room = min(sequence.held + self._longest_draft, most)
        return {m: blocks_for(len(view.prompt) + room) for m, view in sequence.views.items()}

    def _grant(self, sequence: Sequence, blocks: dict[int, int]) -> None:
        self.active[sequence] = blocks
        rooms = (blocks[model] * BLOCK - len(view.prompt) for model, view in sequence.views.items())
        sequence.room = min(*rooms, sequence.limit - 1)

    def _remove(self, sequence: Sequence) -> None:
        for model, blocks in self.active.pop(sequence).items():
            self.ledgers[model].leave(sequence.request.shared_blocks[model], blocks)
        self._free_slots.append(sequence.slot)
        self._vacated.append(sequence.slot)

    def _grow(self, sequence: Sequence, busy: set[Sequence]) -> bool:
        """False if it must wait, as the sequence to be put back for it is not yet free."""
        if not (wanted := self._wanted_blocks(sequence)):
            return True
        held = self.active[sequence]
        extra = {model: max(wanted[model] - held[model], 0) for model in held}
        while any(self.ledgers[model].used + more > self._blocks for model, more in extra.items()):
            if (newest := next(reversed(self.active))) in busy or newest.finish_reason:
                return False
            self._remove(newest)
            newest.forget_models()
            self._waiting.appendleft(newest)
            if newest is sequence:
                return True
        for model, more in extra.items():
            self.ledgers[model].used += more
        self._grant(sequence, {model: held[model] + extra[model] for model in held})
        return True

    def _admit(self, places: int) -> None:
        budget, previous = _PROMPT_TOKENS_PER_ROUND, None
        growing = sum(sequence.room < sequence.limit - 1 for sequence in self.active)
        while len(self.active) < places and budget > 0 and len(self._finished) < _ERRORS_PER_ROUND:
            if not (sequence := self._next()):
                return
            draft = sequence.views.get(DRAFT)
            if draft and len(draft.prompt) + self._most_room(sequence) > self._blocks * BLOCK:
                del sequence.views[DRAFT]  # its longer prompt must not cut the sample short
            if sequence.error or not (wanted := self._wanted_blocks(sequence)):
                self._finished.append(self._waiting.popleft())
                continue
            shared = sequence.request.shared_blocks
            new = {
                model: blocks - len(shared[model]) + self.ledgers[model].unshared(shared[model])
                for model, blocks in wanted.items()
            }
            # A block is left for each sequence that may grow, or this one would soon be put back.
            if any(self.ledgers[m].used + more + growing > self._blocks for m, more in new.items()):
                return
            model, view = next(iter(sequence.workers.items()))
            budget -= sequence.held
            if view.prompt != previous:
                budget -= len(view.prompt) - BLOCK * (wanted[model] - new[model])
            for model, blocks in wanted.items():
                self.ledgers[model].enter(shared[model], blocks)
            self._grant(self._waiting.popleft(), wanted)
            sequence.slot, previous = self._free_slots.pop(), view.prompt
            sequence.admitted_at = sequence.admitted_at or time.perf_counter()
            growing += sequence.room < sequence.limit - 1

    def schedule(self, busy: set[Sequence], batches: int) -> list[Sequence]:
        """The unfinished sequences, each with room for its tokens and a draft.

        busy: those that a round in flight has.
        """
        for sequence in [s for s in self.active if not s.finish_reason]:
            wanted = min(sequence.held + self._longest_draft, sequence.limit - 1)
            if (
                sequence.room < wanted
                and sequence in self.active
                and not self._grow(sequence, busy)
            ):
                return []
        self._admit(self.batch_size * min(batches, self.most_batches))
        return [sequence for sequence in self.active if not sequence.finish_reason]

    def take_vacated(self) -> list[int]:
        """Slots that the models must let go before the next round."""
        vacated, self._vacated = self._vacated, []
        return vacated

    def take_finished(self, busy: set[Sequence]) -> list[Sequence]:
        done = [s for s in self.active if s.finish_reason and s not in busy]
        for sequence in done:
            self._remove(sequence)
        finished, self._finished = self._finished + done, []
        return finished
