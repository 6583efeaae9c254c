"""Turns the workers' answers into committed symbols and log-probabilities.

Where the answers prove too little, the round gets a further question for the workers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specfed_mpi.engine.rounds import Ask, PendingRound
from specfed_mpi.errors import RequestFailed
from specfed_mpi.protocols.base import ServerHalf
from specfed_mpi.protocols.likelihoods import Inquiry, Likelihoods, first_width, inquiry_for
from specfed_mpi.protocols.types import Answers, Guess, Need, Verdict
from specfed_mpi.sequences.choices import ForkSequence
from specfed_mpi.sequences.scoring import WindowSequence
from specfed_mpi.sequences.sequence import Generation, Sequence
from specfed_mpi.transport.messages import Topic

_WHOLE_BYTES_AT_ONCE = 2**25  # One exchange may carry this much of whole distributions.


def ask_for_text(sequence: WindowSequence) -> Ask:
    width = first_width(sequence.request.params, sequence.window.top)
    needs = [Need(worker, width, tuple(sequence.piece)) for worker in sequence.workers]
    return Ask(sequence, Topic.GIVEN_TEXT, 0, needs)


class Verifier:
    def __init__(
        self,
        protocol: ServerHalf,
        ids: NDArray[np.int64],
        worker_names: list[str],
        on_commit: Callable[[list[Guess], int], None],
    ) -> None:
        """`on_commit` is given the guesses for a position, and the symbol that was committed."""
        self._protocol, self._ids, self._on_commit = protocol, ids, on_commit
        self.worker_names = worker_names
        self._wholes_at_once = max(_WHOLE_BYTES_AT_ONCE // (4 * len(ids) * len(worker_names)), 1)

    def fail_for_nan(self, sequence: Sequence, workers: list[int]) -> None:
        names = ", ".join(self.worker_names[worker] for worker in workers)
        sequence.has_bad_logits = True
        sequence.fail(
            f"{names} gave NaN or infinite logits on this text. The weights may be damaged, or a "
            "16-bit --dtype may have overflowed."
        )

    def commit_proven(self, sequence: Generation, pending: PendingRound) -> None:
        """Commits symbols until the answers run out, or fall short at a position."""
        request, before = sequence.request, sequence.output_tokens
        while answers := sequence.answers_at_root():
            position, recorded = len(sequence.symbols), len(sequence.positions)
            try:
                outcome = self._protocol.decide(answers)
            except RequestFailed as error:
                sequence.fail(str(error))
                break
            if not isinstance(outcome, Verdict):
                sequence.is_asking = True
                pending.unsent.append(Ask(sequence, Topic.MORE_SCORES, position, outcome))
                pending.report.second_asks += 1
                break
            self._on_commit(sequence.commit(outcome), outcome.token)
            if request.logprobs is not None and len(sequence.positions) > recorded:
                inquiry = inquiry_for(request.params, outcome.token, request.logprobs, self._ids)
                self._advance(sequence, position, inquiry, pending)
        # NaN counts only at the root, so that a wrong guess cannot make a request fail.
        if workers := sequence.failed_at_root():
            self.fail_for_nan(sequence, workers)
        pending.report.tokens[request.id] += sequence.output_tokens - before

    def hear(self, ask: Ask, by_position: list[dict[int, Any]], pending: PendingRound) -> None:
        """Takes the workers' answers to a question. An answer of None stands for NaN."""
        sequence = ask.sequence
        if failed := {w for answers in by_position for w, a in answers.items() if a is None}:
            self.fail_for_nan(sequence, sorted(failed))
        elif ask.inquiry:
            ask.inquiry.hear(by_position[0])
            self._advance(sequence, ask.position, ask.inquiry, pending)
        elif isinstance(sequence, ForkSequence):
            for position, inquiry in sequence.inquiries().items():
                self._advance(sequence, position, inquiry, pending)
        elif isinstance(sequence, WindowSequence):
            self._score(sequence, by_position, pending)
        elif isinstance(sequence, Generation):
            sequence.widen(by_position[0])
            self.commit_proven(sequence, pending)

    def _score(
        self, sequence: WindowSequence, by_position: list[Answers], pending: PendingRound
    ) -> None:
        request, window, inquiries = sequence.request, sequence.window, []
        for symbol, answers in zip(sequence.piece, by_position, strict=True):
            inquiries.append(inquiry_for(request.params, symbol, window.top, self._ids))
            inquiries[-1].hear(answers)
        # `is_greedy` needs every position's likeliest symbol only if none is known to differ.
        may_be_greedy = not any(inquiry.is_surely_beaten() for inquiry in inquiries)
        for position, inquiry in enumerate(inquiries):
            inquiry.top = max(inquiry.top, int(may_be_greedy))
            self._advance(sequence, position, inquiry, pending)
        tokens = window.output_tokens * len(sequence.piece) // len(window.symbols)
        pending.report.tokens[request.id] += tokens

    def _advance(
        self, sequence: Sequence, position: int, inquiry: Inquiry, pending: PendingRound
    ) -> None:
        if isinstance(outcome := inquiry.advance(), Likelihoods):
            sequence.keep_likelihoods(position, outcome)
        else:
            pending.unsent.append(Ask(sequence, Topic.LOGPROBS, position, outcome, inquiry))

    def take_asks(self, pending: PendingRound) -> list[Ask]:
        """Takes as many of a round's unsent questions as one exchange should carry."""
        asks, room = [], self._wholes_at_once
        while pending.unsent and room:
            asks.append(pending.unsent.popleft())
            room -= asks[-1].is_for_whole
        return asks
