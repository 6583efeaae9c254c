"""Plans stages: rounds for the same sequences that follow each other down a slow link.

Each stage goes on from the guesses of those still in flight, as if they were right.
"""

from specfed_mpi.drafting.costs import Forecast
from specfed_mpi.drafting.guesser import Guesser
from specfed_mpi.drafting.planner import RoundPlanner
from specfed_mpi.sequences.sequence import Generation
from specfed_mpi.sequences.tree import TreePosition

STAGE_ROWS = 4  # A stage has about this many rows for each sequence.
_GROWTH = 1.3  # A stage may take the workers this many times as long as a single row.
# A stage drafts deeper before it takes a position below this share of the best undrafted chance.
_SIDE_BRANCH_SHARE = 0.5


class StagePlanner(RoundPlanner):
    """A stage is kept short, so that the one after a wrong guess need not queue for long."""

    def __init__(self, guesser: Guesser, forecast: Forecast, workers: list[int]) -> None:
        super().__init__(guesser, forecast, workers)
        self._trip_seconds = self._round_seconds(1)
        self._most_seconds = (self._trip_seconds - forecast.link(1)) * _GROWTH

    @property
    def seconds_per_symbol(self) -> float:
        """A symbol that was not guessed costs a whole trip."""
        return self._trip_seconds

    @property
    def _pass_rows(self) -> float:
        """The first few rows are free, since the workers would otherwise be idle."""
        return max(super()._pass_rows, STAGE_ROWS)

    @property
    def _is_full(self) -> bool:
        return self._round_seconds(self._rows) - self._forecast.link(1) > self._most_seconds

    def _has_time_to_draft(self, seconds: float) -> bool:
        return not self._is_full and self._guessing_seconds + seconds <= self._most_seconds

    def _take_first(self, sequence: Generation, best: TreePosition) -> None:
        """Only the root must be asked about. Otherwise a round in flight will commit something."""
        if not best.path:
            self._take(sequence, best)

    def _least_chance_before_drafting(self) -> float:
        positions = (*self._unanswered.values(), *self._candidates.values())
        chances = (pair[1].survival for pair in positions if self._guesser.can_draft(*pair))
        return _SIDE_BRANCH_SHARE * max(chances, default=0.0)
