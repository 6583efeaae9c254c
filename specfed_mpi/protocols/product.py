"""Under `exact` with --combine product, the token is argmax Σ wᵢ·log(pᵢ / E^T).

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

_WIDEST = 3  # No ask for a worker's best scores is wider than this.
_MOST_ASKS = 5  # After this many asks, the server asks for every score.


def _filtered_out(draws: Draws) -> torch.Tensor:
    logits, temperature = draws.logits, max(draws.sampling.temperature or 1, 1e-30)
    tempered = (logits - logits.amax(-1, keepdim=True)) / temperature
    return filtered(tempered, draws.sampling).isneginf()


def only_guesses(draws: Draws, worker: int) -> bool:
    """Says whether this worker's best scores serve only as guesses.

    That is so if its weight is negative, and an earlier worker applies the filters.
    """
    return draws.sampling.has_filters and draws.weights[worker] < 0 < sum(
        map(abs, draws.weights[:worker])
    )


def plausible(draws: Draws) -> tuple[Draws, NDArray[np.float32]]:
    """Applies the filters to this worker's logits, to find the tokens that are worth guessing.

    The second result [positions, 1] is the logarithm of the probability that the filters keep.
    Adding it to a filtered log-probability gives the unfiltered one.
    """
    kept = shaped(draws, 0)
    return kept, to_host(kept.logits.logsumexp(-1, True) - draws.logits.logsumexp(-1, True)).numpy()


def shaped(draws: Draws, worker: int) -> Draws:
    """Applies the filters if this is the first worker with a weight, even at temperature 0.

    If every worker filtered, they might have no token in common.
    """
    sampling, logits = draws.sampling, draws.logits
    if sampling.has_filters and not any(draws.weights[:worker]):
        logits = logits.masked_fill(_filtered_out(draws), -torch.inf)
    return draws._replace(logits=logits, sampling=Sampling(sampling.temperature))


def must_send_support(draws: Draws, worker: int) -> bool:
    """Says whether this worker's reach must cover every token that its filters keep.

    With a negative weight an unsent token has no upper bound, so only the filters can rule it out.
    """
    is_first = not any(draws.weights[:worker])
    return is_first and draws.sampling.has_filters and min(draws.weights) < 0


def log_scores(draws: Draws) -> NDArray[np.float32]:
    """Returns log(p / E^T) as [positions, V], for draws that `shaped` has returned."""
    logs = draws.logits.log_softmax(-1)
    if temperature := draws.sampling.temperature:
        logs -= exponential(draws.places, Stream.RACE, draws.ids).log_() * temperature
    return to_host(logs).numpy()


def weighted_logs(weights: tuple[float, ...], answers: Answers) -> NDArray[np.float64]:
    """Returns the weighted sum [V] of answers that each hold every token's logarithm."""
    rows = np.array([answer.whole for answer in answers.values()], np.float64)
    is_out = np.isneginf(rows).any(0)
    totals = np.einsum("w,wv->v", [weights[w] for w in answers], np.where(is_out, 0, rows))
    return np.where(is_out, -np.inf, totals)


def _ceiling(weights: tuple[float, ...], answers: Answers, token: int) -> float:
    """Returns an upper bound on a token's weighted sum. The token -1 stands for all unsent ones."""
    total = 0.0
    for worker, answer in answers.items():
        value = answer.scores.get(token, answer.bound)
        if value == -math.inf:
            return value
        is_open = weights[worker] < 0 and token not in answer.scores
        total += math.inf if is_open else weights[worker] * value
    return total


def leader(params: SamplingParams, answers: Answers) -> tuple[int, float]:
    """Guesses the token from the workers that have answered, and gives its lead in nats."""
    weights = tuple(map(abs, params.weights))
    sent = sorted({token for answer in answers.values() for token in answer.scores})
    totals = {token: _ceiling(weights, answers, token) for token in (*sent, -1)}
    best = max(sent, key=totals.__getitem__)
    first = totals.pop(best)
    lead = (first - max(totals.values())) / sum(weights[worker] for worker in answers)
    return best, lead if lead > 0 else 0.0


def winner(position: PositionAnswers, ids: NDArray[np.int64]) -> int | list[Need]:
    """Returns the ensemble's token, or the second asks that are needed to prove which it is."""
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
