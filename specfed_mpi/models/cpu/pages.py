"""Float32 attention on the CPU that reads the paged cache in place.

Keys and values are stored as panels, so both of attention's products use the matrix kernel.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

from specfed_mpi.jit import helper, kernel, parallel_range
from specfed_mpi.models.cpu.elementwise import exp, total
from specfed_mpi.models.cpu.matmul import Floats, aligned_empty
from specfed_mpi.models.cpu.tile import AS_TYPED, CAN_WIDEN_FLOAT16, tile_product
from specfed_mpi.models.cpu.vectors import PANEL, TILE_ROWS
from specfed_mpi.models.passes.attention import Layer, first_visible
from specfed_mpi.models.passes.batch import Batch, Indices, Inputs
from specfed_mpi.models.passes.cache import BLOCK

# The scaling, the window, the chunk and the soft cap.
Options = tuple[float, int, int, float]

_FLOAT16_OVERFLOW = 65520  # the least magnitude that float16 rounds to infinity
_HALF = np.uint16 if CAN_WIDEN_FLOAT16 else np.float32
# These are the types of the keys and of the values. Some models' scores are in the thousands, and
# the softmax would magnify their keys' rounding far beyond that of int16's products.
_STORED_TYPES = {
    "float32": (np.float32, np.float32),
    "int16": (np.float32, _HALF),
    "int8": (_HALF, _HALF),
}


@intrinsic  # type: ignore[untyped-decorator]
def _as_stored(typing_context: Any, store: Any, value: Any) -> Any:
    """Converts a value for the store. numba has no float16, so a uint16 store holds its bits."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if store.dtype == value:
            return values[1]
        return builder.bitcast(builder.fptrunc(values[1], ir.HalfType()), ir.IntType(16))

    return store.dtype(store, value), generate


@helper
def _fits(numbers: Floats, store: Floats) -> bool:
    """Tells whether all the numbers are finite in the store's type."""
    limit, below = np.float32(_FLOAT16_OVERFLOW if store.itemsize == 2 else np.inf), np.int32(0)
    for index in range(len(numbers)):  # a count vectorises, and an early exit does not
        below = np.int32(below + (abs(numbers[index]) < limit))
    return bool(below == len(numbers))


@kernel(parallel=True)
def _store(
    keys: Floats, values: Floats, states: Floats, value_width: int, slots: Indices, copies: Indices
) -> None:
    """Writes each row's keys and values to its slot, and then copies parts of blocks.

    Attention gives a hidden token's value the weight 0, and 0 times NaN is NaN. So a head that is
    not finite is stored as a value of zeros and a NaN key, which spoils only the rows that see it.

    keys: [blocks, heads, BLOCK / PANEL, key width, PANEL]
    values: [blocks, heads, value width / PANEL, BLOCK, PANEL]
    """
    rows, heads, key_width = len(states), keys.shape[1], keys.shape[3]
    for number in parallel_range(heads):
        head = np.int64(number)
        first_key = states.shape[1] - heads * (key_width + value_width) + head * key_width
        first_value = states.shape[1] - (heads - head) * value_width
        for row in range(rows):
            block, offset = divmod(slots[row], BLOCK)
            panel, lane = keys[block, head, offset // PANEL], offset % PANEL
            key = states[row, first_key : first_key + key_width]
            value = states[row, first_value : first_value + value_width]
            for index in range(key_width):
                panel[index, lane] = _as_stored(keys, key[index])
            for part in range(values.shape[2]):
                source = value[part * PANEL : (part + 1) * PANEL]
                target = values[block, head, part, offset]
                for index in range(len(source)):
                    target[index] = _as_stored(values, source[index])
            if not (_fits(key, keys) and _fits(value, values)):
                panel[0, lane] = _as_stored(keys, np.float32(np.nan))
                for part in range(values.shape[2]):
                    for index in range(PANEL):
                        values[block, head, part, offset, index] = 0
        for copy in range(len(copies)):
            old, new, tokens = copies[copy]
            for part in range(-(-tokens // PANEL)):
                source_keys, target_keys = keys[old, head, part], keys[new, head, part]
                for index in range(key_width):
                    for lane in range(min(tokens - part * PANEL, PANEL)):
                        target_keys[index, lane] = source_keys[index, lane]
            for part in range(values.shape[2]):
                source, target = values[old, head, part].ravel(), values[new, head, part].ravel()
                for index in range(tokens * PANEL):
                    target[index] = source[index]


@helper
def _weight(gap: np.float32) -> np.float32:
    # Weights under e^-60 add nothing to a float32 sum, but their products would be subnormal.
    return np.float32(0) if gap < np.float32(-60) else exp(gap)


@kernel()
def _exponentiate(
    scores: Floats, scaling: np.float32, softcap: np.float32, sink: np.float32
) -> np.float32:
    """Turns scores into a softmax's numerators in place, and returns its denominator."""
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
    highest = max(highest, sink)
    for index in range(len(scores)):
        scores[index] = _weight(scores[index] - highest)
    return total(scores) + _weight(sink - highest)


@kernel()
def _attend_tile(
    states: Floats,
    keys: Floats,
    values: Floats,
    blocks: Indices,
    place: tuple[int, int, int, int],
    heads: tuple[int, int],
    options: Options,
    sinks: Floats,
    out: Floats,
) -> None:
    """Attends for one tile, which holds (token, query head) pairs that read the same keys.

    It does so for several neighbouring key heads at once, since a block holds them side by side.
    place: the segment's first row and position, and the tile's first pair and number of pairs.
    heads: the first key head, and the number of key heads.
    """
    (row, start, first, count), (low, run) = place, heads
    scaling, window, chunk, softcap = options
    parts, dimension, group = values.shape[2], keys.shape[3], out.shape[1] // keys.shape[1]
    key_size, value_size, width = BLOCK * dimension, BLOCK * parts * PANEL, parts * PANEL
    end = start + (first + count - 1) // group + 1
    begin = first_visible(start + first // group, window, chunk) // BLOCK * BLOCK
    span, last_block = -(-end // BLOCK) * BLOCK, (end - 1) // BLOCK
    queries = np.empty((run, count, dimension), np.float32)
    scores = np.empty((run, count, span), np.float32)
    mixed = np.empty((run, count, width), np.float32)
    sums = np.empty((run, count), np.float32)
    for head in range(run):
        for pair in range(count):
            token, member = divmod(first + pair, group)
            source = states[row + token, ((low + head) * group + member) * dimension :]
            for index in range(dimension):
                queries[head, pair, index] = source[index]
    for at in range(begin, end, PANEL):
        page = blocks[at // BLOCK] * keys.shape[1] + low
        next_page = blocks[min(at // BLOCK + 1, last_block)] * keys.shape[1] + low
        for head in range(run):
            ahead, offset = page + head + 1 if head + 1 < run else next_page, at % BLOCK * dimension
            tile_product(
                AS_TYPED,
                count,
                dimension,
                (queries, head * count * dimension, dimension, 1),
                (keys, (page + head) * key_size + offset),
                (scores, head * count * span + at, span),
                False,
                (keys, ahead * key_size + offset, PANEL),
            )
    for head in range(run):
        for pair in range(count):
            pair_scores, stop = scores[head, pair], start + (first + pair) // group + 1
            visible = first_visible(stop - 1, window, chunk)
            sink = sinks[(low + head) * group + (first + pair) % group]
            pair_scores[begin:visible] = 0
            pair_scores[stop:end] = 0
            sums[head, pair] = _exponentiate(
                pair_scores[visible:stop], np.float32(scaling), np.float32(softcap), sink
            )
    for at in range(begin, end, BLOCK):
        page = blocks[at // BLOCK] * keys.shape[1] + low
        next_page = blocks[min(at // BLOCK + 1, last_block)] * keys.shape[1] + low
        for head in range(run):
            ahead = page + head + 1 if head + 1 < run else next_page
            for part in range(parts):
                tile_product(
                    AS_TYPED,
                    count,
                    min(BLOCK, end - at),
                    (scores, head * count * span + at, span, 1),
                    (values, (page + head) * value_size + part * BLOCK * PANEL),
                    (mixed, head * count * width + part * PANEL, width),
                    at > begin,
                    (values, ahead * value_size + part * BLOCK * PANEL, PANEL),
                )
    for head in range(run):
        for pair in range(count):
            token, member = divmod(first + pair, group)
            target = out[row + token, (low + head) * group + member]
            for index in range(len(target)):
                target[index] = mixed[head, pair, index] / sums[head, pair]


@kernel()
def _attend_share(
    share: np.int64,
    shares: int,
    states: Floats,
    keys: Floats,
    values: Floats,
    segments: Indices,
    table: Indices,
    options: Options,
    sinks: Floats,
    out: Floats,
) -> None:
    """Attends for the tiles of thread number `share`. The threads take tiles in turn."""
    heads = keys.shape[1]
    group, turn = out.shape[1] // heads, 0
    for segment in range(len(segments)):
        row, rows, start = segments[segment]
        # A lone tile streams its keys from memory, which long runs do faster. Several tiles
        # find one head's keys in the processor's cache.
        runs = heads if rows * group > TILE_ROWS else min(-(-8 * shares // len(segments)), heads)
        for run in range(runs):
            low, high = run * heads // runs, (run + 1) * heads // runs
            for first in range(0, rows * group, TILE_ROWS):
                turn += 1
                if turn % shares == share:
                    place = (row, start, first, min(TILE_ROWS, rows * group - first))
                    _attend_tile(
                        states,
                        keys,
                        values,
                        table[segment],
                        place,
                        (low, high - low),
                        options,
                        sinks,
                        out,
                    )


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
    chunk: int,
    softcap: float,
    sinks: Floats,
    out: Floats,
) -> None:
    for thread in parallel_range(threads):
        options = (scaling, window, chunk, softcap)
        _attend_share(
            np.int64(thread), threads, states, keys, values, segments, table, options, sinks, out
        )


@cache
def _no_sinks(heads: int) -> Floats:
    return np.full(heads, -np.inf, np.float32)


class CpuPages:
    def __init__(self, blocks: int, arithmetic: str = "float32") -> None:
        self._key_type, self._value_type = _STORED_TYPES[arithmetic]
        self._blocks, self._stores = blocks, dict[int, tuple[Floats, Floats]]()

    @property
    def token_bytes(self) -> int:
        return sum(part[0].nbytes for store in self._stores.values() for part in store) // BLOCK

    def begin(self, batch: Batch) -> Inputs:
        self._writes = batch.slots, np.array(batch.copies, np.int64).reshape(-1, 3)
        self._places = np.array(batch.segments, np.int64), batch.table
        self._threads = numba.get_num_threads()
        return batch.inputs(torch.device("cpu"))

    def attend_arrays(self, layer: Layer, states: Floats) -> Floats:
        if layer.store not in self._stores:
            pages = self._blocks, layer.key_heads
            self._stores[layer.store] = (
                aligned_empty(*pages, BLOCK // PANEL, layer.key_width, PANEL, dtype=self._key_type),
                aligned_empty(
                    *pages, -(-layer.value_width // PANEL), BLOCK, PANEL, dtype=self._value_type
                ),
            )
        (keys, values), (segments, table) = self._stores[layer.store], self._places
        if layer.writes:
            _store(keys, values, states, layer.value_width, *self._writes)
        options = layer.scaling, layer.window, layer.chunk, layer.softcap
        sinks = _no_sinks(layer.heads) if layer.sinks is None else layer.sinks.numpy()
        out = np.empty((len(states), layer.heads, layer.value_width), np.float32)
        _attend(self._threads, states, keys, values, segments, table, *options, sinks, out)
        return out

    def attend(self, layer: Layer, states: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.attend_arrays(layer, states.contiguous().numpy()))
