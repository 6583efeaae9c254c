"""Decides what each round guesses, which workers verify it, and how many rounds are in flight."""

from abc import ABC, abstractmethod

from specfed_mpi.drafting.costs import Forecast, Load, Pacing, Timing
from specfed_mpi.drafting.guesser import Guesser
from specfed_mpi.drafting.planner import RoundPlanner
from specfed_mpi.drafting.scouting import Scouting
from specfed_mpi.drafting.separate import SeparateGuesser
from specfed_mpi.drafting.staging import STAGE_ROWS, StagePlanner
from specfed_mpi.drafting.writing_on import Stint, stints_for
from specfed_mpi.protocols.types import Guess
from specfed_mpi.sequences.sequence import Generation, Plan, workers_of
from specfed_mpi.sequences.tree import TreePosition
from specfed_mpi.settings import MOST_ROUNDS

_GROUP_GAIN = 1.08  # One more group of sequences must promise this many times the speed.
_DISTANT_SECONDS = 0.005  # A link with a longer round trip than this gets stages.
_LIKELY = 0.4  # A fixed draft length still follows a worker's guesses above this chance.


class Policy(ABC):
    def __init__(self, guesser: Guesser, forecast: Forecast) -> None:
        self.guesser, self.forecast = guesser, forecast

    def plan(self, sequences: list[Generation], pacing: Pacing, are_separate: bool) -> Plan:
        """Grows the sequences' trees, and says which positions the next round verifies.

        If the workers `are_separate`, none is sent a guess that has come from another.
        """
        guesser = self.guesser
        if are_separate and any(len(sequence.workers) > 1 for sequence in sequences):
            guesser = SeparateGuesser(guesser.draft, guesser.chances, guesser.symbols)
        if guesser.draft:
            guesser.draft.share_cores(are_workers_busy=pacing.rounds > 1)
        for sequence in sequences:
            guesser.adopt_answers(sequence)
        return self._plan(guesser, sequences, pacing)

    @abstractmethod
    def _plan(self, guesser: Guesser, sequences: list[Generation], pacing: Pacing) -> Plan: ...

    def pacing(self, load: Load) -> Pacing:
        """More groups hide a slow link, but smaller ones read the weights more often."""
        forecast, groups = self.forecast, 1

        def speed(groups: int) -> float:
            most = load.batch_size * min(groups, load.most_batches)
            rows = (most if load.has_waiting else min(load.active, most)) / groups
            return (
                rows / forecast.round_seconds(forecast.everyone, rows, groups) if rows >= 1 else 0
            )

        while load.active and groups < MOST_ROUNDS:
            if speed(groups + 1) <= _GROUP_GAIN * speed(groups):
                break
            groups += 1
        return Pacing(groups)

    def stints(self, sequences: list[Generation], pacing: Pacing) -> dict[int, Stint]:
        """Says how much each worker writes on. It is empty if none should."""
        return {}

    def learn_costs(self, timing: Timing, passes: dict[int, int]) -> None:
        """`passes` has the count for each worker that may have made more than one."""
        forecast = self.forecast
        for worker, cost in enumerate(forecast.workers):
            count = passes.get(worker, 1)
            cost.observe(timing.rows[worker] // count, timing.compute_seconds[worker] / count)
        computing = forecast.critical_path(timing.compute_seconds)
        # A trip also includes any time that it queued behind another round, or lay unread.
        has_queued = timing.trip_seconds > timing.gap_seconds < 1.2 * computing
        in_transit, rows = max(timing.trip_seconds - computing, 0), max(timing.positions)
        if in_transit < forecast.link(rows) or (timing.waiting_seconds > 1e-3 and not has_queued):
            forecast.link.observe(rows, timing.sending_seconds + in_transit)

    def learn_guesses(self, guesses: list[Guess], symbol: int) -> None:
        for guess in guesses:
            self.forecast.chances.observe(guess.evidence, guess.token == symbol)

    def release(self, slots: list[int]) -> None:
        if self.guesser.draft:
            for slot in slots:
                self.guesser.draft.reader.release(slot)

    def reset(self) -> None:
        if self.guesser.draft:
            self.guesser.draft.reader.clear()


class FixedPolicy(Policy):
    """Drafts a chain of `gamma` guesses for each sequence, as the paper does."""

    def __init__(
        self, guesser: Guesser, forecast: Forecast, gamma: int, is_audit: bool = False
    ) -> None:
        """An audit also needs the draft's distribution at the position after the guesses."""
        super().__init__(guesser, forecast)
        self._gamma, self._is_audit = gamma, is_audit

    def _draft_after(self, paths: dict[Generation, list[TreePosition]]) -> None:
        ends = ((sequence, path[-1]) for sequence, path in paths.items())
        if positions := [pair for pair in ends if self.guesser.can_draft(*pair)]:
            self.guesser.add_draft_guesses(positions)

    def _plan(self, guesser: Guesser, sequences: list[Generation], pacing: Pacing) -> Plan:
        growing = paths = {s: guesser.likeliest_path(s, _LIKELY) for s in sequences}
        for _ in range(self._gamma):
            growing = {s: path for s, path in growing.items() if len(path) <= s.guess_room}
            self._draft_after(growing)
            for sequence, path in growing.items():
                if not guesser.draft:
                    guesser.add_ngram_guess(sequence, path[-1])
                while children := guesser.children(sequence, path[-1]):
                    path.append(children[0])
                # A guessed end needs no row, but counts as a guess that was checked.
                for end in sequence.end_symbols & path[-1].node.children.keys():
                    path[-1].node.children[end].is_planned = len(path) <= sequence.guess_room
        if self._is_audit:
            self._draft_after(paths)
        return Plan(paths, self.forecast.everyone)


class AdaptivePolicy(Policy):
    """Guesses as far as it pays, by the costs and chances that it has measured."""

    def __init__(self, guesser: Guesser, forecast: Forecast) -> None:
        super().__init__(guesser, forecast)
        self._scouting = Scouting(guesser, forecast)

    def reset(self) -> None:
        super().reset()
        self._scouting = Scouting(self.guesser, self.forecast)

    def pacing(self, load: Load) -> Pacing:
        """Sequences that are too few to hide the link in groups get stages."""
        pacing, forecast, rows = super().pacing(load), self.forecast, STAGE_ROWS * load.active
        if pacing.groups > 1 or not load.can_overlap or forecast.link(rows) <= _DISTANT_SECONDS:
            return pacing
        computing = forecast.critical_path([cost(rows) for cost in forecast.workers])
        # A draft's stages must not queue. Workers that write on lose more by standing idle.
        whole = int if self.guesser.draft else round
        return Pacing(stages=min(1 + whole(forecast.link(rows) / computing), MOST_ROUNDS))

    def stints(self, sequences: list[Generation], pacing: Pacing) -> dict[int, Stint]:
        """On bytes, each answer already comes with the worker's next few symbols."""
        is_distant = self.forecast.link(len(sequences)) > _DISTANT_SECONDS
        if not (sequences and is_distant and self.guesser.symbols.per_token == 1):
            return {}
        return stints_for(self.forecast, sequences, pacing)

    def _plan(self, guesser: Guesser, sequences: list[Generation], pacing: Pacing) -> Plan:
        may_scout = not isinstance(guesser, SeparateGuesser)
        if may_scout and (plan := self._scouting.go_on(sequences)):
            return plan
        self.forecast.chances.fade()
        workers = workers_of(sequences)
        if pacing.stages > 1:
            return StagePlanner(guesser, self.forecast, workers).plan(sequences)
        if may_scout and pacing.groups == 1 and (plan := self._scouting.begin(sequences)):
            return plan
        return RoundPlanner(guesser, self.forecast, workers, pacing.groups).plan(sequences)
