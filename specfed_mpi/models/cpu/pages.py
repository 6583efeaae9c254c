"""Float32 attention on the CPU that reads the paged cache in place.

Keys and values are stored as panels, so both of attention's products use the matrix kernel.
"""

import numba
import numpy as np
import torch

from specfed_mpi.jit import kernel, parallel_range
from specfed_mpi.models.attention import Layer
from specfed_mpi.models.batch import Batch, Indices, Inputs
from specfed_mpi.models.cache import BLOCK
from specfed_mpi.models.cpu.elementwise import exp, total
from specfed_mpi.models.cpu.matmul import Floats, aligned_empty
from specfed_mpi.models.cpu.tile import FLOAT32, PANEL, TILE_ROWS, tile_product


@kernel(parallel=True)
def _store(keys: Floats, values: Floats, states: Floats, slots: Indices, copies: Indices) -> None:
    """keys [blocks, heads, BLOCK / PANEL, dimension, PANEL]
    values [blocks, heads, dimension / PANEL, BLOCK, PANEL]
    """
    rows, heads, dimension = len(states), keys.shape[1], states.shape[2]
    first_key, first_value = states.shape[1] - 2 * heads, states.shape[1] - heads
    for number in parallel_range(heads):
        head = np.int64(number)
        for row in range(rows):
            block, offset = divmod(slots[row], BLOCK)
            panel, lane = keys[block, head, offset // PANEL], offset % PANEL
            for index in range(dimension):
                panel[index, lane] = states[row, first_key + head, index]
            for part in range(values.shape[2]):
                source = states[row, first_value + head, part * PANEL : (part + 1) * PANEL]
                target = values[block, head, part, offset]
                for index in range(len(source)):
                    target[index] = source[index]
        for copy in range(len(copies)):
            old, new = copies[copy, 0], copies[copy, 1]
            for offset in range(copies[copy, 2]):
                part, lane = divmod(offset, PANEL)
                for index in range(dimension):
                    keys[new, head, part, index, lane] = keys[old, head, part, index, lane]
                    at = (index // PANEL, offset, index % PANEL)
                    values[new, head][at] = values[old, head][at]


@kernel()
def _exponentiate(scores: Floats, scaling: np.float32, softcap: np.float32) -> np.float32:
    """A softmax in place, but for the division by the sum, which is returned."""
    for index in range(len(scores)):
        scores[index] *= scaling
    if softcap:
        for index in range(len(scores)):
            doubled = exp(np.float32(2) * scores[index] / softcap)  # libm's tanh does not vectorise
            scores[index] = softcap * (doubled - np.float32(1)) / (doubled + np.float32(1))
    # The maximum is taken on the bits, reordered to sort as the floats do, which vectorises.
    bits, top = scores.view(np.int32), np.int32(-(2**31))
    for index in range(len(bits)):
        top = max(top, np.int32(bits[index] ^ ((bits[index] >> 31) & 0x7FFFFFFF)))
    highest = np.int32(top ^ ((top >> 31) & 0x7FFFFFFF)).view(np.float32)
    for index in range(len(scores)):
        # Weights under e^-60 add nothing to a float32 sum, but their products would be subnormal.
        gap = scores[index] - highest
        scores[index] = np.float32(0) if gap < np.float32(-60) else exp(gap)
    return total(scores)


@kernel()
def _attend_share(
    share: np.int64,
    shares: int,
    states: Floats,
    keys: Floats,
    values: Floats,
    segments: Indices,
    table: Indices,
    options: tuple[float, int, float],
    out: Floats,
) -> None:
    """One thread's tiles. A tile holds (token, query head) pairs that read the same keys."""
    scaling, window, softcap = options
    heads, parts, dimension = keys.shape[1], values.shape[2], states.shape[2]
    group, span = out.shape[1] // heads, table.shape[1] * BLOCK
    queries = np.empty((TILE_ROWS, dimension), np.float32)
    scores = np.empty((TILE_ROWS, span), np.float32)
    mixed = np.empty((TILE_ROWS, parts * PANEL), np.float32)
    sums = np.empty(TILE_ROWS, np.float32)
    key_size, value_size = BLOCK * dimension, BLOCK * parts * PANEL
    turn = 0
    for segment in range(len(segments)):
        row, rows, start = segments[segment]
        blocks = table[segment]
        for head in range(heads):
            for first in range(0, rows * group, TILE_ROWS):
                turn += 1
                if turn % shares != share:
                    continue
                count = min(TILE_ROWS, rows * group - first)
                end = start + (first + count - 1) // group + 1
                begin = (
                    max(start + first // group + 1 - window, 0) // BLOCK * BLOCK if window else 0
                )
                for pair in range(count):
                    token, member = divmod(first + pair, group)
                    for index in range(dimension):
                        queries[pair, index] = states[row + token, head * group + member, index]
                for at in range(begin, end, PANEL):
                    page = blocks[at // BLOCK] * heads + head
                    tile_product(
                        FLOAT32,
                        count,
                        dimension,
                        (queries, 0, dimension, 1),
                        (keys, page * key_size + at % BLOCK * dimension),
                        (scores, at, span),
                        False,
                        (values, page * value_size + at % BLOCK * dimension, PANEL),
                    )
                for pair in range(count):
                    stop = start + (first + pair) // group + 1
                    visible = max(stop - window, 0) if window else 0
                    scores[pair, begin:visible] = 0
                    scores[pair, stop:end] = 0
                    sums[pair] = _exponentiate(
                        scores[pair, visible:stop], np.float32(scaling), np.float32(softcap)
                    )
                for at in range(begin, end, BLOCK):
                    page = blocks[at // BLOCK] * heads + head
                    for part in range(parts):
                        offset = part * BLOCK * PANEL
                        tile_product(
                            FLOAT32,
                            count,
                            min(BLOCK, end - at),
                            (scores, at, span, 1),
                            (values, page * value_size + offset),
                            (mixed, part * PANEL, parts * PANEL),
                            at > begin,
                            (keys, (page + shares) * key_size + offset, PANEL),
                        )
                for pair in range(count):
                    token, member = divmod(first + pair, group)
                    target = out[row + token, head * group + member]
                    for index in range(dimension):
                        target[index] = mixed[pair, index] / sums[pair]


@kernel(parallel=True)
def _attend(
    threads: int,
    states: Floats,
    keys: Floats,
    values: Floats,
    segments: Indices,
    table: Indices,
    scaling: float,
    window: int,
    softcap: float,
) -> Floats:
    out = np.empty((len(states), states.shape[1] - 2 * keys.shape[1], states.shape[2]), np.float32)
    for thread in parallel_range(threads):
        options = (scaling, window, softcap)
        _attend_share(
            np.int64(thread), threads, states, keys, values, segments, table, options, out
        )
    return out


class CpuPages:
    def __init__(self, shape: tuple[int, int, int], blocks: int) -> None:
        layers, heads, dimension = shape
        self._keys = aligned_empty(layers, blocks, heads, BLOCK // PANEL, dimension, PANEL)
        self._values = aligned_empty(layers, blocks, heads, -(-dimension // PANEL), BLOCK, PANEL)

    def begin(self, batch: Batch) -> Inputs:
        self._writes = batch.slots, np.array(batch.copies, np.int64).reshape(-1, 3)
        self._segments, self._table = np.array(batch.segments, np.int64), batch.table
        self._threads = numba.get_num_threads()
        return batch.inputs(torch.device("cpu"))

    def attend_arrays(self, layer: Layer, states: Floats) -> Floats:
        keys, values = self._keys[layer.index], self._values[layer.index]
        _store(keys, values, states, *self._writes)
        scaling, softcap = float(layer.scaling), float(layer.softcap)
        return _attend(
            self._threads,
            states,
            keys,
            values,
            self._segments,
            self._table,
            scaling,
            layer.window,
            softcap,
        )

    def attend(self, layer: Layer, states: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.attend_arrays(layer, states.contiguous().numpy()))
