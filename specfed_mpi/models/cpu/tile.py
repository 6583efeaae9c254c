"""The inner loop of every float32 product on a CPU: a few rows times one panel of columns.

It is emitted as generic LLVM vector code, so it compiles for any processor.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from specfed_mpi.models.cpu.vectors import (
    FEATURES,
    FLOAT,
    FLOATS,
    HALVES,
    INDEX,
    LANES,
    LINE,
    PANEL,
    TILE_ROWS,
    WORDS,
    Emitter,
    filled,
    unpack,
)

# A panel is [steps, PANEL] 32-bit words. A word holds consecutive inputs' weights for one column.
# AS_TYPED has no words: its panels are float32, or float16 in an array of uint16.
FLOAT32, BFLOAT16, FLOAT16, AS_TYPED = range(4)
CAN_WIDEN_FLOAT16 = "+f16c" in FEATURES or platform.machine() in ("aarch64", "arm64")
_HALF_FLOATS = ir.VectorType(ir.HalfType(), LANES)


class _Tile(Emitter):
    """Each output is one sum in a fixed order, so a row's result ignores the other rows."""

    def __init__(self, builder: Any, storage: int, arguments: list[Any]) -> None:
        super().__init__(builder)
        self.storage = storage
        (self.steps, self.left, self.row_stride, self.input_stride, self.panel) = arguments[:5]
        (self.out, self.out_stride, self.accumulate, self.ahead, self.ahead_stride) = arguments[5:]

    def _widen(self, words: Any, part: int) -> Any:
        """Returns the first or the second weight of each word as a float32."""
        build = self.builder
        if self.storage == FLOAT16:
            shifted = build.lshr(words, filled(WORDS, 16 * part))
            bits = build.trunc(shifted, ir.VectorType(ir.IntType(16), LANES))
            return build.fpext(build.bitcast(bits, _HALF_FLOATS), FLOATS)
        if part:
            return build.bitcast(build.and_(words, filled(WORDS, -65536)), FLOATS)
        return build.bitcast(build.shl(words, filled(WORDS, 16)), FLOATS)

    def _add_products(self, column: Any, weights: list[Any], sums: list[list[Any]]) -> None:
        """Adds each row's input in this column, times the weights, to that row's sums."""
        build, inputs = self.builder, self.at(self.left, column, self.input_stride)
        for row, totals in enumerate(sums):
            value = self.splat(self.load(self.at(inputs, row, self.row_stride), FLOAT))
            for total, weight in zip(totals, weights, strict=True):
                build.store(self.multiply_add(value, weight, build.load(total)), total)

    def _step(self, index: Any, sums: list[list[Any]]) -> None:
        build = self.builder
        for start in range(0, PANEL, LINE):
            self.prefetch(self.at(self.ahead, index, self.ahead_stride, start))
        if self.storage in (BFLOAT16, FLOAT16):
            words = self.panel_row(self.panel, index)
            for part in range(2):
                column = build.add(build.mul(index, INDEX(2)), INDEX(part))
                self._add_products(column, [self._widen(word, part) for word in words], sums)
        elif self.panel.type.pointee == ir.IntType(16):
            halves = self.panel_row(self.panel, index, _HALF_FLOATS)
            self._add_products(index, [build.fpext(half, FLOATS) for half in halves], sums)
        else:
            self._add_products(index, self.panel_row(self.panel, index, FLOATS), sums)

    def emit(self, rows: int) -> None:
        build, sums = self.builder, self.variables(FLOATS, rows)
        with self.loop(self.steps) as step:
            self._step(step, sums)
        for row in range(rows):
            for total, start in zip(sums[row], HALVES, strict=True):
                target = self.at(self.out, row, self.out_stride, start)
                earlier = build.select(self.accumulate, self.load(target, FLOATS), FLOATS(None))
                self.store(build.fadd(earlier, build.load(total)), target)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def tile_product(
    typing_context: Any,
    storage: Any,
    rows: Any,
    steps: Any,
    left: Any,
    panel: Any,
    out: Any,
    accumulate: Any,
    ahead: Any,
) -> Any:
    """out[rows, PANEL] (+)= left[rows, steps * weights per step] @ panel, for rows <= TILE_ROWS.

    `storage` is a constant. Offsets and strides count each array's own elements:
    left = (array, offset, row stride, input stride); panel = (array, offset);
    out = (array, offset, row stride); ahead = (array, offset, stride), prefetched meanwhile.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [values[2]]
        for kind, value in zip(signature.args[3:], values[3:], strict=True):
            arguments += [value] if kind == types.boolean else unpack(context, builder, kind, value)
        tile = _Tile(builder, storage.literal_value, arguments)
        tile.switch(values[1], TILE_ROWS, tile.emit)
        return context.get_dummy_value()

    index = types.int64
    return types.void(storage, index, index, left, panel, out, types.boolean, ahead), generate
