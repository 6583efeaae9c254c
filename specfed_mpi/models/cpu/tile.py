"""The one inner loop behind every CPU matrix product: a few rows times one panel of columns.

It is emitted as generic LLVM vector code, so it compiles for any processor.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from specfed_mpi.models.cpu import vectors
from specfed_mpi.models.cpu.int8 import Int8Tile
from specfed_mpi.models.cpu.squeezed import SqueezedTile
from specfed_mpi.models.cpu.vectors import FLOATS, INDEX, LANES, WORDS, Tile, filled, unpack

FEATURES, PANEL, TILE_ROWS = vectors.FEATURES, vectors.PANEL, vectors.TILE_ROWS

# A panel is [steps, PANEL] 32-bit words. A word holds consecutive inputs' weights for one column.
# BFLOAT16_PAIRS has BFLOAT16's panels, but the inputs come in such words too.
# INT8 and SQUEEZED have modules of their own.
# AS_TYPED has no words: its panels are float32, or float16 in an array of uint16.
FLOAT32, BFLOAT16, FLOAT16, BFLOAT16_PAIRS, INT8, SQUEEZED, AS_TYPED = range(7)
CAN_MULTIPLY_PAIRS = {"+avx512f", "+avx512bf16"} <= set(FEATURES)
CAN_WIDEN_FLOAT16 = "+f16c" in FEATURES or platform.machine() in ("aarch64", "arm64")


class _FloatTile(Tile):
    """Each step multiplies the one or two weights that a 32-bit word holds."""

    def _widen(self, words: Any, part: int) -> Any:
        build = self.builder
        if self.storage == BFLOAT16:
            words = (
                build.and_(words, filled(WORDS, -65536))
                if part
                else build.shl(words, filled(WORDS, 16))
            )
        if self.storage == FLOAT16:
            shifted = build.lshr(words, filled(WORDS, 16 * part))
            bits = build.trunc(shifted, ir.VectorType(ir.IntType(16), LANES))
            return build.fpext(build.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        return build.bitcast(words, FLOATS)

    def add_product(self, value: Any, weight: Any, total: Any) -> Any:
        if self.storage == BFLOAT16_PAIRS:
            pairs = (self.builder.bitcast(each, WORDS) for each in (value, weight))
            return self.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)
        return self.multiply_add(value, weight, total)

    def step(self, index: Any, sums: list[list[Any]]) -> None:
        build, words = self.builder, self.panel_row(index)
        parts = 2 if self.storage in (BFLOAT16, FLOAT16) else 1
        for part in range(parts):
            weights = [self._widen(word, part) for word in words]
            column = build.add(build.mul(index, INDEX(parts)), INDEX(part))
            self.add_products(column, weights, sums)


class _HalfTile(Tile):
    """Each step multiplies one input by a row of float16 numbers."""

    def step(self, index: Any, sums: list[list[Any]]) -> None:
        halves = self.panel_row(index, ir.VectorType(ir.HalfType(), LANES))
        self.add_products(index, [self.builder.fpext(half, FLOATS) for half in halves], sums)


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
        chosen = storage.literal_value
        kinds: dict[int, type[Tile]] = {INT8: Int8Tile, SQUEEZED: SqueezedTile}
        if panel[0].dtype == types.uint16:
            kinds[AS_TYPED] = _HalfTile
        tile = kinds.get(chosen, _FloatTile)(builder, chosen, arguments)
        done = builder.append_basic_block("done")
        switch = builder.switch(values[1], done)
        for count in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block("tile")
            switch.add_case(INDEX(count), block)
            builder.position_at_end(block)
            tile.emit(count)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    index = types.int64
    return types.void(storage, index, index, left, panel, out, types.boolean, ahead), generate
