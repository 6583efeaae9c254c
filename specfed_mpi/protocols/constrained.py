"""Under a grammar, the token is drawn from [the grammar allows y] · Σ wᵢ·pᵢ(y).

A worker races its allowed tokens as if they had all of its probability. It then multiplies the
scores by the share that they really have. That share can be far too small for a float32, so the
scores travel as logarithms. A product needs no shares, since they change every token alike.
"""

import math
from dataclasses import replace

import numpy as np

from specfed_mpi.protocols.exact import Race, _root
from specfed_mpi.protocols.sampling import to_host
from specfed_mpi.protocols.types import (
    Answers,
    Candidates,
    Draws,
    Need,
    PositionAnswers,
    SamplingParams,
    Verdict,
)


def as_scores(params: SamplingParams, answers: Answers) -> Answers:
    """Turns a constrained mean's logarithms into scores, of which the best is 1."""
    if not params.grammar or params.sampling.is_product:
        return answers
    best = max(
        log for answer in answers.values() for log in (*answer.scores.values(), answer.bound)
    )
    return {
        worker: Candidates(
            {token: math.exp(log - best) for token, log in logs.items()}, math.exp(bound - best)
        )
        for worker, (logs, bound, _) in answers.items()
    }


class ConstrainedRace(Race):
    """Is the plain race for a request that has no grammar."""

    def answer(self, draws: Draws, width: int) -> list[bytes]:
        if draws.log_shares is None:
            return super().answer(draws, width)
        scores, tokens, counts = self._within(draws, width, self.reach)
        with np.errstate(divide="ignore"):
            logs = np.log(scores) + to_host(draws.log_shares).numpy() / _root(draws.sampling)
        return self.wire.encode_best(logs, tokens, counts)

    def _outcome(self, position: PositionAnswers) -> int | list[Need]:
        if position.params.grammar:
            position = replace(position, answers=as_scores(position.params, position.answers))
        return super()._outcome(position)

    def decide(self, position: PositionAnswers) -> Verdict | list[Need]:
        if position.forced is None:
            return super().decide(position)
        entries = [0] * len(position.params.weights)
        for worker, answer in position.answers.items():
            entries[worker] = len(answer.scores)
        metrics = {"entries": entries, "asks": 0, "agrees": [-1] * len(entries)}
        return Verdict(position.forced, metrics)
