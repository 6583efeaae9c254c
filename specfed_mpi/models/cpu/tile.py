"""The one inner loop behind every CPU matrix product: a few rows times one panel of columns.

It is emitted as generic LLVM vector code, so it compiles for any processor. Each output is one
float32 sum in a fixed order, which makes a row's result independent of the rows beside it.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")

# A tile's sums must fit the vector registers: 24 of 32 with AVX-512 or NEON, 12 of 16 with AVX2.
LANES, TILE_ROWS = (16, 12) if "+avx512f" in FEATURES else (8, 6)
PANEL = 2 * LANES

# A panel is [steps, PANEL] 32-bit words. A word holds consecutive inputs' weights for one column.
# An INT8 panel starts with one extra row: each column's float32 scale.
# BFLOAT16_PAIRS has BFLOAT16's panels, but the inputs come in such words too.
FLOAT32, BFLOAT16, FLOAT16, INT8, BFLOAT16_PAIRS = range(5)
WEIGHTS_PER_WORD = (1, 2, 2, 4, 2)
CAN_MULTIPLY_PAIRS = {"+avx512f", "+avx512bf16"} <= set(FEATURES)
CAN_WIDEN_FLOAT16 = "+f16c" in FEATURES or platform.machine() in ("aarch64", "arm64")

_INDEX, _WORD = ir.IntType(64), ir.IntType(32)
_WORDS, _FLOATS = ir.VectorType(_WORD, LANES), ir.VectorType(ir.FloatType(), LANES)


class _Emitter:
    def __init__(self, builder: Any, arguments: list[Any]) -> None:
        self.builder = builder
        (self.steps, self.left, self.row_stride, self.input_stride, self.panel) = arguments[:5]
        (self.out, self.out_stride, self.accumulate, self.ahead, self.ahead_stride) = arguments[5:]

    def at(self, pointer: Any, index: Any, stride: Any, offset: int = 0) -> Any:
        build = self.builder
        index, stride = (_INDEX(n) if isinstance(n, int) else n for n in (index, stride))
        return build.gep(pointer, [build.add(build.mul(index, stride), _INDEX(offset))])

    def load(self, pointer: Any, vector: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, vector.as_pointer()), align=4)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def widen(self, words: Any, storage: int, part: int) -> Any:
        build = self.builder

        def each(value: int) -> Any:
            return ir.Constant(_WORDS, [value] * LANES)

        if storage == BFLOAT16_PAIRS:
            return words
        if storage == FLOAT32:
            return build.bitcast(words, _FLOATS)
        if storage == BFLOAT16:
            high = build.and_(words, each(-65536)) if part else build.shl(words, each(16))
            return build.bitcast(high, _FLOATS)
        if storage == FLOAT16 and CAN_WIDEN_FLOAT16:
            shifted = build.lshr(words, each(16 * part))
            bits = build.trunc(shifted, ir.VectorType(ir.IntType(16), LANES))
            return build.fpext(build.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), _FLOATS)
        return build.sitofp(build.ashr(build.shl(words, each(24 - 8 * part)), each(24)), _FLOATS)

    def splat(self, pointer: Any) -> Any:
        empty = ir.Constant(_FLOATS, ir.Undefined)
        first = self.builder.insert_element(empty, self.builder.load(pointer), _WORD(0))
        return self.builder.shuffle_vector(first, empty, ir.Constant(_WORDS, None))

    def multiply_add(self, storage: int, value: Any, weight: Any, total: Any) -> Any:
        if storage == BFLOAT16_PAIRS:
            pair = self.builder.bitcast(value, _WORDS)
            return self.call("llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, pair, weight)
        return self.call(f"llvm.fmuladd.v{LANES}f32", _FLOATS, value, weight, total)

    def tile(self, storage: int, rows: int) -> None:
        build, zero = self.builder, ir.Constant(_FLOATS, None)
        per_word = 1 if storage == BFLOAT16_PAIRS else WEIGHTS_PER_WORD[storage]
        starts = (0, LANES)
        sums = [[cgutils.alloca_once_value(build, zero) for _ in starts] for _ in range(rows)]
        first_word = PANEL if storage == INT8 else 0
        with cgutils.for_range(build, self.steps) as loop:
            for start in range(0, PANEL, 16):  # 16 words to a cache line
                line = self.at(self.ahead, loop.index, self.ahead_stride, start)
                line = build.bitcast(line, cgutils.voidptr_t)
                self.call("llvm.prefetch.p0", ir.VoidType(), line, _WORD(0), _WORD(2), _WORD(1))
            words = [
                self.load(self.at(self.panel, loop.index, PANEL, first_word + start), _WORDS)
                for start in starts
            ]
            for part in range(per_word):
                weights = [self.widen(word, storage, part) for word in words]
                column = build.add(build.mul(loop.index, _INDEX(per_word)), _INDEX(part))
                inputs = self.at(self.left, column, self.input_stride)
                for row in range(rows):
                    value = self.splat(self.at(inputs, row, self.row_stride))
                    for total, weight in zip(sums[row], weights, strict=True):
                        terms = (value, weight, build.load(total))
                        build.store(self.multiply_add(storage, *terms), total)
        for row in range(rows):
            for total, start in zip(sums[row], starts, strict=True):
                result = build.load(total)
                if storage == INT8:
                    result = build.fmul(result, self.load(self.at(self.panel, start, 1), _FLOATS))
                target = self.at(self.out, row, self.out_stride, start)
                earlier = build.select(self.accumulate, self.load(target, _FLOATS), zero)
                target = build.bitcast(target, _FLOATS.as_pointer())
                build.store(build.fadd(earlier, result), target, align=4)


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
    """out[rows, PANEL] (+)= left[rows, steps * weights per word] @ panel, for rows <= TILE_ROWS.

    Offsets and strides count 32-bit elements:
    left = (array, offset, row stride, input stride); panel = (array, offset);
    out = (array, offset, row stride); ahead = (array, offset, stride), prefetched meanwhile.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [values[2]]
        for kind, value in zip(signature.args[3:], values[3:], strict=True):
            if kind == types.boolean:
                arguments.append(value)
                continue
            array, offset, *strides = cgutils.unpack_tuple(builder, value)
            data = context.make_array(kind[0])(context, builder, array).data
            arguments += [builder.gep(data, [offset]), *strides]
        emitter = _Emitter(builder, arguments)
        done = builder.append_basic_block("done")
        switch = builder.switch(builder.add(builder.shl(values[0], _INDEX(8)), values[1]), done)
        known = isinstance(storage, types.IntegerLiteral)
        storages = range(BFLOAT16_PAIRS + CAN_MULTIPLY_PAIRS)
        for each_storage in [storage.literal_value] if known else storages:
            for each_rows in range(1, TILE_ROWS + 1):
                block = builder.append_basic_block("tile")
                switch.add_case(_INDEX((each_storage << 8) + each_rows), block)
                builder.position_at_end(block)
                emitter.tile(each_storage, each_rows)
                builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    index = types.int64
    return types.void(index, index, index, left, panel, out, types.boolean, ahead), generate
