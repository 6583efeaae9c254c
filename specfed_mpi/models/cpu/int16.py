"""16-bit products, in blocks of up to 256.

A block is scaled so that its levels' Euclidean norm is under 2^15.5. By the Cauchy-Schwarz
inequality, two blocks' product then fits 32 bits, whatever outliers they hold.

Winograd's inner product trades half of the multiplications for additions:

    x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) - x₀x₁ - w₀w₁

The last two terms belong to one side each, so a block stores their sum as its offset, after its
scale and before its levels. The terms here are words, which hold two levels each. Both forms give
the same integers, so each processor takes the form, or the mix of rows, that is faster on it.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from specfed_mpi.models.cpu.integers import HAS_VNNI, SHORT, SHORTS, IntegerFormat
from specfed_mpi.models.cpu.vectors import FEATURES, FLOAT, INDEX, LANES, LINE, PANEL, WORD

_LONGEST_BLOCK = 256
_CHUNK = 16  # This many values are quantised at once, so a block's size is a multiple of it.
_HEADER = 2  # A block starts with this many words: its scale and its offset.
_NORM = 46300  # Rounding adds at most 8 to a norm, and 46,340² is under 2³¹.
_TOP_WEIGHT, _TOP_INPUT = 12287, 20479  # A weight's level plus an input's must fit 16 bits.
_LEAST_SCALE = 1e-22  # Under this, the squares in a norm could underflow.
# AMD's processors, which alone have SSE4a, have two vector adders beside their two multipliers.
_HAS_SPARE_ADDERS = "+sse4a" in FEATURES

_CHUNK_FLOATS, _CHUNK_WORDS = ir.VectorType(FLOAT, _CHUNK), ir.VectorType(WORD, _CHUNK)
_HALF_WORDS = ir.VectorType(WORD, _CHUNK // 2)


def _takes_winograd(row: int) -> bool:
    """VNNI's multiplication also adds, so there the trade pays only on adders that would idle."""
    return not HAS_VNNI or (_HAS_SPARE_ADDERS and row % 3 != 1)


class Int16(IntegerFormat):
    INPUT_WORDS = _HEADER + _LONGEST_BLOCK // 2
    TILE_ROWS = LANES // 2  # The sums take half of the vector registers.
    LONE_TILE_ROWS = TILE_ROWS - 1

    @staticmethod
    def block_shape(width: int) -> tuple[int, int]:
        blocks = -(-width // _LONGEST_BLOCK)
        size = -(-width // (blocks * _CHUNK)) * _CHUNK
        return size, _HEADER + size // 2

    @staticmethod
    def dequantise(words: torch.Tensor) -> torch.Tensor:
        return words[..., _HEADER:].view(torch.int16) * words[..., :1].view(torch.float32)

    def _scale(self, chunks: Any, source: Any, top_level: int) -> Any:
        """Returns a block's scale, which is not finite if any of its values is not."""
        build = self.builder
        squares = cgutils.alloca_once_value(build, _CHUNK_FLOATS(None))
        tops = cgutils.alloca_once_value(build, _CHUNK_WORDS(None))
        with self.loop(chunks) as step:
            values = self.load(self.at(source, step, _CHUNK), _CHUNK_FLOATS)
            build.store(build.fadd(build.load(squares), build.fmul(values, values)), squares)
            pair = build.load(tops), self.magnitudes(values)
            build.store(self.call(f"llvm.smax.v{_CHUNK}i32", _CHUNK_WORDS, *pair), tops)
        total = build.load(squares)
        for gap in (8, 4, 2, 1):
            total = build.fadd(total, self.pick(total, [lane ^ gap for lane in range(_CHUNK)]))
        norm = self.call("llvm.sqrt.f32", FLOAT, build.extract_element(total, WORD(0)))
        by_norm = build.fmul(norm, FLOAT(1 / _NORM))
        by_top = build.fmul(self.largest(build.load(tops)), FLOAT(1 / top_level))
        scale = build.select(build.fcmp_ordered(">", by_top, by_norm), by_top, by_norm)
        return build.fadd(scale, FLOAT(_LEAST_SCALE))

    def _quantise(
        self, size: Any, source: Any, target: Any, stride: int, top: int, store: Callable[..., None]
    ) -> None:
        """Writes a block whose words lie `stride` apart."""
        build, chunks = self.builder, self.builder.udiv(size, INDEX(_CHUNK))
        scale = self._scale(chunks, source, top)
        offsets = cgutils.alloca_once_value(build, _HALF_WORDS(None))
        with self.loop(chunks) as step:
            values = self.load(self.at(source, step, _CHUNK), _CHUNK_FLOATS)
            levels = self.rounded(values, scale, SHORT)
            store(levels, self.at(target, step, stride * _CHUNK // 2, stride * _HEADER))
            even, odd = (
                build.sext(
                    self.pick(levels, [n for n in range(_CHUNK) if n & 2 == bit]), _HALF_WORDS
                )
                for bit in (0, 2)
            )
            build.store(build.sub(build.load(offsets), build.mul(even, odd)), offsets)
        offset = self.call(f"llvm.vector.reduce.add.v{_CHUNK // 2}i32", WORD, build.load(offsets))
        self.store(scale, target)
        self.store(offset, self.at(target, stride))

    def quantise_weights(self, size: Any, source: Any, target: Any) -> None:
        self._quantise(size, source, target, PANEL, _TOP_WEIGHT, self.store_column)

    def quantise_inputs(self, size: Any, source: Any, target: Any) -> None:
        self._quantise(size, source, target, 1, _TOP_INPUT, self.store)

    def add_levels(self, size: Any, rows: list[Any], panel: Any, counts: list[list[Any]]) -> None:
        build, offsets = self.builder, self.panel_row(panel, 1)
        for row in filter(_takes_winograd, range(len(rows))):
            row_offset = self.splat(self.load(self.at(rows[row], 1), WORD))
            for count, offset in zip(counts[row], offsets, strict=True):
                build.store(build.add(offset, row_offset), count)
        self.fetch_ahead(INDEX(0), _HEADER)
        # A full tile is bound by its number of instructions, so it loops and prefetches half as
        # often. It is never a block's only tile, so it has at most half of a block to prefetch.
        steps = 2 if len(rows) == self.TILE_ROWS else 1
        words = 2 * steps
        with self.loop(build.udiv(size, INDEX(2 * words))) as turn:
            first = build.add(build.mul(turn, INDEX(words)), INDEX(_HEADER))
            self.fetch_ahead(first, words, every=steps)
            next_tile = self.at(rows[-1], turn, words * len(rows), self.INPUT_WORDS)
            for start in range(0, words * len(rows), LINE):
                self.prefetch(self.at(next_tile, start), locality=3)
            for start in range(0, words, 2):
                places = [build.add(first, INDEX(start + word)) for word in range(2)]
                self._add_two_words(places, rows, panel, counts)

    def _add_two_words(
        self, places: list[Any], rows: list[Any], panel: Any, counts: list[list[Any]]
    ) -> None:
        build, weights = self.builder, [self.panel_row(panel, place, SHORTS) for place in places]
        for row, inputs in enumerate(rows):
            words = (self.splat(self.load(self.at(inputs, place), WORD)) for place in places)
            x0, x1 = (build.bitcast(word, SHORTS) for word in words)
            for count, w0, w1 in zip(counts[row], *weights, strict=True):
                total = build.load(count)
                if _takes_winograd(row):
                    total = self.add_pairs(total, build.add(x0, w1), build.add(x1, w0))
                else:
                    total = self.add_pairs(total, x0, w0, can_wrap=False)
                    total = self.add_pairs(total, x1, w1, can_wrap=False)
                build.store(total, count)
