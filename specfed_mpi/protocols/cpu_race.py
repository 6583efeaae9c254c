"""A position's best scores on a CPU, without computing the others.

A float's bits, read as an integer, are nearly its logarithm. That bounds each token's score in a
few instructions, and only a token that could be sent, or be the bound, gets its logarithms.
"""

import numpy as np
from numpy.typing import NDArray

from specfed_mpi.jit import helper, kernel, parallel_range
from specfed_mpi.protocols.noise import BELOW_ONE, hash_ids

Floats = NDArray[np.float32]
_f = np.float32
_RUN = 128  # tokens that are passed over together
_SLACK = 0.09  # above the rough logarithm's greatest shortfall, 0.0861, with room for rounding


@helper
def _rough_log2(value: np.float32) -> np.float32:
    return _f(_f(value).view(np.int32)) * _f(2.0**-23) - _f(127)


@helper
def _uniform(token: np.int64, key: np.int64) -> np.float32:
    return (_f(hash_ids(token, key)) + _f(0.5)) * _f(2.0**-40)


@helper
def _score(p: np.float32, uniform: np.float32, exponent: np.float32) -> np.float32:
    """The steps of exact.scores, in float32."""
    noise = -np.log1p(-min(uniform, _f(BELOW_ONE)))
    if exponent > 1:
        p = np.exp(np.log(p) / exponent)
    elif exponent < 1:
        noise = np.exp(np.log(noise) * exponent)
    return _f(p / noise)


@kernel()
def _best_of_row(
    p: Floats,
    ids: NDArray[np.int64],
    key: np.int64,
    exponent: np.float32,
    reach: np.float32,
    scores: Floats,
    tokens: NDArray[np.int64],
) -> int:
    """Fills `scores` with those to send, best first, and then the bound. Returns the count."""
    cap, count, cut = len(scores) - 2, 0, _f(-np.inf)
    root = max(exponent, _f(1))
    of_p, of_noise = _f(1) / root, exponent / root
    ceilings = np.empty(_RUN, np.float32)  # of log2 of the scores, as noise is above its uniform
    for start in range(0, len(p), _RUN):
        run, run_ids, above = p[start : start + _RUN], ids[start : start + _RUN], 0
        for at in range(len(run)):
            noise = of_noise * _rough_log2(_uniform(run_ids[at], key))
            ceilings[at] = of_p * _rough_log2(run[at]) - noise
            above += ceilings[at] >= cut
        for at in range(len(run) if above else 0):
            if ceilings[at] < cut or run[at] == 0:
                continue
            score = _score(run[at], _uniform(run_ids[at], key), exponent) if exponent else run[at]
            if score <= scores[count]:
                continue
            place = count + 1  # the old bound moves down too
            while place and scores[place - 1] < score:
                scores[place], tokens[place] = scores[place - 1], tokens[place - 1]
                place -= 1
            scores[place], tokens[place] = score, run_ids[at]
            count = min(count + 1, cap)
            while scores[count - 1] < scores[0] / reach:
                count -= 1
            if scores[count]:
                cut = _f(np.log2(scores[count]) - _SLACK)
    return count


@kernel(parallel=True)
def best_scores(
    p: Floats,
    ids: NDArray[np.int64],
    keys: NDArray[np.int64],
    exponent: float,
    reach: float,
    cap: int,
) -> tuple[Floats, NDArray[np.int64], NDArray[np.int64]]:
    """p [positions, V] -> scores and tokens [positions, cap + 2], and the counts to send."""
    scores = np.zeros((len(p), cap + 2), np.float32)
    tokens, counts = np.zeros((len(p), cap + 2), np.int64), np.zeros(len(p), np.int64)
    for row in parallel_range(len(p)):
        counts[row] = _best_of_row(
            p[row], ids, keys[row], _f(exponent), _f(reach), scores[row], tokens[row]
        )
    return scores, tokens, counts
