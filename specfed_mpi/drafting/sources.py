"""The two sources of guesses on rank 0: the draft model, and repeats of earlier text."""

import time

from specfed_mpi.drafting.costs import Cost
from specfed_mpi.errors import JobEnd
from specfed_mpi.models.card import Card
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.protocols.types import Guess
from specfed_mpi.sequences.request import DRAFT
from specfed_mpi.sequences.sequence import Generation
from specfed_mpi.system.threads import use_threads
from specfed_mpi.worker.reader import Guessing, Path, Reader, WorkerSequence


class DraftModel:
    def __init__(
        self, reader: Reader, card: Card, cost: Cost, guessing: Guessing, threads: tuple[int, int]
    ) -> None:
        """`threads` has the count for when the workers wait, and the one for when they work."""
        self.reader, self._card, self.cost, self._guessing = reader, card, cost, guessing
        self._threads, self._threads_in_use = threads, threads[0]

    def share_cores(self, are_workers_busy: bool) -> None:
        """A thread that must wait for a core stalls all the others."""
        if (count := self._threads[are_workers_busy]) != self._threads_in_use:
            use_threads(count)
            self._threads_in_use = count

    def can_read(self, sequence: Generation, path: Tokens) -> bool:
        """A draft with a shorter context than the workers' stops drafting there."""
        if not (state := sequence.models.get(DRAFT)):
            return False
        return state.prompt_length + sequence.cached_tokens + len(path) <= self._card.context

    def step(self, paths: list[tuple[Generation, Tokens]]) -> list[list[Guess]]:
        """Returns the guesses after each path, as `Reader.draft` does."""
        began, reader, before = time.perf_counter(), self.reader, self.reader.runner.rows_computed
        for sequence in dict(paths):
            state, request, sequence.undrafted = sequence.models[DRAFT], sequence.request, 0
            if not state.is_admitted:
                params, state.is_admitted = request.params_of(DRAFT), True
                reader.admit(
                    sequence.slot, WorkerSequence(params, sequence.sample, request.tokens[DRAFT])
                )
            reader.commit(sequence.slot, sequence.take_unsent(state))
        try:
            runs = reader.draft([Path(s.slot, path, 1) for s, path in paths], self._guessing)
        except JobEnd as error:
            raise JobEnd(f"rank 0 (the draft {self._card.name}): {error}") from None
        # A draft that seems too dear is never timed again, so one stall must not make it seem so.
        rows = reader.runner.rows_computed - before
        self.cost.observe(rows, min(time.perf_counter() - began, 2 * self.cost(rows)))
        return runs


def ngram_guess(sequence: Generation, path: Tokens, lengths: tuple[int, ...]) -> Guess | None:
    """Finds where the text last ended as it does after the path, and guesses what followed."""
    text = sequence.request.characters + sequence.characters + "".join(map(chr, path))
    guess = None
    for level, length in enumerate(lengths, 1):
        if (start := text.rfind(text[-length:], 0, -1)) < 0:
            break
        guess = Guess(ord(text[start + length]), "ngram", ("ngram", level))
    return guess
