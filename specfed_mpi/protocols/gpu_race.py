"""Finds each position's best scores on a GPU, in two Triton kernels.

The first computes the scores and each tile's highest. The second takes the few that will be sent
from the best tiles, which spares a Top-K over the whole vocabulary.
"""

from types import FunctionType

import torch
import triton
import triton.language as tl

from specfed_mpi.protocols.noise import BELOW_ONE, hash_ids

TILE = 512  # tokens
_BELOW_ONE = tl.constexpr(BELOW_ONE)
# The search goes on to this share of the least score within reach. The host then decides what is
# within reach, and is sure to find a bound after it however the two round.
_SLACK = tl.constexpr(0.99)
# Triton looks for its language among a function's globals.
_hash = triton.jit(FunctionType(hash_ids.__code__, globals()))


@triton.jit  # type: ignore[untyped-decorator]
def score_tile(
    p: tl.tensor,  # [positions, size], which becomes the scores
    ids: tl.tensor,  # [size]
    keys: tl.tensor,  # [positions]
    highest: tl.tensor,  # [positions, tiles]
    size: int,
    exponent: float,
    TILE: tl.constexpr,
) -> None:
    """Follows `exact.scores_of` step by step."""
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tile * TILE + tl.arange(0, TILE)
    scores = tl.load(p + row * size + columns, columns < size, 0.0)
    if exponent > 0:
        bits = _hash(tl.load(ids + columns, columns < size, 0), tl.load(keys + row))
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-40, _BELOW_ONE)
        # This is -log1p(-uniform): the quotient undoes the rounding of the subtraction.
        rest = 1 - uniform
        noise = uniform * tl.where(rest < 1, tl.log(rest) / tl.minimum(rest - 1, -1e-30), 1.0)
        if exponent > 1:
            scores = tl.exp(tl.log(scores) / exponent)
        elif exponent < 1:
            noise = tl.exp(tl.log(noise) * exponent)
        scores /= noise
        tl.store(p + row * size + columns, scores, columns < size)
    tl.store(highest + row * tl.num_programs(1) + tile, tl.max(scores))


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def take_best(
    scores: tl.tensor,  # [positions, size]
    ids: tl.tensor,
    highest: tl.tensor,
    out: tl.tensor,  # [positions, 2, count]: the scores, and the bits of their tokens' ids
    size: int,
    count: int,
    reach: float,
    TILE: tl.constexpr,
    TILE_LANES: tl.constexpr,  # the number of tiles, rounded up to a power of two
) -> None:
    """Takes a row's scores from the best down, and equal ones by their column."""
    row, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_LANES)
    tile_count = tl.cdiv(size, TILE)
    left = tl.load(highest + row * tile_count + tiles, tiles < tile_count, -1.0)
    scores, out = scores + row * size, out + row * 2 * count
    least, last_score, last_column = tl.max(left) / reach * _SLACK, float("inf"), -1
    first_score = tl.load(scores)
    is_nan = first_score != first_score  # One NaN logit makes the whole row NaN.
    for number in range(count):
        score, token = tl.where(is_nan, first_score, 0.0), 0
        if (last_score >= least) & ~is_nan:
            tile = tl.argmax(left, 0)
            columns = tile * TILE + tl.arange(0, TILE)
            found = tl.load(scores + columns, columns < size, -1.0)
            is_left = (found < last_score) | ((found == last_score) & (columns > last_column))
            found = tl.where(is_left, found, -1.0)
            score, last_column = tl.max(found), tile * TILE + tl.argmax(found, 0)
            runner_up = tl.max(tl.where(columns == last_column, -1.0, found))
            left, last_score = tl.where(tiles == tile, runner_up, left), score
            token = tl.load(ids + last_column).to(tl.int32)
        tl.store(out + number, score)
        tl.store(out + count + number, tl.cast(token, tl.float32, bitcast=True))


def best_on_gpu(
    p: torch.Tensor,
    ids: torch.Tensor,
    keys: torch.Tensor,
    exponent: float,
    reach: float,
    count: int,
) -> torch.Tensor:
    """Spends p [positions, V], and returns the best scores and their tokens as `highest` does.

    Once a score is out of reach of its row's best, the later ones may be given as 0.
    """
    (rows, size), tiles = p.shape, triton.cdiv(len(ids), TILE)
    highest, out = p.new_empty((rows, tiles)), p.new_empty((rows, 2 * count))
    score_tile[rows, tiles](p, ids, keys, highest, size, float(exponent), TILE)
    lanes = triton.next_power_of_2(tiles)
    take_best[rows,](p, ids, highest, out, size, count, float(reach), TILE, lanes)
    return out
