"""Rounds that follow each other down a slow link, for the same sequences."""

import heapq
import time

from specfed_mpi.drafting.choosing import Choice
from specfed_mpi.drafting.costs import Forecast
from specfed_mpi.drafting.guesser import Guesser, Place
from specfed_mpi.engine.request import DRAFT
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.tree import Spot

STAGE_ROWS = 4  # of a sequence
_GROWTH = 1.3  # a stage's most time on the workers, over that of one row
_RIVAL_SHARE = 0.5  # of the best undrafted node's chance, below which a stage drafts on first
_LEAST_AHEAD = 0.02  # the chance of a node that is worth an idle draft's time


class Stage(Choice):
    """It is kept short, so that the one after a wrong guess need not queue for long."""

    def __init__(self, guesser: Guesser, forecast: Forecast, workers: list[int]) -> None:
        super().__init__(guesser, forecast, workers)
        self._trip = forecast.round_seconds(workers, 1)
        self._most_seconds = (self._trip - forecast.link(1)) * _GROWTH

    @property
    def price(self) -> float:
        return self._trip  # for a symbol that was not guessed

    @property
    def _load(self) -> float:
        return max(super()._load, STAGE_ROWS)  # the workers would else be idle

    @property
    def _is_full(self) -> bool:
        computing = self._forecast.round_seconds(self._workers, self._rows) - self._forecast.link(1)
        return computing > self._most_seconds

    def _has_time(self, seconds: float) -> bool:
        return not self._is_full and self._spent + seconds <= self._most_seconds

    def _begin(self, sequence: Sequence, best: Spot) -> None:
        if not best.path:  # otherwise a round that is out will commit something
            self._take(sequence, best)

    def _rivals_floor(self) -> float:
        """Its few rows must not go to rivals before it drafts on."""
        places = (*self._unanswered.values(), *self._candidates.values())
        chances = (place[1].survival for place in places if self._guesser.can_draft(*place))
        return _RIVAL_SHARE * max(chances, default=0.0)


def _undrafted(guesser: Guesser, sequence: Sequence) -> list[Place]:
    places, spots = [], [Spot((), sequence.root)]
    while spots:
        if (spot := spots.pop()).survival >= _LEAST_AHEAD:
            if len(spot.path) < sequence.reach and guesser.can_draft(sequence, spot):
                places.append((sequence, spot))
            spots += guesser.below(sequence, spot)
    return places


def draft_ahead(guesser: Guesser, sequences: list[Sequence], until: float) -> None:
    """While the server would only wait, so that the next stage can leave at once."""
    read = [s for s in sequences if DRAFT in s.views and s.views[DRAFT].is_admitted]
    while guesser.draft:
        found = (p for s in read if not s.finish_reason for p in _undrafted(guesser, s))
        places = heapq.nlargest(STAGE_ROWS * len(read), found, key=lambda p: p[1].survival)
        if not places or time.perf_counter() + guesser.draft.cost(len(places)) / 2 > until:
            return
        guesser.step_draft(places, with_rivals=True)
