"""Extends sequences with guesses from rank 0's own sources."""

from dataclasses import dataclass

from specfed_mpi.drafting.costs import Forecast
from specfed_mpi.drafting.sources import DraftModel, ngram_guess
from specfed_mpi.engine.request import DRAFT
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.protocols.types import Guess
from specfed_mpi.settings import AUTO_GAMMA

_CATCH_UP_ROUNDS = 16  # over which the draft's reading of a backlog is expected to pay off

Guesses = dict[Sequence, Guess]


@dataclass
class Guesser:
    draft: DraftModel | None
    forecast: Forecast
    ngram_ids: set[int]  # what an n-gram may propose

    def from_draft(self, sequences: list[Sequence]) -> Guesses:
        if not self.draft or not (readable := list(filter(self.draft.can_read, sequences))):
            return {}
        return dict(zip(readable, self.draft.step(readable), strict=True))

    def _from_ngrams(self, sequences: list[Sequence]) -> Guesses:
        return {s: guess for s in sequences if (guess := ngram_guess(s, self.ngram_ids))}

    def extend_by(self, sequences: list[Sequence], gamma: int) -> None:
        source = self.from_draft if self.draft else self._from_ngrams
        for _ in range(gamma):
            guesses = source([sequence for sequence in sequences if sequence.can_guess])
            for sequence, guess in guesses.items():
                sequence.guesses.append(guess)
            sequences = list(guesses)

    def extend_while_it_pays(self, sequences: list[Sequence], workers: list[int]) -> float:
        """Spends a second on guessing only to save more than a second in a round of `workers`.

        Returns the seconds that the guessing and that round are expected to take.
        """
        round_seconds = self.forecast.round_seconds
        survival = dict.fromkeys(sequences, 1.0)  # the chance that the guesses added here hold
        rows, tokens, spent = len(sequences), float(len(sequences)), 0.0
        backlogs = (s.backlog(view) for s in sequences if (view := s.workers.get(workers[0])))
        prompt_rows = max(sum(backlogs) - rows, 0)
        while growing := {
            s: c for s, c in survival.items() if s.can_guess and s.depth < AUTO_GAMMA
        }:
            price = (spent + round_seconds(workers, rows)) / tokens  # of a token
            load = rows + prompt_rows
            added = round_seconds(workers, load + len(growing)) - round_seconds(workers, load)
            least = added / len(growing) / price  # the chance at which a guess pays for its row
            guesses = self._from_ngrams([s for s, chance in growing.items() if chance > least])
            drafted, seconds = self._worth_drafting(growing, guesses, least, price)
            spent += seconds
            for sequence, guess in self.from_draft(drafted).items():
                guesses[sequence] = max(guess, guesses.get(sequence, guess), key=self._chance)
            survival = {}
            for sequence, guess in guesses.items():
                if (chance := growing[sequence] * self._chance(guess)) > least:
                    sequence.guesses.append(guess)
                    survival[sequence] = chance
                    rows, tokens = rows + 1, tokens + chance
        return spent + round_seconds(workers, rows)

    def _chance(self, guess: Guess | None) -> float:
        return self.forecast.chances.of(guess.evidence) if guess else 0.0

    def _worth_drafting(
        self, survival: dict[Sequence, float], ngrams: Guesses, least: float, price: float
    ) -> tuple[list[Sequence], float]:
        """The sequences for one step of the draft model, and its cost; none if it would not pay."""
        if not self.draft:
            return [], 0.0
        rate = self.forecast.chances.of(("draft", -1))
        gains = {
            sequence: chance * rate - max(least, chance * self._chance(ngrams.get(sequence)))
            for sequence, chance in survival.items()
            if self.draft.can_read(sequence)
        }
        chosen = [sequence for sequence, gain in gains.items() if gain > 0]
        seconds = self.draft.cost(len(chosen))
        backlog = sum(sequence.backlog(sequence.views[DRAFT]) for sequence in chosen)
        catch_up = (self.draft.cost(backlog) - seconds) / _CATCH_UP_ROUNDS
        pays = sum(gains[sequence] for sequence in chosen) * price > seconds + catch_up
        return (chosen, seconds) if pays else ([], 0.0)
