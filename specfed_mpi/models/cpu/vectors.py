"""This processor's vectors, and helpers for emitting LLVM code on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")

# A tile's sums must fit the vector registers: 24 of 32 with AVX-512 or NEON, 12 of 16 with AVX2.
LANES, TILE_ROWS = (16, 12) if "+avx512f" in FEATURES else (8, 6)
PANEL = 2 * LANES
HALVES = (0, LANES)  # A panel's two vectors start at these columns.
LINE = 16  # A cache line holds this many words.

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
        return self.call(f"llvm.fmuladd.v{total.type.count}f32", total.type, first, second, total)

    def prefetch(self, pointer: Any, locality: int = 2) -> None:
        """Fetches a cache line. Locality 3 means the first level of cache, and 2 the second."""
        line = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.call("llvm.prefetch.p0", ir.VoidType(), line, WORD(0), WORD(locality), WORD(1))

    def panel_row(self, panel: Any, row: Any, kind: Any = WORDS) -> list[Any]:
        return [self.load(self.at(panel, row, PANEL, start), kind) for start in HALVES]

    def variables(self, kind: Any, rows: int) -> list[list[Any]]:
        """Returns zeroed variables [rows, a panel's vectors], which LLVM keeps in registers."""
        zero = ir.Constant(kind, None)
        return [
            [cgutils.alloca_once_value(self.builder, zero) for _ in HALVES] for _ in range(rows)
        ]

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        """Emits a loop, and yields its index. Unrolling it would only lengthen compiling."""
        build, module = self.builder, self.builder.module
        with cgutils.for_range(build, count) as loop:
            yield loop.index
            last_block = build.block
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        node = ir.MDValue(module, [], name=str(len(module.metadata)))
        node.operands = node, hint  # LLVM tells a loop's metadata by its reference to itself.
        last_block.terminator.set_metadata("llvm.loop", node)

    def switch(self, count: Any, most: int, emit: Callable[[int], None]) -> None:
        """Emits separate code for each value of `count` from 1 to `most`."""
        build = self.builder
        done = build.append_basic_block("done")
        switch = build.switch(count, done)
        for value in range(1, most + 1):
            block = build.append_basic_block("case")
            switch.add_case(INDEX(value), block)
            build.position_at_end(block)
            emit(value)
            build.branch(done)
        build.position_at_end(done)
