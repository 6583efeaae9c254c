"""The two sources of guesses on rank 0: the draft model, and repeats of earlier text."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch

from specfed_mpi.errors import JobEnd
from specfed_mpi.models.card import Card
from specfed_mpi.models.runner import Runner
from specfed_mpi.server.forecast import Cost
from specfed_mpi.server.sequence import Guess, Sequence

_LONGEST_NGRAM = 5

Result = TypeVar("Result")


class DraftModel:
    def __init__(self, runner: Runner, card: Card, cost: Cost) -> None:
        self._runner, self._card, self.cost = runner, card, cost

    def can_read(self, sequence: Sequence) -> bool:
        """A draft with a shorter context than the workers' stops drafting there."""
        length = len(sequence.tokens) + len(sequence.guesses)
        return bool(sequence.draft and len(sequence.draft.prompt) + length <= self._card.context)

    def step(self, sequences: list[Sequence], read: Callable[[torch.Tensor], Result]) -> Result:
        """Reads the logits, [sequences, V], for the position after each one's guesses."""
        began, feeds = time.perf_counter(), []
        for sequence in sequences:
            assert sequence.draft
            if not sequence.draft.is_admitted:
                sequence.draft.is_admitted = True
                self._runner.cache.admit(sequence.slot, sequence.draft.prompt)
            feed = sequence.feed(sequence.draft, sequence.depth, wanted=1)
            # The workers may have added tokens that the draft has no embedding for.
            feeds.append(
                feed._replace(tokens=[min(t, self._card.head_size - 1) for t in feed.tokens])
            )
        try:
            result = read(self._runner.logits(feeds))  # timed too, since this waits for a GPU
        except JobEnd as error:
            raise JobEnd(f"rank 0 (the draft {self._card.name}): {error}") from None
        # A draft that seems too dear is never timed again, so one stall must not make it seem so.
        rows = self._runner.rows_computed
        self.cost.observe(rows, min(time.perf_counter() - began, 2 * self.cost(rows)))
        return result

    def release(self, sequence: Sequence) -> None:
        self._runner.cache.release(sequence.slot)


def ngram_guess(sequence: Sequence, allowed: set[int]) -> Guess | None:
    """The token that followed the last time that the text ended as it does now."""
    # One character per token, so that str.rfind does the search.
    text = sequence.prompt_characters + "".join(map(chr, sequence.continuation()))
    found = None
    for length in range(1, _LONGEST_NGRAM + 1):
        start = text.rfind(text[-length:], 0, -1)
        if start < 0:
            break
        found = Guess(ord(text[start + length]), "ngram", ("ngram", length))
    return found if found and found.token in allowed else None
