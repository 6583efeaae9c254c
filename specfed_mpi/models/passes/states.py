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


@dataclass
class StatePath:
    """From one state through a feed's rows."""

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
        self._prefixes = OrderedDict[Tokens, State]()  # the least recently used first

    def clear(self) -> None:
        self._prefixes.clear()

    def settle(self, sequence: CachedSequence, settled: int) -> None:
        """Of the states before the last settled token, only the latest can serve again."""
        for branch in sequence.branches:
            for at in sorted(a for a in branch.states if a < len(sequence.prompt) + settled)[:-1]:
                del branch.states[at]

    def _from_prefix(self, prompt: Tokens, shared: int) -> StatePath:
        """shared: tokens that an earlier prompt began with too, as later ones then may."""
        known = (own for own in self._prefixes if len(own) <= shared and prompt[: len(own)] == own)
        prefix = max(known, key=len, default=())
        route = StatePath(len(prefix), self._prefixes.get(prefix), {})
        if prefix:
            self._prefixes.move_to_end(prefix)
        if shared - len(prefix) >= _SHORTEST_PREFIX and len(self._alive) < self._budget:
            route.stops[shared] = self._prefixes[prompt[:shared]] = State()
            if len(self._prefixes) > max(self._budget // _PREFIX_SHARE, 1):
                self._prefixes.popitem(last=False)
        return route

    def route(
        self, prompt: Tokens, branch: Branch, start: int, end: int, wanted: int, settled: int
    ) -> StatePath:
        """For a branch's rows from `start` to `end`, or from earlier if there is no state there."""
        if at := max((at for at in branch.states if at <= start), default=0):
            route = StatePath(at, branch.states[at], {})
        else:
            route = self._from_prefix(prompt, min(start, len(prompt)))
        first = max(end - wanted + 1, len(prompt) + settled)
        spare = max(self._budget - len(self._alive), 1)
        for stop in {*range(first, min(end, first + spare)), end} - branch.states.keys():
            route.stops[stop] = branch.states[stop] = route.stops.get(stop) or State()
        self._alive.update(route.stops.values())
        return route
