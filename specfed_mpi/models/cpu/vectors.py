"""This processor's vectors, and the LLVM code that every product's tile has in common."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")

# A tile's sums must fit the vector registers: 24 of 32 with AVX-512 or NEON, 12 of 16 with AVX2.
LANES, TILE_ROWS = (16, 12) if "+avx512f" in FEATURES else (8, 6)
PANEL = 2 * LANES
HALVES = (0, LANES)  # where a panel's two vectors start

INDEX, WORD, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
WORDS, FLOATS = ir.VectorType(WORD, LANES), ir.VectorType(FLOAT, LANES)


def filled(vector: Any, value: float) -> Any:
    return ir.Constant(vector, [value] * vector.count)


def unpack(context: Any, builder: Any, kind: Any, place: Any) -> list[Any]:
    """Turns numba's tuple (array, offset, *strides) into LLVM values [pointer, *strides]."""
    array, offset, *strides = cgutils.unpack_tuple(builder, place)
    data = context.make_array(kind[0])(context, builder, array).data
    return [builder.gep(data, [offset]), *strides]


class Emitter:
    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, pointer: Any, index: Any, stride: Any = 1, offset: int = 0) -> Any:
        build = self.builder
        index, stride = (INDEX(n) if isinstance(n, int) else n for n in (index, stride))
        return build.gep(pointer, [build.add(build.mul(index, stride), INDEX(offset))])

    def load(self, pointer: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=4)

    def store(self, value: Any, pointer: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=4)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def pick(self, vector: Any, lanes: list[int]) -> Any:
        mask = ir.Constant(ir.VectorType(WORD, len(lanes)), lanes)
        return self.builder.shuffle_vector(vector, vector, mask)

    def splat(self, value: Any, count: int = LANES) -> Any:
        empty = ir.Constant(ir.VectorType(value.type, count), ir.Undefined)
        return self.pick(self.builder.insert_element(empty, value, WORD(0)), [0] * count)

    def multiply_add(self, first: Any, second: Any, total: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, first, second, total)


class Tile(Emitter):
    """Emits the product of a few rows and one panel of columns.

    Each output is one sum in a fixed order, so a row's result does not depend on the other rows.
    """

    def __init__(self, builder: Any, storage: int, arguments: list[Any]) -> None:
        super().__init__(builder)
        self.storage = storage
        (self.steps, self.left, self.row_stride, self.input_stride, self.panel) = arguments[:5]
        (self.out, self.out_stride, self.accumulate, self.ahead, self.ahead_stride) = arguments[5:]

    def variables(self, kind: Any, rows: int) -> list[list[Any]]:
        zero = ir.Constant(kind, None)
        return [
            [cgutils.alloca_once_value(self.builder, zero) for _ in HALVES] for _ in range(rows)
        ]

    def prefetch(self, index: Any) -> None:
        for start in range(0, PANEL, 16):  # 16 words to a cache line
            line = self.at(self.ahead, index, self.ahead_stride, start)
            line = self.builder.bitcast(line, cgutils.voidptr_t)
            self.call("llvm.prefetch.p0", ir.VoidType(), line, WORD(0), WORD(2), WORD(1))

    def panel_row(self, index: Any, kind: Any = WORDS) -> list[Any]:
        self.prefetch(index)
        return [self.load(self.at(self.panel, index, PANEL, start), kind) for start in HALVES]

    def add_product(self, value: Any, weight: Any, total: Any) -> Any:
        return self.multiply_add(value, weight, total)

    def add_products(self, column: Any, weights: list[Any], sums: list[list[Any]]) -> None:
        """Adds each row's input in this column, times the weights, to that row's sums."""
        build, inputs = self.builder, self.at(self.left, column, self.input_stride)
        for row, totals in enumerate(sums):
            value = self.splat(self.load(self.at(inputs, row, self.row_stride), FLOAT))
            for total, weight in zip(totals, weights, strict=True):
                build.store(self.add_product(value, weight, build.load(total)), total)

    def step(self, index: Any, sums: list[list[Any]]) -> None:
        raise NotImplementedError

    def finished(self, total: Any, start: int) -> Any:
        return total

    def emit(self, rows: int) -> None:
        build, sums = self.builder, self.variables(FLOATS, rows)
        with cgutils.for_range(build, self.steps) as loop:
            self.step(loop.index, sums)
        for row in range(rows):
            for total, start in zip(sums[row], HALVES, strict=True):
                target = self.at(self.out, row, self.out_stride, start)
                earlier = build.select(self.accumulate, self.load(target, FLOATS), FLOATS(None))
                self.store(build.fadd(earlier, self.finished(build.load(total), start)), target)
