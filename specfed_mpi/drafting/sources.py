"""The two sources of guesses on rank 0: the draft model, and repeats of earlier text."""

import time
from collections.abc import Callable

from specfed_mpi.drafting.costs import Cost
from specfed_mpi.engine.request import DRAFT
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.errors import JobEnd
from specfed_mpi.models.card import Card
from specfed_mpi.protocols.types import Draws, Guess
from specfed_mpi.worker.reader import Reader

_LONGEST_NGRAM = 5


class DraftModel:
    def __init__(
        self, reader: Reader, card: Card, cost: Cost, guess: Callable[[Draws], list[Guess]]
    ) -> None:
        self.reader, self._card, self.cost, self._guess = reader, card, cost, guess

    def can_read(self, sequence: Sequence) -> bool:
        """A draft with a shorter context than the workers' stops drafting there."""
        view, length = sequence.views.get(DRAFT), len(sequence.tokens) + len(sequence.guesses)
        return bool(view and len(view.prompt) + length <= self._card.context)

    def _known(self, tokens: list[int]) -> list[int]:
        """The workers may have added tokens that the draft has no embedding for."""
        return [min(token, self._card.head_size - 1) for token in tokens]

    def step(self, sequences: list[Sequence]) -> list[Guess]:
        """For the position after each one's guesses."""
        began, feeds = time.perf_counter(), []
        for sequence in sequences:
            view, slot, depth = sequence.views[DRAFT], sequence.slot, sequence.depth
            if sequence.introduce(view):
                terms, tokens = sequence.request.terms, self._known(sequence.tokens)
                self.reader.admit(slot, terms, sequence.sample, view.prompt, tokens)
            keep = sequence.sync(view, depth)
            added = self._known(sequence.continuation(keep, depth))
            feeds.append(self.reader.feed(slot, keep, added, 1, len(sequence.tokens)))
        try:
            passes = self.reader.read(feeds)
            guesses = [guess for rows in passes for guess in self.reader.apply(rows, self._guess)]
        except JobEnd as error:
            raise JobEnd(f"rank 0 (the draft {self._card.name}): {error}") from None
        # A draft that seems too dear is never timed again, so one stall must not make it seem so.
        rows = self.reader.runner.rows_computed
        self.cost.observe(rows, min(time.perf_counter() - began, 2 * self.cost(rows)))
        return guesses


def ngram_guess(sequence: Sequence, allowed: set[int]) -> Guess | None:
    """The token that followed the last time that the text ended as it does now."""
    text = sequence.request.characters + sequence.characters
    for guess in sequence.guesses:
        text += chr(guess.token)
    found = None
    for length in range(1, _LONGEST_NGRAM + 1):
        start = text.rfind(text[-length:], 0, -1)
        if start < 0:
            break
        found = ord(text[start + length]), length
    if not found or found[0] not in allowed:
        return None
    return Guess(found[0], "ngram", ("ngram", found[1]))
