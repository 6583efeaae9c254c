"""8-bit products: weights and inputs in blocks, each with a scale, and integer sums within a block.

Both sides of a block are first turned by a Hadamard matrix, which leaves their product as it was.
That spreads an outlier over its block, where it would otherwise take all of the levels.

In a panel, a block is a row of float32 scales and then rows of words, each with four levels + 128.
A block of one row's inputs is its scale, then -128 times the sum of its levels, then its levels.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from specfed_mpi.jit import kernel, parallel_range
from specfed_mpi.models.cpu.vectors import (
    FEATURES,
    FLOAT,
    FLOATS,
    INDEX,
    LANES,
    PANEL,
    TILE_ROWS,
    WORD,
    WORDS,
    Emitter,
    Tile,
    filled,
    unpack,
)

BLOCK = 64
_STEPS = BLOCK // 4
PANEL_ROWS = 1 + _STEPS

# Without an instruction for four bytes, levels are multiplied as pairs of 16-bit numbers.
_HAS_DOT = ("+avx512vnni" if LANES == 16 else "+avxvnni") in FEATURES
_WORDS_PER_STEP = 1 if _HAS_DOT else 2
INPUT_WORDS = 2 + _STEPS * _WORDS_PER_STEP

_BLOCK_FLOATS, _BLOCK_WORDS = ir.VectorType(FLOAT, BLOCK), ir.VectorType(WORD, BLOCK)
_BYTES, _SHORT = ir.VectorType(ir.IntType(8), BLOCK), ir.IntType(16)
_SHORTS = ir.VectorType(_SHORT, 2 * LANES)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_SIGNS = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)])


class _Quantiser(Emitter):
    def levels(self, source: Any) -> tuple[Any, Any]:
        """Returns a block's scale, which is NaN if any value is, and its levels in [-127, 127]."""
        build, values = self.builder, self.load(source, _BLOCK_FLOATS)
        for gap in (1 << bit for bit in range(BLOCK.bit_length() - 1)):
            signs = _BLOCK_FLOATS([-1.0 if lane & gap else 1.0 for lane in range(BLOCK)])
            partners = self.pick(values, [lane ^ gap for lane in range(BLOCK)])
            values = self.call(f"llvm.fmuladd.v{BLOCK}f32", _BLOCK_FLOATS, values, signs, partners)
        # Magnitudes sort as their bits do.
        bits = build.and_(build.bitcast(values, _BLOCK_WORDS), filled(_BLOCK_WORDS, 0x7FFFFFFF))
        top = build.bitcast(self.call(f"llvm.vector.reduce.smax.v{BLOCK}i32", WORD, bits), FLOAT)
        scale = build.fadd(build.fmul(top, FLOAT(1 / 127)), FLOAT(1e-30))
        values = build.fmul(values, self.splat(build.fdiv(FLOAT(1), scale), BLOCK))
        rounded = build.bitcast(build.fadd(values, filled(_BLOCK_FLOATS, _ROUNDER)), _BLOCK_WORDS)
        return scale, build.trunc(rounded, _BYTES)

    def weights(self, source: Any, target: Any) -> None:
        build, (scale, levels) = self.builder, self.levels(source)
        self.store(build.fmul(scale, FLOAT(1 / BLOCK)), target)  # two turns multiply by BLOCK
        words = build.bitcast(build.xor(levels, filled(_BYTES, -128)), ir.VectorType(WORD, _STEPS))
        for step in range(_STEPS):
            self.store(build.extract_element(words, WORD(step)), self.at(target, 1 + step, PANEL))

    def inputs(self, source: Any, target: Any) -> None:
        build, (scale, levels) = self.builder, self.levels(source)
        shorts = build.sext(levels, ir.VectorType(_SHORT, BLOCK))
        total = build.sext(self.call(f"llvm.vector.reduce.add.v{BLOCK}i16", _SHORT, shorts), WORD)
        if not _HAS_DOT:  # a word's first and third, then its second and fourth
            order = [first + lane for first in range(0, BLOCK, 4) for lane in (0, 2, 1, 3)]
            levels = self.pick(shorts, order)
        for place, value in enumerate([scale, build.mul(total, WORD(-128)), levels]):
            self.store(value, self.at(target, place))


def _block_intrinsic(emit: Any) -> Any:
    @intrinsic  # type: ignore[untyped-decorator]
    def quantise(typing_context: Any, source: Any, target: Any) -> Any:
        """Quantises one block. The source and the target are each (array, offset)."""

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            places = zip(signature.args, values, strict=True)
            emit(_Quantiser(builder), *(unpack(context, builder, *place)[0] for place in places))
            return context.get_dummy_value()

        return types.void(source, target), generate

    return quantise


_quantise_weights, _quantise_inputs = map(_block_intrinsic, (_Quantiser.weights, _Quantiser.inputs))


@kernel(parallel=True)
def pack(weight: NDArray[np.float32], panels: NDArray[np.int32]) -> None:
    """Packs weight [columns, width] into panels [columns / PANEL, blocks * PANEL_ROWS, PANEL]."""
    width = weight.shape[1]
    for number in parallel_range(len(panels)):
        panel = np.int64(number)
        for block in range(width // BLOCK):
            start = (panel * panels.shape[1] + block * PANEL_ROWS) * PANEL
            for column in range(PANEL):
                source = (panel * PANEL + column) * width + block * BLOCK
                _quantise_weights((weight, source), (panels, start + column))


def unpack_rows(words: torch.Tensor) -> torch.Tensor:
    """Turns columns of panels, as words [rows, blocks * PANEL_ROWS], back into weights."""
    blocks = words.unflatten(1, (-1, PANEL_ROWS))
    levels = blocks[..., 1:].view(torch.uint8).float() - 128
    turned_back = torch.matmul(levels, _SIGNS)  # exact, in any order
    return turned_back.mul(blocks[..., :1].view(torch.float32)).flatten(1)


@kernel()
def lay_out(rows: NDArray[np.float32], target: NDArray[np.float32]) -> None:
    """Quantises one tile's inputs [rows, width] into target [blocks, TILE_ROWS, INPUT_WORDS]."""
    width = rows.shape[1]
    for row in range(len(rows)):
        for block in range(width // BLOCK):
            place = (block * TILE_ROWS + row) * INPUT_WORDS
            _quantise_inputs((rows, row * width + block * BLOCK), (target, place))


class Int8Tile(Tile):
    """Each step multiplies one block of inputs."""

    def _parts(self, words: Any) -> list[Any]:
        if _HAS_DOT:
            return [words]
        shorts = self.builder.bitcast(words, _SHORTS)
        return [
            self.builder.and_(shorts, filled(_SHORTS, 255)),
            self.builder.lshr(shorts, filled(_SHORTS, 8)),
        ]

    def _dot(self, total: Any, weights: Any, inputs: Any) -> Any:
        build = self.builder
        if _HAS_DOT:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
            return self.call(name, WORDS, total, weights, inputs)
        inputs = build.bitcast(inputs, _SHORTS)
        if LANES == 8 and "+avx2" in FEATURES:
            return build.add(total, self.call("llvm.x86.avx2.pmadd.wd", WORDS, weights, inputs))
        wide = ir.VectorType(WORD, 2 * LANES)
        products = build.mul(build.sext(weights, wide), build.sext(inputs, wide))
        halves = (self.pick(products, list(range(first, 2 * LANES, 2))) for first in (0, 1))
        return build.add(total, build.add(*halves))

    def step(self, index: Any, sums: list[list[Any]]) -> None:
        build, counts = self.builder, self.variables(WORDS, len(sums))
        first = build.mul(index, INDEX(PANEL_ROWS))
        rows = [
            self.at(self.left, index, TILE_ROWS * INPUT_WORDS, row * INPUT_WORDS)
            for row in range(len(sums))
        ]
        for inputs, row_counts in zip(rows, counts, strict=True):
            for count in row_counts:
                build.store(self.splat(self.load(self.at(inputs, 1), WORD)), count)
        with cgutils.for_range(build, INDEX(_STEPS)) as loop:
            words = self.panel_row(build.add(first, build.add(loop.index, INDEX(1))))
            for part, weights in enumerate(zip(*map(self._parts, words), strict=True)):
                for inputs, row_counts in zip(rows, counts, strict=True):
                    word = self.load(self.at(inputs, loop.index, _WORDS_PER_STEP, 2 + part), WORD)
                    for count, weight in zip(row_counts, weights, strict=True):
                        build.store(self._dot(build.load(count), weight, self.splat(word)), count)
        scales = self.panel_row(first, FLOATS)
        for inputs, row_counts, totals in zip(rows, counts, sums, strict=True):
            input_scale = self.splat(self.load(inputs, FLOAT))
            for count, scale, total in zip(row_counts, scales, totals, strict=True):
                params = build.sitofp(build.load(count), FLOATS), build.fmul(scale, input_scale)
                build.store(self.multiply_add(*params, build.load(total)), total)
