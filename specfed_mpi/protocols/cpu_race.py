"""Finds a position's best scores on a CPU, without computing the others.

A float's bits, read as an integer, are nearly its logarithm. That bounds each token's score in a
few instructions, and only a token that could be sent, or be the bound, gets its logarithms.
"""

import numpy as np
from numpy.typing import NDArray

from specfed_mpi.jit import helper, kernel, parallel_range
from specfed_mpi.protocols.noise import BELOW_ONE, hash_ids

Floats = NDArray[np.float32]
_f = np.float32
_TILE = 128  # The search skips this many tokens at once if none of them can matter.
_SLACK = 0.09  # The rough logarithm is at most 0.0861 too low, and the rest allows for rounding.


@helper
def _rough_log2(value: np.float32) -> np.float32:
    return _f(_f(value).view(np.int32)) * _f(2.0**-23) - _f(127)


@helper
def _uniform(token: np.int64, key: np.int64) -> np.float32:
    return (_f(hash_ids(token, key)) + _f(0.5)) * _f(2.0**-40)


@helper
def _score(p: np.float32, uniform: np.float32, exponent: np.float32) -> np.float32:
    """Computes one token's score in float32, by the same steps as `exact.scores_of`."""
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
    """Fills `scores` with the scores to send, best first, and returns how many there are.

    The entry after them is the bound: no unsent score is larger.
    """
    cap, count, cut = len(scores) - 2, 0, _f(-np.inf)
    root = max(exponent, _f(1))
    p_power, noise_power = _f(1) / root, exponent / root
    # These are rough upper bounds on log2 of the scores, as the noise -log(1 - u) is at least u.
    ceilings = np.empty(_TILE, np.float32)
    for start in range(0, len(p), _TILE):
        tile, tile_ids, above = p[start : start + _TILE], ids[start : start + _TILE], 0
        for at in range(len(tile)):
            noise = noise_power * _rough_log2(_uniform(tile_ids[at], key))
            ceilings[at] = p_power * _rough_log2(tile[at]) - noise
            above += ceilings[at] >= cut
        for at in range(len(tile) if above else 0):
            if ceilings[at] < cut or tile[at] == 0:
                continue
            score = (
                _score(tile[at], _uniform(tile_ids[at], key), exponent) if exponent else tile[at]
            )
            if score <= scores[count]:
                continue
            index = count + 1  # The old bound moves down the list too.
            while index and scores[index - 1] < score:
                scores[index], tokens[index] = scores[index - 1], tokens[index - 1]
                index -= 1
            scores[index], tokens[index] = score, tile_ids[at]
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
    """Turns p [positions, V] into scores and tokens [positions, cap + 2], and counts to send."""
    scores = np.zeros((len(p), cap + 2), np.float32)
    tokens, counts = np.zeros((len(p), cap + 2), np.int64), np.zeros(len(p), np.int64)
    for row in parallel_range(len(p)):
        counts[row] = _best_of_row(
            p[row], ids, keys[row], _f(exponent), _f(reach), scores[row], tokens[row]
        )
    return scores, tokens, counts
