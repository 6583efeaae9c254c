"""Decides what each round drafts, and which workers score it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

from specfed_mpi.protocols.exact import Race
from specfed_mpi.server.drafter import DraftModel, ngram_guess
from specfed_mpi.server.forecast import Forecast, evidence_of
from specfed_mpi.server.sequence import Guess, Sequence
from specfed_mpi.server.verifiers import Verifier

_MAX_DEPTH = 24
_SCOUT_SHARE = 0.6  # of the slowest worker's cost, at most
_CATCH_UP_ROUNDS = 16  # over which the draft's reading of a backlog is expected to pay off

# Each sequence's depth of guesses, and the workers that score them.
Plan = tuple[dict[Sequence, int], list[int]]


@dataclass
class FixedPacer:
    """Every round drafts γ tokens, and every worker scores them."""

    gamma: int
    verifier: Verifier
    draft: DraftModel | None
    forecast: Forecast
    allowed: set[int] | None  # the ids that an n-gram may propose; None rules n-grams out

    @property
    def _everyone(self) -> list[int]:
        return list(range(len(self.forecast.workers)))

    def _draft_step(self, sequences: list[Sequence]) -> dict[Sequence, Guess]:
        if not self.draft or not sequences:
            return {}
        places = [sequence.place(len(sequence.guesses)) for sequence in sequences]
        guesses = self.verifier.guesses(self.draft.logits(sequences), places)
        return dict(zip(sequences, guesses, strict=True))

    def _ngrams(self, sequences: list[Sequence]) -> dict[Sequence, Guess]:
        allowed = self.allowed
        return {s: guess for s in sequences if allowed and (guess := ngram_guess(s, allowed))}

    def _draftable(self, sequences: list[Sequence]) -> list[Sequence]:
        return [sequence for sequence in sequences if self.draft and self.draft.can_read(sequence)]

    def plans(self, sequences: list[Sequence]) -> Iterator[Plan]:
        """The rounds of one cycle, after which every sequence has been scored by every worker."""
        growing = sequences
        for _ in range(self.gamma):
            growing = [sequence for sequence in growing if sequence.can_guess]
            guesses = (
                self._draft_step(self._draftable(growing)) if self.draft else self._ngrams(growing)
            )
            for sequence, guess in guesses.items():
                sequence.guesses.append(guess)
            growing = list(guesses)
        yield {sequence: sequence.depth for sequence in sequences}, self._everyone


@dataclass
class AdaptivePacer(FixedPacer):
    """Spends a second on guessing only where it is expected to save more than a second.

    When the slowest worker has rows to spare, cheap workers (scouts) first correct and extend the
    guesses over rounds of their own. They would have had to score those positions anyway.
    """

    race: Race
    _scout_gain = 1.2  # expected tokens that a scouts' round adds to a guess that is still right

    def plans(self, sequences: list[Sequence]) -> Iterator[Plan]:
        self.forecast.chances.fade()
        scouts = self._scouts(len(sequences))
        if scouts:
            yield from self._cascade(sequences, scouts)
        else:
            self._extend(sequences, self._everyone)
            yield {sequence: sequence.depth for sequence in sequences}, self._everyone

    def _scouts(self, rows: int) -> list[int]:
        seconds = [cost(rows) for cost in self.forecast.workers]
        cheap = [worker for worker, own in enumerate(seconds) if own < _SCOUT_SHARE * max(seconds)]
        others = [worker for worker in self._everyone if worker not in cheap]
        round_seconds = self.forecast.round_seconds
        has_spare_rows = round_seconds(others, 2 * rows) < 1.6 * round_seconds(others, rows)
        # Two rounds for one lose what the workers would do side by side, and a round trip.
        in_turn = round_seconds(cheap, rows) + round_seconds(others, rows)
        loses_little = in_turn < 1.4 * round_seconds(self._everyone, rows)
        return cheap if has_spare_rows and loses_little and self.race.has_weight(cheap) else []

    def _survivals(self, sequence: Sequence) -> list[float]:
        """For each depth from 0, the chance that all guesses up to it are right."""
        chances = (self.forecast.chances.of(guess.evidence) for guess in sequence.guesses)
        return list(accumulate(chances, mul, initial=1.0))

    def _cascade(self, sequences: list[Sequence], scouts: list[int]) -> Iterator[Plan]:
        others = [worker for worker in self._everyone if worker not in scouts]
        scouted, spent = sequences, 0.0
        while scouted:
            for sequence in scouted:
                self._revise(sequence)
            before = {sequence: self._survivals(sequence) for sequence in scouted}
            round_seconds = self._extend(scouted, scouts)
            spent += round_seconds
            yield {sequence: sequence.depth for sequence in scouted}, scouts
            if not (
                sequences := [sequence for sequence in sequences if not sequence.finish_reason]
            ):
                return
            for sequence in sequences:
                self._revise(sequence)
            survivals = {sequence: self._survivals(sequence) for sequence in sequences}
            for sequence in survivals.keys() & before.keys():
                if not sequence.accepted_run:  # a commit would have shifted the depths
                    gain = (sum(survivals[sequence]) - sum(before[sequence])) / before[sequence][-1]
                    self._scout_gain += 0.05 * (min(max(gain, 0.0), 8.0) - self._scout_gain)
            rows = sum(map(len, survivals.values()))
            seconds = self.forecast.round_seconds(others, rows)
            price = (spent + seconds) / sum(map(sum, survivals.values()))  # of a token
            row_seconds = self.forecast.round_seconds(others, rows + 1) - seconds
            gains = {
                sequence: self._scout_gain * (survival[-1] * price - 1.5 * row_seconds)
                for sequence, survival in survivals.items()
                if sequence.can_guess and len(survival) <= _MAX_DEPTH
            }
            scouted = [sequence for sequence, gain in gains.items() if gain > 0]
            if sum(gains[sequence] for sequence in scouted) < round_seconds:
                break
        depths = {
            sequence: min(sequence.depth, sum(c * price > row_seconds for c in survival[1:]))
            for sequence, survival in survivals.items()
        }
        yield depths, others

    def _revise(self, sequence: Sequence) -> None:
        """Replaces guesses with the best token of the workers that have answered."""
        for depth in range(max(len(view.answers) for view in sequence.workers)):
            answers = [
                v.answers[depth] if depth < len(v.answers) else None for v in sequence.workers
            ]
            token, low, rivals = self.race.leader(answers)
            evidence = evidence_of("worker", low, max(rivals.values()))
            if depth < len(sequence.guesses):
                guess = sequence.guesses[depth]
                if guess.evidence[0] != "worker":
                    self.forecast.chances.observe(guess.evidence, guess.token == token)
                if guess.token == token:
                    guess.evidence = evidence
                    continue
                sequence.drop_guesses(depth)
            if sequence.can_guess:
                sequence.guesses.append(Guess(token, "worker", evidence))
            return

    def _extend(self, sequences: list[Sequence], workers: list[int]) -> float:
        """Adds the guesses that pay in a round of `workers`. Returns the round's expected time."""
        chance_of = self.forecast.chances.of
        survival = dict.fromkeys(sequences, 1.0)  # of the guesses added here
        rows, tokens, spent = len(sequences), float(len(sequences)), 0.0
        prompt_rows = sum(s.backlog(s.workers[workers[0]]) for s in sequences) - rows
        while survival := {
            s: chance for s, chance in survival.items() if s.can_guess and s.depth < _MAX_DEPTH
        }:
            price = (spent + self.forecast.round_seconds(workers, rows)) / tokens
            load = rows + max(prompt_rows, 0)
            added = self.forecast.round_seconds(workers, load + len(survival))
            least = (added - self.forecast.round_seconds(workers, load)) / len(survival) / price
            guesses = self._ngrams([s for s, chance in survival.items() if chance > least])
            rate = chance_of(("draft", -1))
            gains = {
                s: survival[s] * rate
                - max(least, survival[s] * chance_of(guesses[s].evidence) if s in guesses else 0)
                for s in self._draftable(list(survival))
            }
            drafted = [sequence for sequence, gain in gains.items() if gain > 0]
            if self.draft and drafted:
                backlog = sum(s.backlog(s.draft) for s in drafted if s.draft)
                seconds = self.draft.cost(len(drafted))
                catch_up = (self.draft.cost(backlog) - seconds) / _CATCH_UP_ROUNDS
                if sum(gains[sequence] for sequence in drafted) * price > seconds + catch_up:
                    spent += seconds
                    for sequence, guess in self._draft_step(drafted).items():
                        options = (guess, guesses.get(sequence, guess))
                        guesses[sequence] = max(options, key=lambda g: chance_of(g.evidence))
            survival = {s: survival[s] * chance_of(guess.evidence) for s, guess in guesses.items()}
            survival = {sequence: chance for sequence, chance in survival.items() if chance > least}
            for sequence, chance in survival.items():
                sequence.guesses.append(guesses[sequence])
                rows, tokens = rows + 1, tokens + chance
        return spent + self.forecast.round_seconds(workers, rows)
