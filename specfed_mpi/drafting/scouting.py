"""Lets cheap workers, called scouts, correct and extend the guesses before the slow ones read them.

The scouts would have had to answer those positions anyway. This pays when the slowest worker's
pass is bound by reading its weights, so that more rows cost it little.
"""

from dataclasses import dataclass

from specfed_mpi.drafting.costs import Forecast
from specfed_mpi.drafting.guesser import Guesser
from specfed_mpi.drafting.planner import RoundPlanner
from specfed_mpi.sequences.sequence import Generation, Plan, workers_of
from specfed_mpi.sequences.tree import TreePosition
from specfed_mpi.settings import AUTO_GAMMA

_SCOUT_SHARE = 0.6  # A scout's pass takes at most this share of the slowest worker's.
_MOST_DOUBLING_COST = 1.6  # Twice the rows may take the slow workers this many times as long.
_MOST_SPLITTING_COST = 1.4  # Two rounds in turn may take this many times as long as one for all.
_FIRST_GAIN_TOKENS, _MOST_GAIN_TOKENS, _LEARNING_RATE = 1.2, 8.0, 0.05

Paths = dict[Generation, list[TreePosition]]  # Each sequence has its likeliest path.


@dataclass
class _Progress:
    """The scouts' rounds since the slow workers' last one."""

    scouts: list[int]
    paths: Paths  # These were the paths before the scouts' last round.
    last_seconds: float = 0.0
    seconds: float = 0.0


def _expected_symbols(path: list[TreePosition]) -> float:
    return sum(position.survival for position in path)


class Scouting:
    def __init__(self, guesser: Guesser, forecast: Forecast) -> None:
        self._guesser, self._forecast = guesser, forecast
        # A scouts' round adds this many symbols to a path whose guesses are right.
        self._gain = _FIRST_GAIN_TOKENS * guesser.symbols.per_token
        self._progress: _Progress | None = None

    def begin(self, sequences: list[Generation]) -> Plan | None:
        """Plans a first round for the scouts, if there are any."""
        if not (scouts := self._scouts(workers_of(sequences), len(sequences))):
            return None
        return self._scout(self._paths(sequences), _Progress(scouts, {}))

    def go_on(self, sequences: list[Generation]) -> Plan | None:
        """After a scouts' round, plans another if it pays, or else the slow workers' round."""
        progress, self._progress = self._progress, None
        if not progress or progress.paths.keys().isdisjoint(sequences):
            return None
        if not (others := [w for w in workers_of(sequences) if w not in progress.scouts]):
            return None
        self._learn_gain(progress.paths, paths := self._paths(sequences))
        planner = RoundPlanner(self._guesser, self._forecast, others, 1, progress.seconds)
        plan = planner.plan(sequences, may_draft=False)
        saved, spent = planner.seconds_per_symbol, planner.seconds_per_position
        savings = {
            sequence: self._gain * (tip.survival * saved - spent)
            for sequence, path in paths.items()
            if (tip := self._first_unscouted(sequence, path, progress.scouts))
        }
        scouted = {sequence: paths[sequence] for sequence, gain in savings.items() if gain > 0}
        if scouted and sum(savings[sequence] for sequence in scouted) >= progress.last_seconds:
            return self._scout(scouted, progress)
        return plan

    def _paths(self, sequences: list[Generation]) -> Paths:
        return {sequence: self._guesser.likeliest_path(sequence) for sequence in sequences}

    def _scouts(self, workers: list[int], rows: int) -> list[int]:
        seconds = {worker: self._forecast.workers[worker](rows) for worker in workers}
        cheap = [w for w in workers if seconds[w] < _SCOUT_SHARE * max(seconds.values())]
        if not cheap:
            return []
        slow, time_of = [w for w in workers if w not in cheap], self._forecast.round_seconds
        has_spare_rows = time_of(slow, 2 * rows) < _MOST_DOUBLING_COST * time_of(slow, rows)
        # Two rounds for one lose what the workers would do side by side, and a round trip.
        in_turn = time_of(cheap, rows) + time_of(slow, rows)
        loses_little = in_turn < _MOST_SPLITTING_COST * time_of(workers, rows)
        return cheap if has_spare_rows and loses_little else []

    def _first_unscouted(
        self, sequence: Generation, path: list[TreePosition], scouts: list[int]
    ) -> TreePosition | None:
        mask = sum(1 << worker for worker in scouts) & sequence.worker_mask
        longest = min(sequence.guess_room, AUTO_GAMMA * self._guesser.symbols.per_token)
        return next((one for one in path[:longest] if mask & ~one.node.asked), None)

    def _scout(self, paths: Paths, progress: _Progress) -> Plan:
        planner = RoundPlanner(self._guesser, self._forecast, progress.scouts)
        plan, seconds = planner.plan(list(paths)), planner.seconds
        self._progress = _Progress(progress.scouts, paths, seconds, progress.seconds + seconds)
        return plan

    def _learn_gain(self, before: Paths, after: Paths) -> None:
        most = _MOST_GAIN_TOKENS * self._guesser.symbols.per_token
        for sequence, path in before.items():
            if sequence in after and not sequence.accepted_run:  # A commit would shift the depths.
                added = _expected_symbols(after[sequence]) - _expected_symbols(path)
                gain = min(max(added / path[-1].survival, 0.0), most)
                self._gain += _LEARNING_RATE * (gain - self._gain)
