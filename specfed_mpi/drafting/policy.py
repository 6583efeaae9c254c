"""Decides how far each round drafts, and which workers score it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

from specfed_mpi.drafting.guesser import Guesser
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.workers import Flight, Plan
from specfed_mpi.protocols.exact import leader
from specfed_mpi.protocols.types import Guess, evidence_of
from specfed_mpi.settings import AUTO_GAMMA

_SCOUT_SHARE = 0.6  # of the slowest worker's cost, at most
_ROWS_PER_GAIN = 1.5  # guesses that the slow workers must score for each token that scouts gain

Survivals = dict[Sequence, list[float]]  # for each depth from 0, the chance that it is reached


def _whole(sequences: list[Sequence], workers: list[int]) -> Plan:
    return Plan({sequence: sequence.depth for sequence in sequences}, workers)


def _readers(sequences: list[Sequence]) -> list[int]:
    """The workers that have a weight in any of these."""
    return sorted({worker for sequence in sequences for worker in sequence.workers})


class Policy(ABC):
    def __init__(self, guesser: Guesser) -> None:
        self.guesser, self.forecast = guesser, guesser.forecast

    @abstractmethod
    def plan(self, sequences: list[Sequence]) -> Plan:
        """Extends the sequences with guesses, and says what the next round scores."""

    def learn_costs(self, flight: Flight) -> None:
        forecast = self.forecast
        for cost, reply in zip(forecast.workers, flight.replies, strict=True):
            cost.observe(reply.rows, reply.seconds)
        computing = forecast.critical_path([reply.seconds for reply in flight.replies])
        in_transit = flight.sending_seconds + max(flight.waiting_seconds - computing, 0)
        forecast.link.observe(max(flight.positions), in_transit)

    def learn_guess(self, guess: Guess, token: int) -> None:
        self.forecast.chances.observe(guess.evidence, guess.token == token)

    def release(self, slots: list[int]) -> None:
        if self.guesser.draft:
            for slot in slots:
                self.guesser.draft.reader.release(slot)

    def start_afresh(self) -> None:
        if self.guesser.draft:
            self.guesser.draft.reader.clear()


class FixedPolicy(Policy):
    def __init__(self, guesser: Guesser, gamma: int, looks_beyond: bool = False) -> None:
        """looks_beyond: also runs the draft on the position after the guesses, for an audit."""
        super().__init__(guesser)
        self._gamma, self._looks_beyond = gamma, looks_beyond

    def plan(self, sequences: list[Sequence]) -> Plan:
        self.guesser.extend_by(sequences, self._gamma)
        if self._looks_beyond:
            going_on = [s for s in sequences if s.depth == len(s.guesses)]
            for sequence, guess in self.guesser.from_draft(going_on).items():
                sequence.outlook = replace(guess, source="none")
        return _whole(sequences, self.forecast.everyone)


@dataclass
class _Scouting:
    """The scouts' rounds so far, ahead of the other workers' next one."""

    scouts: list[int]
    before: Survivals  # of the sequences in the last round
    last_seconds: float = 0.0
    seconds: float = 0.0


class AdaptivePolicy(Policy):
    """Drafts as far as it pays.

    When the slowest worker has rows to spare, cheap workers (scouts) first correct and extend the
    guesses over rounds of their own. They would have had to score those positions anyway.
    """

    def __init__(self, guesser: Guesser) -> None:
        super().__init__(guesser)
        self._scout_gain = 1.2  # tokens that a scouts' round adds to guesses that are still right
        self._scouting: _Scouting | None = None

    def start_afresh(self) -> None:
        super().start_afresh()
        self._scouting = None

    def plan(self, sequences: list[Sequence]) -> Plan:
        scouting, self._scouting = self._scouting, None
        if scouting and (plan := self._after_scouts(sequences, scouting)):
            return plan
        self.forecast.chances.fade()
        workers = _readers(sequences)
        if scouts := self._scouts(workers, len(sequences)):
            return self._scout(self._revised(sequences), _Scouting(scouts, {}))
        self.guesser.extend_while_it_pays(sequences, workers)
        return _whole(sequences, workers)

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

    def _scout(self, survivals: Survivals, scouting: _Scouting) -> Plan:
        sequences = list(survivals)
        seconds = self.guesser.extend_while_it_pays(sequences, scouting.scouts)
        self._scouting = _Scouting(scouting.scouts, survivals, seconds, scouting.seconds + seconds)
        return _whole(sequences, scouting.scouts)

    def _after_scouts(self, sequences: list[Sequence], scouting: _Scouting) -> Plan | None:
        """Another scouts' round if it pays, or else the other workers'."""
        others = [worker for worker in _readers(sequences) if worker not in scouting.scouts]
        if not others or scouting.before.keys().isdisjoint(sequences):
            return None
        survivals = self._revised(sequences)
        self._learn_gain(scouting.before, survivals)
        rows = sum(map(len, survivals.values()))
        seconds = self.forecast.round_seconds(others, rows)
        price = (scouting.seconds + seconds) / sum(map(sum, survivals.values()))  # of a token
        row_seconds = self.forecast.round_seconds(others, rows + 1) - seconds
        savings = {
            sequence: self._scout_gain * (survival[-1] * price - _ROWS_PER_GAIN * row_seconds)
            for sequence, survival in survivals.items()
            if sequence.can_guess
            and len(survival) <= AUTO_GAMMA
            and not sequence.workers.keys().isdisjoint(scouting.scouts)
        }
        scouted = {sequence: survivals[sequence] for sequence, gain in savings.items() if gain > 0}
        if scouted and sum(savings[sequence] for sequence in scouted) >= scouting.last_seconds:
            return self._scout(scouted, scouting)
        depths = {
            sequence: min(sequence.depth, sum(c * price > row_seconds for c in survival[1:]))
            for sequence, survival in survivals.items()
        }
        return Plan(depths, others)

    def _learn_gain(self, before: Survivals, after: Survivals) -> None:
        for sequence, survival in before.items():
            if sequence in after and not sequence.accepted_run:  # a commit shifts the depths
                gain = (sum(after[sequence]) - sum(survival)) / survival[-1]
                self._scout_gain += 0.05 * (min(max(gain, 0.0), 8.0) - self._scout_gain)

    def _revised(self, sequences: list[Sequence]) -> Survivals:
        survivals = {}
        for sequence in sequences:
            self._revise(sequence)
            chances = (self.forecast.chances.of(guess.evidence) for guess in sequence.guesses)
            survivals[sequence] = list(accumulate(chances, mul, initial=1.0))
        return survivals

    def _revise(self, sequence: Sequence) -> None:
        """Replaces guesses with the best token of the workers that have answered."""
        views = sequence.workers
        for depth in range(max(len(view.answers) for view in views.values())):
            answers = {w: v.answers[depth] for w, v in views.items() if depth < len(v.answers)}
            token, lead = leader(sequence.request.terms, answers)
            evidence = evidence_of("worker", lead)
            if depth < len(sequence.guesses):
                guess = sequence.guesses[depth]
                if guess.evidence[0] != "worker":
                    self.learn_guess(guess, token)
                if guess.token == token:
                    guess.evidence = evidence
                    continue
                sequence.drop_guesses(depth)
            if sequence.can_guess:
                sequence.guesses.append(Guess(token, "worker", evidence))
            return
