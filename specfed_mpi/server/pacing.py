"""Decides how far each round drafts, and which workers score it."""

from collections.abc import Iterator
from itertools import accumulate
from operator import mul
from typing import Protocol

from specfed_mpi.protocols.exact import Race
from specfed_mpi.server.forecast import evidence_of
from specfed_mpi.server.guesser import MAX_DEPTH, Guesser
from specfed_mpi.server.sequence import Guess, Sequence

_SCOUT_SHARE = 0.6  # of the slowest worker's cost, at most
_ROWS_PER_GAIN = 1.5  # guesses that the slow workers must score for each token that scouts gain

# Each sequence's depth of guesses, and the workers that score them.
Plan = tuple[dict[Sequence, int], list[int]]
Survivals = dict[Sequence, list[float]]


def _whole(sequences: list[Sequence], workers: list[int]) -> Plan:
    return {sequence: sequence.depth for sequence in sequences}, workers


class Pacer(Protocol):
    def plans(self, sequences: list[Sequence]) -> Iterator[Plan]:
        """The rounds of one cycle, in which every worker scores every sequence."""


class FixedPacer:
    def __init__(self, guesser: Guesser, gamma: int) -> None:
        self._guesser, self._gamma = guesser, gamma

    def plans(self, sequences: list[Sequence]) -> Iterator[Plan]:
        self._guesser.extend_by(sequences, self._gamma)
        yield _whole(sequences, self._guesser.forecast.everyone)


class AdaptivePacer:
    """Drafts as far as it pays.

    When the slowest worker has rows to spare, cheap workers (scouts) first correct and extend the
    guesses over rounds of their own. They would have had to score those positions anyway.
    """

    def __init__(self, guesser: Guesser, race: Race) -> None:
        self._guesser, self._forecast, self._race = guesser, guesser.forecast, race
        self._everyone = guesser.forecast.everyone
        self._scout_gain = 1.2  # tokens that a scouts' round adds to guesses that are still right

    def plans(self, sequences: list[Sequence]) -> Iterator[Plan]:
        self._forecast.chances.fade()
        if scouts := self._scouts(len(sequences)):
            yield from self._scouted_plans(sequences, scouts)
        else:
            self._guesser.extend_while_it_pays(sequences, self._everyone)
            yield _whole(sequences, self._everyone)

    def _scouts(self, rows: int) -> list[int]:
        seconds = [cost(rows) for cost in self._forecast.workers]
        cheap = [worker for worker, own in enumerate(seconds) if own < _SCOUT_SHARE * max(seconds)]
        others = [worker for worker in self._everyone if worker not in cheap]
        round_seconds = self._forecast.round_seconds
        has_spare_rows = round_seconds(others, 2 * rows) < 1.6 * round_seconds(others, rows)
        # Two rounds for one lose what the workers would do side by side, and a round trip.
        in_turn = round_seconds(cheap, rows) + round_seconds(others, rows)
        loses_little = in_turn < 1.4 * round_seconds(self._everyone, rows)
        return cheap if has_spare_rows and loses_little and self._race.has_weight(cheap) else []

    def _survivals(self, sequence: Sequence) -> list[float]:
        """For each depth from 0, the chance that all guesses up to it are right."""
        chances = (self._forecast.chances.of(guess.evidence) for guess in sequence.guesses)
        return list(accumulate(chances, mul, initial=1.0))

    def _scouted_plans(self, sequences: list[Sequence], scouts: list[int]) -> Iterator[Plan]:
        others = [worker for worker in self._everyone if worker not in scouts]
        scouted, spent = sequences, 0.0
        survivals = self._revised(sequences)
        while scouted:
            before = {sequence: survivals[sequence] for sequence in scouted}
            scouting_seconds = self._guesser.extend_while_it_pays(scouted, scouts)
            spent += scouting_seconds
            yield _whole(scouted, scouts)
            if not (survivals := self._revised(sequences)):
                return
            self._learn_gain(before, survivals)
            rows = sum(map(len, survivals.values()))
            seconds = self._forecast.round_seconds(others, rows)
            price = (spent + seconds) / sum(map(sum, survivals.values()))  # of a token
            row_seconds = self._forecast.round_seconds(others, rows + 1) - seconds
            savings = {
                sequence: self._scout_gain * (survival[-1] * price - _ROWS_PER_GAIN * row_seconds)
                for sequence, survival in survivals.items()
                if sequence.can_guess and len(survival) <= MAX_DEPTH
            }
            scouted = [sequence for sequence, saving in savings.items() if saving > 0]
            if sum(savings[sequence] for sequence in scouted) < scouting_seconds:
                break
        depths = {
            sequence: min(sequence.depth, sum(c * price > row_seconds for c in survival[1:]))
            for sequence, survival in survivals.items()
        }
        yield depths, others

    def _learn_gain(self, before: Survivals, after: Survivals) -> None:
        for sequence, survival in before.items():
            if not sequence.accepted_run:  # a commit would have shifted the depths
                gain = (sum(after[sequence]) - sum(survival)) / survival[-1]
                self._scout_gain += 0.05 * (min(max(gain, 0.0), 8.0) - self._scout_gain)

    def _revised(self, sequences: list[Sequence]) -> Survivals:
        unfinished = [sequence for sequence in sequences if not sequence.finish_reason]
        for sequence in unfinished:
            self._revise(sequence)
        return {sequence: self._survivals(sequence) for sequence in unfinished}

    def _revise(self, sequence: Sequence) -> None:
        """Replaces guesses with the best token of the workers that have answered."""
        for depth in range(max(len(view.answers) for view in sequence.workers)):
            answers = [
                v.answers[depth] if depth < len(v.answers) else None for v in sequence.workers
            ]
            token, low, rivals = self._race.leader(answers)
            evidence = evidence_of("worker", low, max(rivals.values()))
            if depth < len(sequence.guesses):
                guess = sequence.guesses[depth]
                if guess.evidence[0] != "worker":
                    self._forecast.chances.observe(guess.evidence, guess.token == token)
                if guess.token == token:
                    guess.evidence = evidence
                    continue
                sequence.drop_guesses(depth)
            if sequence.can_guess:
                sequence.guesses.append(Guess(token, "worker", evidence))
            return
