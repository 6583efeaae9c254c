"""`exact` for --combine product: the token is argmax Σ wᵢ·log(pᵢ / E^T).

Values on the wire are those logarithms. A token that any worker rules out is ruled out.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.errors import RequestFailed
from specfed_mpi.protocols.noise import Stream, exponential
from specfed_mpi.protocols.sampling import filtered, to_host
from specfed_mpi.protocols.types import (
    WHOLE,
    Answers,
    Draws,
    Need,
    PositionAnswers,
    Sampling,
    SamplingParams,
)

_WIDEST = 3
_MOST_ASKS = 5  # before every score is taken


def _filtered_out(draws: Draws) -> torch.Tensor:
    logits, temperature = draws.logits, max(draws.sampling.temperature or 1, 1e-30)
    tempered = (logits - logits.amax(-1, keepdim=True)) / temperature
    return filtered(tempered, draws.sampling).isneginf()


def only_guesses(draws: Draws, worker: int) -> bool:
    """A later worker of negative weight proves nothing by its top, which serves as a guess."""
    return draws.sampling.has_filters and draws.weights[worker] < 0 < sum(
        map(abs, draws.weights[:worker])
    )


def plausible(draws: Draws) -> tuple[Draws, NDArray[np.float32]]:
    """As if this worker filtered, and [positions, 1]: what that takes from each logarithm."""
    kept = shaped(draws, 0)
    return kept, to_host(kept.logits.logsumexp(-1, True) - draws.logits.logsumexp(-1, True)).numpy()


def shaped(draws: Draws, worker: int) -> Draws:
    """Only the first worker filters, at temperature 0 too, so the support is never empty."""
    sampling, logits = draws.sampling, draws.logits
    if sampling.has_filters and not any(draws.weights[:worker]):
        logits = logits.masked_fill(_filtered_out(draws), -torch.inf)
    return draws._replace(logits=logits, sampling=Sampling(sampling.temperature))


def must_send_support(draws: Draws, worker: int) -> bool:
    """A negative weight bounds nothing, so only the filters can rule unsent tokens out."""
    is_first = not any(draws.weights[:worker])
    return is_first and draws.sampling.has_filters and min(draws.weights) < 0


def log_scores(draws: Draws, uses_triton: bool) -> NDArray[np.float32]:
    """[positions, V] of shaped draws"""
    logs = draws.logits.log_softmax(-1)
    if temperature := draws.sampling.temperature:
        logs -= exponential(draws.places, Stream.RACE, draws.ids, uses_triton).log_() * temperature
    return to_host(logs).numpy()


def weighted_logs(weights: tuple[float, ...], answers: Answers) -> NDArray[np.float64]:
    """[V], from whole answers."""
    rows = np.array([answer.whole for answer in answers.values()], np.float64)
    is_out = np.isneginf(rows).any(0)
    totals = np.einsum("w,wv->v", [weights[w] for w in answers], np.where(is_out, 0, rows))
    return np.where(is_out, -np.inf, totals)


def _ceiling(weights: tuple[float, ...], answers: Answers, token: int) -> float:
    """The most that a token's total can be; -1 stands for all unsent ones."""
    total = 0.0
    for worker, answer in answers.items():
        value = answer.scores.get(token, answer.bound)
        if value == -math.inf:
            return value
        is_open = weights[worker] < 0 and token not in answer.scores
        total += math.inf if is_open else weights[worker] * value
    return total


def leader(params: SamplingParams, answers: Answers) -> tuple[int, float]:
    """A guess from some workers' answers, and the logarithm of its lead."""
    weights = tuple(map(abs, params.weights))
    sent = sorted({token for answer in answers.values() for token in answer.scores})
    totals = {token: _ceiling(weights, answers, token) for token in (*sent, -1)}
    best = max(sent, key=totals.__getitem__)
    first = totals.pop(best)
    lead = (first - max(totals.values())) / sum(weights[worker] for worker in answers)
    return best, lead if lead > 0 else 0.0


def winner(position: PositionAnswers, ids: NDArray[np.int64]) -> int | list[Need]:
    """The ensemble's token, or what it would take to prove which it is."""
    answers, weights = position.answers, position.params.weights
    if all(answer.whole is not None for answer in answers.values()):
        totals = weighted_logs(weights, answers)
        if totals.max() == -np.inf:
            raise RequestFailed("The workers rule out each other's tokens, so none can be chosen.")
        return int(ids[totals.argmax()])
    sent = sorted({token for answer in answers.values() for token in answer.scores})
    ceilings = {token: _ceiling(weights, answers, token) for token in (-1, *sent)}
    known = [t for t in sent if all(t in answer.scores for answer in answers.values())]
    best = max(known, key=lambda token: ceilings[token], default=None)
    floor = -math.inf if best is None else ceilings[best]
    rivals = [t for t, top in ceilings.items() if t not in known and -math.inf < top >= floor]
    if best is not None and floor > -math.inf and not rivals:
        return int(best)
    is_unbounded = ceilings[-1] == math.inf and not position.params.sampling.has_filters
    if not rivals or is_unbounded or position.asks >= _MOST_ASKS:
        return [Need(worker, WHOLE) for worker in answers]
    width = min(position.asks + 1, _WIDEST) if rivals[0] == -1 else 0
    needs = (
        Need(
            worker,
            width if weights[worker] > 0 or worker == min(answers) else 0,
            tuple(token for token in rivals if token >= 0 and token not in answer.scores),
        )
        for worker, answer in answers.items()
    )
    return [need for need in needs if need.width or need.tokens]
