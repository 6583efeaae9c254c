"""Chooses where a recurrent model keeps its state: wherever a round may roll back or branch.

A state that was not kept only costs rows, since they are run again from an earlier one.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakSet

from specfed_mpi.models.passes.batch import Piece
from specfed_mpi.models.passes.cache import Branch, CachedSequence, State, Tokens

_PREFIX_SHARE = 8  # one state in so many is for prefixes that prompts have in common
_SHORTEST_PREFIX = 4  # tokens that such a state must save

Prefix = tuple[int, Tokens]  # an adapter, and the tokens that it has read


@dataclass
class StatePath:
    """Leads from one state through a feed's rows, and says where new states are kept."""

    at: int
    state: State | None
    stops: dict[int, State]  # by tokens read

    def pieces(self, row: int, end: int) -> Iterator[Piece]:
        for stop in sorted({end, *(stop for stop in self.stops if self.at < stop < end)}):
            after = self.stops.get(stop) or State()
            yield Piece(row, stop - self.at, self.state, after)
            row, self.at, self.state = row + stop - self.at, stop, after


class StateKeeper:
    def __init__(self, budget: int) -> None:
        self._budget, self._alive = budget, WeakSet[State]()
        self._prefixes = OrderedDict[Prefix, State]()  # the least recently used first

    def clear(self) -> None:
        self._prefixes.clear()

    def settle(self, sequence: CachedSequence, settled: int) -> None:
        """Drops all but the latest of the states before the last settled token."""
        for branch in sequence.branches:
            for at in sorted(a for a in branch.states if a < len(sequence.prompt) + settled)[:-1]:
                del branch.states[at]

    def _longest_prefix(self, adapter: int, tokens: Tokens) -> Tokens:
        kept = (prefix for reader, prefix in self._prefixes if reader == adapter)
        return max(
            (prefix for prefix in kept if tokens[: len(prefix)] == prefix), key=len, default=()
        )

    def tokens_read(self, sequence: CachedSequence, cached: Tokens) -> int:
        """Counts the tokens that a sequence with no branch yet need not run.

        `cached` is the start of its prompt whose keys and values the cache has.
        """
        if sequence.read_ahead:
            return len(sequence.read_ahead.tokens)
        return len(self._longest_prefix(sequence.adapter, cached))

    def keep_prefix(self, prefix: Prefix, state: State) -> None:
        """Keeps a state for later prompts that start alike, if the budget has room for it."""
        if len(self._alive) < self._budget:
            self._prefixes[prefix] = state
            if len(self._prefixes) > max(self._budget // _PREFIX_SHARE, 1):
                self._prefixes.popitem(last=False)

    def _from_prefix(self, adapter: int, shared: Tokens) -> StatePath:
        """Starts from the longest prefix whose state is kept.

        An earlier prompt began with the `shared` tokens too, so their state is worth keeping.
        """
        prefix = self._longest_prefix(adapter, shared)
        path = StatePath(len(prefix), self._prefixes.get((adapter, prefix)), {})
        if prefix:
            self._prefixes.move_to_end((adapter, prefix))
        if len(shared) - len(prefix) >= _SHORTEST_PREFIX and len(self._alive) < self._budget:
            path.stops[len(shared)] = State()
            self.keep_prefix((adapter, shared), path.stops[len(shared)])
        return path

    def path(
        self,
        sequence: CachedSequence,
        branch: Branch,
        start: int,
        end: int,
        wanted: int,
        settled: int,
    ) -> StatePath:
        """Plans a branch's rows up to `end`, from the latest state at or before `start`."""
        if at := max((at for at in branch.states if at <= start), default=0):
            path = StatePath(at, branch.states[at], {})
        else:
            path = self._from_prefix(sequence.adapter, sequence.prompt[:start])
        first = max(end - wanted + 1, len(sequence.prompt) + settled)
        spare = max(self._budget - len(self._alive), 1)
        for stop in {*range(first, min(end, first + spare)), end} - branch.states.keys():
            path.stops[stop] = branch.states[stop] = path.stops.get(stop) or State()
        self._alive.update(path.stops.values())
        return path
