"""The kernels that pack a matrix as integers and multiply by it, for either number of bits.

A panel is PANEL of the matrix's columns. A tile is a few rows of inputs, whose sums for one panel
fit the vector registers.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from specfed_mpi.jit import kernel, parallel_range
from specfed_mpi.models.cpu.int8 import Int8
from specfed_mpi.models.cpu.int16 import Int16
from specfed_mpi.models.cpu.integers import IntegerFormat
from specfed_mpi.models.cpu.vectors import LINE, PANEL, unpack

FORMATS: dict[int, type[IntegerFormat]] = {8: Int8, 16: Int16}
_LEAD = 4096  # Weights are prefetched at least this many words before their use.

type Floats = NDArray[np.float32]
type Words = NDArray[np.int32]


def _intrinsic(form: type[IntegerFormat], method: str) -> Any:
    """Lets a kernel call a format's method, with its arguments in one tuple.

    A pair (array, offset) among them becomes a pointer.
    """

    @intrinsic  # type: ignore[untyped-decorator]
    def call(typing_context: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(arguments, cgutils.unpack_tuple(builder, values[0]), strict=True)
            unpacked = [
                unpack(context, builder, *pair)[0] if isinstance(pair[0], types.Tuple) else pair[1]
                for pair in pairs
            ]
            getattr(form(builder), method)(*unpacked)
            return context.get_dummy_value()

        return types.void(arguments), generate

    return call


class IntegerKernels(NamedTuple):
    """Panels are [columns / PANEL, blocks, block rows, PANEL], and weights [columns, width]."""

    pack: Callable[[Floats, Words], None]
    multiply: Callable[[Floats, Words, Floats, bool], None]


@cache
def integer_kernels(bits: int) -> IntegerKernels:
    form = FORMATS[bits]
    tile_rows, lone_rows, input_words = form.TILE_ROWS, form.LONE_TILE_ROWS, form.INPUT_WORDS
    quantise_weights, quantise_inputs, clear_sums, multiply_tile, move_sums = (
        _intrinsic(form, method)
        for method in (
            "quantise_weights",
            "quantise_inputs",
            "clear_sums",
            "multiply_tile",
            "move_sums",
        )
    )

    @kernel(parallel=True, variant=bits)
    def pack(weight: Floats, panels: Words) -> None:
        count, blocks, block_rows, _ = panels.shape
        size = weight.shape[1] // blocks
        for number in parallel_range(count):
            panel = np.int64(number)
            for block in range(blocks):
                start = (panel * blocks + block) * block_rows * PANEL
                for column in range(PANEL):
                    source = ((panel * PANEL + column) * blocks + block) * size
                    quantise_weights((size, (weight, source), (panels, start + column)))

    @kernel(parallel=True, variant=bits)
    def multiply(inputs: Floats, panels: Words, out: Floats, accumulate: bool) -> None:
        (rows, width), (count, blocks, block_rows, _) = inputs.shape, panels.shape
        size, block_words = width // blocks, block_rows * PANEL
        tiles = max(-(-rows // tile_rows), 1 + (rows > lone_rows))
        levels = np.empty((blocks, rows, input_words), np.int32)
        for number in parallel_range(rows):
            index = np.int64(number)
            for block in range(blocks):
                target = (block * rows + index) * input_words
                quantise_inputs((size, (inputs, index * width + block * size), (levels, target)))
        # A block of weights stays in the nearest cache while all tiles use it. Meanwhile each tile
        # fetches its share of a later block, which hides memory behind arithmetic.
        lead, stride = _LEAD + (tiles > 1) * block_words, -(-LINE // tiles)
        share, fewest, larger = block_words // tiles, rows // tiles, rows % tiles
        for number in parallel_range(count):
            panel, sums = np.int64(number), np.empty((rows, PANEL), np.float32)
            for row in range(rows):
                clear_sums(((sums, row * PANEL),))
            for block in range(blocks):
                start, first = (panel * blocks + block) * block_words, 0
                for tile in range(tiles):
                    height = fewest + (tile < larger)
                    left = (levels, (block * rows + first) * input_words)
                    ahead = (panels, start + lead + tile * share)
                    places = left, (panels, start), (sums, first * PANEL), ahead
                    multiply_tile((height, size, stride) + places)  # noqa: RUF005
                    first += height
            for row in range(rows):
                target = row * out.shape[1] + panel * PANEL
                move_sums(((sums, row * PANEL), (out, target), accumulate))

    return IntegerKernels(pack, multiply)
