"""8-bit products, in blocks of 64.

Both sides of a block are first turned by a Hadamard matrix, which leaves their product as it was.
That spreads an outlier over its block, where it would otherwise take all of the levels.

In a panel, a block's scales are followed by rows of words, each with four levels + 128.
A block of one row's inputs is its scale, then -128 times the sum of its levels, then its levels.
"""

from typing import Any

import torch
from llvmlite import ir

from specfed_mpi.models.cpu.integers import HAS_VNNI, SHORT, SHORTS, IntegerFormat
from specfed_mpi.models.cpu.vectors import (
    FLOAT,
    INDEX,
    LANES,
    PANEL,
    TILE_ROWS,
    WORD,
    WORDS,
    filled,
)

_BLOCK = 64
_STEPS = _BLOCK // 4
# Without VNNI's instruction for four bytes, levels are multiplied as pairs of 16-bit numbers.
_WORDS_PER_STEP = 1 if HAS_VNNI else 2

_BLOCK_FLOATS = ir.VectorType(FLOAT, _BLOCK)
_SIGNS = torch.tensor(
    [[(-1.0) ** (i & j).bit_count() for j in range(_BLOCK)] for i in range(_BLOCK)]
)


class Int8(IntegerFormat):
    INPUT_WORDS = 2 + _STEPS * _WORDS_PER_STEP
    # Weights that must be widened leave fewer registers for sums.
    TILE_ROWS = LONE_TILE_ROWS = TILE_ROWS if HAS_VNNI else LANES // 2

    @staticmethod
    def block_shape(width: int) -> tuple[int, int]:
        return _BLOCK, 1 + _STEPS

    @staticmethod
    def dequantise(words: torch.Tensor) -> torch.Tensor:
        levels = words[..., 1:].view(torch.uint8).float() - 128
        turned_back = torch.matmul(levels, _SIGNS)  # This is exact, in any order.
        return turned_back.mul(words[..., :1].view(torch.float32))

    def _levels(self, source: Any) -> tuple[Any, Any]:
        """Returns a block's scale, which is NaN if any value is, and its levels in [-127, 127]."""
        build, values = self.builder, self.load(source, _BLOCK_FLOATS)
        for gap in (1 << bit for bit in range(_BLOCK.bit_length() - 1)):
            signs = _BLOCK_FLOATS([-1.0 if lane & gap else 1.0 for lane in range(_BLOCK)])
            partners = self.pick(values, [lane ^ gap for lane in range(_BLOCK)])
            values = self.multiply_add(values, signs, partners)
        top = self.largest(self.magnitudes(values))
        scale = build.fadd(build.fmul(top, FLOAT(1 / 127)), FLOAT(1e-30))
        return scale, self.rounded(values, scale, ir.IntType(8))

    def quantise_weights(self, size: Any, source: Any, target: Any) -> None:
        build, (scale, levels) = self.builder, self._levels(source)
        self.store(build.fmul(scale, FLOAT(1 / _BLOCK)), target)  # Two turns multiply by _BLOCK.
        self.store_column(build.xor(levels, filled(levels.type, -128)), self.at(target, PANEL))

    def quantise_inputs(self, size: Any, source: Any, target: Any) -> None:
        build, (scale, levels) = self.builder, self._levels(source)
        shorts = build.sext(levels, ir.VectorType(SHORT, _BLOCK))
        total = build.sext(self.call(f"llvm.vector.reduce.add.v{_BLOCK}i16", SHORT, shorts), WORD)
        if not HAS_VNNI:  # A word's first and third levels come before its second and fourth.
            order = [first + lane for first in range(0, _BLOCK, 4) for lane in (0, 2, 1, 3)]
            levels = self.pick(shorts, order)
        for place, value in enumerate([scale, build.mul(total, WORD(-128)), levels]):
            self.store(value, self.at(target, place))

    def _parts(self, words: Any) -> list[Any]:
        if HAS_VNNI:
            return [words]
        shorts = self.builder.bitcast(words, SHORTS)
        return [
            self.builder.and_(shorts, filled(SHORTS, 255)),
            self.builder.lshr(shorts, filled(SHORTS, 8)),
        ]

    def _dot(self, total: Any, weights: Any, inputs: Any) -> Any:
        if HAS_VNNI:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
            return self.call(name, WORDS, total, weights, inputs)
        return self.add_pairs(total, weights, self.builder.bitcast(inputs, SHORTS))

    def add_levels(self, size: Any, rows: list[Any], panel: Any, counts: list[list[Any]]) -> None:
        build = self.builder
        for inputs, row_counts in zip(rows, counts, strict=True):
            for count in row_counts:
                build.store(self.splat(self.load(self.at(inputs, 1), WORD)), count)
        self.fetch_ahead(INDEX(0))
        with self.loop(INDEX(_STEPS)) as step:
            place = build.add(step, INDEX(1))
            self.fetch_ahead(place)
            words = self.panel_row(panel, place)
            for part, weights in enumerate(zip(*map(self._parts, words), strict=True)):
                for inputs, row_counts in zip(rows, counts, strict=True):
                    word = self.load(self.at(inputs, step, _WORDS_PER_STEP, 2 + part), WORD)
                    for count, weight in zip(row_counts, weights, strict=True):
                        build.store(self._dot(build.load(count), weight, self.splat(word)), count)
