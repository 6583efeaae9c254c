"""Decides what each round guesses, which workers score it, and how many rounds are in flight."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from specfed_mpi.drafting.choosing import Choice
from specfed_mpi.drafting.costs import Forecast
from specfed_mpi.drafting.guesser import Guesser
from specfed_mpi.drafting.staging import STAGE_ROWS, Stage, draft_ahead
from specfed_mpi.engine.scheduler import Scheduler
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.tree import Spot
from specfed_mpi.engine.workers import PendingRound, Plan
from specfed_mpi.protocols.types import Guess
from specfed_mpi.settings import AUTO_GAMMA, MOST_ROUNDS

_SCOUT_SHARE = 0.6  # of the slowest worker's cost, at most
_ROWS_PER_GAIN = 1.0  # guesses that the slow workers must score for each token that scouts gain
_ROUND_GAIN = 1.08  # that one more round in flight must promise
_DISTANT = 0.005  # seconds of a round trip from which rounds draft on
_LIKELY = 0.4  # the chance from which a fixed draft length still follows a worker's own way

Ways = dict[Sequence, list[Spot]]


def _readers(sequences: list[Sequence]) -> list[int]:
    """The workers that have a weight in any of these."""
    return sorted({worker for sequence in sequences for worker in sequence.workers})


class Policy(ABC):
    def __init__(self, guesser: Guesser, forecast: Forecast) -> None:
        self.guesser, self.forecast = guesser, forecast

    @abstractmethod
    def plan(self, sequences: list[Sequence]) -> Plan:
        """Grows the sequences' trees, and says what the next round scores."""

    def rounds_at_once(self, scheduler: Scheduler) -> tuple[int, int]:
        """How many groups the sequences make, and how many rounds are to be in flight.

        More groups hide a slow link, and smaller ones read the weights more often.
        """
        forecast, count = self.forecast, len(scheduler.active)

        def speed(rounds: int) -> float:
            most = scheduler.batch_size * min(rounds, scheduler.most_batches)
            rows = (most if scheduler.has_waiting else min(count, most)) / rounds
            return (
                rows / forecast.round_seconds(forecast.everyone, rows, rounds) if rows >= 1 else 0
            )

        forecast.rounds = 1
        while forecast.rounds < MOST_ROUNDS and count:
            if speed(forecast.rounds + 1) <= _ROUND_GAIN * speed(forecast.rounds):
                break
            forecast.rounds += 1
        return forecast.rounds, forecast.rounds

    def share_cores(self, are_workers_busy: bool) -> None:
        if self.guesser.draft:
            self.guesser.draft.share_cores(are_workers_busy)

    def use_the_wait(self, sequences: list[Sequence], flight: PendingRound) -> None:
        """Before the server waits for this flight."""
        forecast = self.forecast
        if forecast.stages > 1:
            trip = forecast.round_seconds(forecast.everyone, STAGE_ROWS * len(sequences))
            draft_ahead(self.guesser, sequences, flight.sent_at + trip)

    def learn_costs(self, flight: PendingRound) -> None:
        forecast = self.forecast
        for cost, reply in zip(forecast.workers, flight.replies, strict=True):
            cost.observe(reply.rows, reply.seconds)
        computing = forecast.critical_path([reply.seconds for reply in flight.replies])
        # A trip also takes the time that it queued behind another, or lay unread.
        has_queued = flight.trip_seconds > flight.gap_seconds < 1.2 * computing
        in_transit, rows = max(flight.trip_seconds - computing, 0), max(flight.positions)
        if in_transit < forecast.link(rows) or (flight.waiting_seconds > 1e-3 and not has_queued):
            forecast.link.observe(rows, flight.sending_seconds + in_transit)

    def learn_guesses(self, guesses: list[Guess], symbol: int) -> None:
        for guess in guesses:
            self.forecast.chances.observe(guess.evidence, guess.token == symbol)

    def release(self, slots: list[int]) -> None:
        if self.guesser.draft:
            for slot in slots:
                self.guesser.draft.reader.release(slot)

    def start_afresh(self) -> None:
        if self.guesser.draft:
            self.guesser.draft.reader.clear()


class FixedPolicy(Policy):
    def __init__(
        self, guesser: Guesser, forecast: Forecast, gamma: int, looks_beyond: bool = False
    ) -> None:
        """looks_beyond: also runs the draft on the position after the guesses, for an audit."""
        super().__init__(guesser, forecast)
        self._gamma, self._looks_beyond = gamma, looks_beyond

    def _draft_after(self, ways: Ways) -> None:
        if places := [
            (s, way[-1]) for s, way in ways.items() if self.guesser.can_draft(s, way[-1])
        ]:
            self.guesser.step_draft(places, with_rivals=False)

    def plan(self, sequences: list[Sequence]) -> Plan:
        guesser = self.guesser
        growing = ways = {s: guesser.likeliest_way(s, _LIKELY) for s in sequences}
        for _ in range(self._gamma):
            growing = {s: way for s, way in growing.items() if len(way) <= s.reach}
            self._draft_after(growing)
            for sequence, way in growing.items():
                if not guesser.draft:
                    guesser.match(sequence, way[-1])
                while below := guesser.below(sequence, way[-1]):
                    way.append(below[0])
                for end in sequence.ends & way[-1].node.children.keys():
                    way[-1].node.children[end].is_planned = len(way) <= sequence.reach
        if self._looks_beyond:
            self._draft_after(ways)
        return Plan(ways, self.forecast.everyone)


@dataclass
class _Scouting:
    """The scouts' rounds so far, ahead of the other workers' next one."""

    scouts: list[int]
    before: Ways  # of the sequences in the last round
    last_seconds: float = 0.0
    seconds: float = 0.0


def _expected(way: list[Spot]) -> float:
    return sum(spot.survival for spot in way)


class AdaptivePolicy(Policy):
    """Drafts as far as it pays.

    When the slowest worker has rows to spare, cheap workers (scouts) first correct and extend the
    guesses over rounds of their own. They would have had to score those positions anyway.
    """

    def __init__(self, guesser: Guesser, forecast: Forecast) -> None:
        super().__init__(guesser, forecast)
        # Symbols that a scouts' round adds to guesses that are still right.
        self._scout_gain = 1.2 * guesser.unit.symbols_per_token
        self._scouting: _Scouting | None = None

    def start_afresh(self) -> None:
        super().start_afresh()
        self._scouting = None

    def rounds_at_once(self, scheduler: Scheduler) -> tuple[int, int]:
        """Sequences that are too few to hide the link draft on while their rounds are out."""
        (groups, _), forecast = super().rounds_at_once(scheduler), self.forecast
        rows, forecast.stages = STAGE_ROWS * len(scheduler.active), 1
        # Log-probabilities are looked up in logits that a later round would drop.
        if rows and groups == 1 and all(s.request.logprobs is None for s in scheduler.active):
            computing = forecast.critical_path([cost(rows) for cost in forecast.workers])
            if (hidden := int(forecast.link(rows) / computing)) and forecast.link(rows) > _DISTANT:
                forecast.stages = min(1 + hidden, MOST_ROUNDS)
        return groups, max(groups, forecast.stages)

    def plan(self, sequences: list[Sequence]) -> Plan:
        scouting, self._scouting = self._scouting, None
        if scouting and (plan := self._after_scouts(sequences, scouting)):
            return plan
        self.forecast.chances.fade()
        workers = _readers(sequences)
        if self.forecast.stages > 1:
            return Stage(self.guesser, self.forecast, workers).plan(sequences)
        if self.forecast.rounds == 1 and (scouts := self._scouts(workers, len(sequences))):
            ways = {sequence: self.guesser.likeliest_way(sequence) for sequence in sequences}
            return self._scout(ways, _Scouting(scouts, {}))
        return Choice(self.guesser, self.forecast, workers).plan(sequences)

    def _scouts(self, workers: list[int], rows: int) -> list[int]:
        seconds = {worker: self.forecast.workers[worker](rows) for worker in workers}
        cheap = [w for w, own in seconds.items() if own < _SCOUT_SHARE * max(seconds.values())]
        if not cheap:
            return []
        others = [worker for worker in workers if worker not in cheap]
        round_seconds = self.forecast.round_seconds
        has_spare_rows = round_seconds(others, 2 * rows) < 1.6 * round_seconds(others, rows)
        # Two rounds for one lose what the workers would do side by side, and a round trip.
        in_turn = round_seconds(cheap, rows) + round_seconds(others, rows)
        loses_little = in_turn < 1.4 * round_seconds(workers, rows)
        return cheap if has_spare_rows and loses_little else []

    def _scout(self, ways: Ways, scouting: _Scouting) -> Plan:
        choice = Choice(self.guesser, self.forecast, scouting.scouts)
        plan, seconds = choice.plan(list(ways)), choice.seconds
        self._scouting = _Scouting(scouting.scouts, ways, seconds, scouting.seconds + seconds)
        return plan

    def _after_scouts(self, sequences: list[Sequence], scouting: _Scouting) -> Plan | None:
        """Another scouts' round if it pays, or else the other workers'."""
        others = [worker for worker in _readers(sequences) if worker not in scouting.scouts]
        if not others or scouting.before.keys().isdisjoint(sequences):
            return None
        ways = {sequence: self.guesser.likeliest_way(sequence) for sequence in sequences}
        self._learn_gain(scouting.before, ways)
        choice = Choice(self.guesser, self.forecast, others, scouting.seconds)
        plan = choice.plan(sequences, may_draft=False)
        price, cost = choice.price, _ROWS_PER_GAIN * choice.node_seconds
        scouts, longest = (
            sum(1 << w for w in scouting.scouts),
            AUTO_GAMMA * self.guesser.unit.symbols_per_token,
        )
        savings = {
            sequence: self._scout_gain * (tip.survival * price - cost)
            for sequence, way in ways.items()
            if (tip := next((s for s in way if scouts & sequence.mask & ~s.node.asked), None))
            and len(tip.path) < min(sequence.reach, longest)
        }
        scouted = {sequence: ways[sequence] for sequence, gain in savings.items() if gain > 0}
        if scouted and sum(savings[sequence] for sequence in scouted) >= scouting.last_seconds:
            return self._scout(scouted, scouting)
        return plan

    def _learn_gain(self, before: Ways, after: Ways) -> None:
        most = 8.0 * self.guesser.unit.symbols_per_token
        for sequence, way in before.items():
            if sequence in after and not sequence.accepted_run:  # a commit shifts the depths
                gain = (_expected(after[sequence]) - _expected(way)) / way[-1].survival
                self._scout_gain += 0.05 * (min(max(gain, 0.0), most) - self._scout_gain)
