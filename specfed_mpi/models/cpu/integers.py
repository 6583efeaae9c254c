"""What the 8-bit and the 16-bit products have in common.

Weights and inputs are cut into blocks along a row. A block becomes a float32 scale and integers,
which are called levels. Two blocks' levels are multiplied and summed exactly, in 32 bits.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from llvmlite import ir

from specfed_mpi.models.cpu.vectors import (
    FEATURES,
    FLOAT,
    FLOATS,
    HALVES,
    INDEX,
    LANES,
    LINE,
    PANEL,
    WORD,
    WORDS,
    Emitter,
    filled,
)

HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in FEATURES
SHORT = ir.IntType(16)
SHORTS = ir.VectorType(SHORT, 2 * LANES)
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float's low bits.


class IntegerFormat(Emitter, ABC):
    """Emits the code that quantises blocks and multiplies them.

    In a panel, a block is rows of PANEL words, and the first row holds the columns' scales.
    A block of one row's inputs is INPUT_WORDS words, and the first word is its scale.
    """

    INPUT_WORDS: ClassVar[int]
    TILE_ROWS: ClassVar[int]
    LONE_TILE_ROWS: ClassVar[int]  # A product of more rows than this takes at least two tiles.

    @staticmethod
    @abstractmethod
    def block_shape(width: int) -> tuple[int, int]:
        """Returns a block's number of weights, and the rows that it takes in a panel."""

    @staticmethod
    @abstractmethod
    def dequantise(words: torch.Tensor) -> torch.Tensor:
        """Turns columns of panels [columns, blocks, rows] into weights [columns, blocks, size]."""

    @abstractmethod
    def quantise_weights(self, size: Any, source: Any, target: Any) -> None:
        """Writes a block of `size` float32 weights as one column of a panel."""

    @abstractmethod
    def quantise_inputs(self, size: Any, source: Any, target: Any) -> None:
        """Writes a block of `size` float32 inputs as consecutive words."""

    @abstractmethod
    def add_levels(self, size: Any, rows: list[Any], panel: Any, counts: list[list[Any]]) -> None:
        """Sets each row's counts to the products of its levels and the panel's."""

    def magnitudes(self, values: Any) -> Any:
        """Returns the bits of the values' magnitudes, which sort as the magnitudes do."""
        words = ir.VectorType(WORD, values.type.count)
        return self.builder.and_(self.builder.bitcast(values, words), filled(words, 0x7FFFFFFF))

    def largest(self, magnitudes: Any) -> Any:
        name = f"llvm.vector.reduce.smax.v{magnitudes.type.count}i32"
        return self.builder.bitcast(self.call(name, WORD, magnitudes), FLOAT)

    def rounded(self, values: Any, scale: Any, level: Any) -> Any:
        build, count = self.builder, values.type.count
        values = build.fmul(values, self.splat(build.fdiv(FLOAT(1), scale), count))
        shifted = build.fadd(values, filled(values.type, _ROUNDER))
        words = build.bitcast(shifted, ir.VectorType(WORD, count))
        return build.trunc(words, ir.VectorType(level, count))

    def store_column(self, levels: Any, target: Any) -> None:
        """Stores levels as the words of one column of a panel."""
        count = levels.type.count * levels.type.element.width // 32
        words = self.builder.bitcast(levels, ir.VectorType(WORD, count))
        for row in range(count):
            self.store(self.builder.extract_element(words, WORD(row)), self.at(target, row, PANEL))

    def add_pairs(self, total: Any, first: Any, second: Any, can_wrap: bool = True) -> Any:
        """Multiplies two vectors of 16-bit numbers, and adds each pair of products to a word.

        A sum that cannot wrap takes VNNI's saturating instruction. For Intel's processors, LLVM
        would split the wrapping one in two.
        """
        build = self.builder
        if HAS_VNNI:
            name = "vpdpwssd" if can_wrap else "vpdpwssds"
            return self.call(f"llvm.x86.avx512.{name}.{32 * LANES}", WORDS, total, first, second)
        if LANES == 8 and "+avx2" in FEATURES:
            return build.add(total, self.call("llvm.x86.avx2.pmadd.wd", WORDS, first, second))
        wide = ir.VectorType(WORD, 2 * LANES)
        products = build.mul(build.sext(first, wide), build.sext(second, wide))
        halves = (self.pick(products, list(range(start, 2 * LANES, 2))) for start in (0, 1))
        return build.add(total, build.add(*halves))

    def fetch_ahead(self, row: Any, rows: int = 1, every: int = 1) -> None:
        """Prefetches the later weights that are due when these rows of the block are read."""
        lines, (ahead, stride) = PANEL // LINE, self._ahead
        for line in range(0, rows * lines, every):
            number = self.builder.add(self.builder.mul(row, INDEX(lines)), INDEX(line))
            self.prefetch(self.at(ahead, number, stride))

    def multiply_tile(
        self,
        height: Any,
        size: Any,
        stride: Any,
        inputs: Any,
        panel: Any,
        sums: Any,
        ahead: Any,
    ) -> None:
        """sums [height, PANEL] += one block of `height` rows' inputs @ one block of a panel.

        For each cache line that it reads of the panel, it prefetches `stride` words from `ahead`.
        """
        build, self._ahead = self.builder, (ahead, stride)

        def emit(rows: int) -> None:
            blocks = [self.at(inputs, row, self.INPUT_WORDS) for row in range(rows)]
            counts = self.variables(WORDS, rows)
            self.add_levels(size, blocks, panel, counts)
            scales = self.panel_row(panel, 0, FLOATS)
            for row, block in enumerate(blocks):
                input_scale = self.splat(self.load(block, FLOAT))
                for count, scale, start in zip(counts[row], scales, HALVES, strict=True):
                    target = self.at(sums, row, PANEL, start)
                    earlier = self.load(target, FLOATS)
                    exact = build.sitofp(build.load(count), FLOATS)
                    total = self.multiply_add(exact, build.fmul(scale, input_scale), earlier)
                    self.store(total, target)

        self.switch(height, self.TILE_ROWS, emit)

    def clear_sums(self, sums: Any) -> None:
        for start in HALVES:
            self.store(FLOATS(None), self.at(sums, start))

    def move_sums(self, sums: Any, out: Any, accumulate: Any) -> None:
        """out [PANEL] (+)= sums [PANEL]"""
        for start, total in zip(HALVES, self.panel_row(sums, 0, FLOATS), strict=True):
            target = self.at(out, start)
            earlier = self.builder.select(accumulate, self.load(target, FLOATS), FLOATS(None))
            self.store(self.builder.fadd(earlier, total), target)
