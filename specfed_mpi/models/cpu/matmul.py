"""Weight matrices packed for products that stay cheap from one row upwards."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from specfed_mpi.jit import kernel, parallel_range
from specfed_mpi.models.cpu import tile
from specfed_mpi.models.cpu.integer_products import FORMATS, integer_kernels
from specfed_mpi.models.cpu.tile import tile_product
from specfed_mpi.models.cpu.vectors import PANEL, TILE_ROWS

Floats = NDArray[np.float32]

_STORAGE = {
    torch.float32: tile.FLOAT32,
    torch.bfloat16: tile.BFLOAT16,
    torch.float16: tile.FLOAT16,
}
_PIECE_WORDS = 2**26
_LEAD = 1024  # A lone tile prefetches this many words ahead of itself.


def aligned_empty(*shape: int, dtype: Any = np.float32) -> NDArray[Any]:
    """Returns untouched memory that starts on a cache line, so no vector load straddles two."""
    count = math.prod(shape)
    memory = np.empty(count + 32, dtype)
    start = -memory.ctypes.data % 64 // memory.itemsize
    return memory[start : start + count].reshape(shape)


@kernel(parallel=True)
def _pack(words: NDArray[np.int32], panels: NDArray[np.int32]) -> None:
    """Rearranges words [columns, steps] into panels [columns / PANEL, steps, PANEL]."""
    for panel in parallel_range(len(panels)):
        target = panels[panel]
        for first in range(0, PANEL, 8):  # more streams at once would evict each other
            source = words[panel * PANEL + first :]
            for step in range(len(target)):
                for column in range(8):
                    target[step, first + column] = source[column, step]


@kernel()
def _interleave(rows: Floats, target: Floats) -> None:
    grouped = len(rows) // 4 * 4  # four at a time make a quarter of the passes over the target
    for first in range(0, grouped, 4):
        for column in range(len(target)):
            for row in range(4):
                target[column, first + row] = rows[first + row, column]
    for row in range(grouped, len(rows)):
        for column in range(len(target)):
            target[column, row] = rows[row, column]


@cache
def _float_multiplier(storage: int) -> Callable[..., None]:
    """Makes the kernel for one kind of storage, so that only the kinds in use are compiled."""

    @kernel(parallel=True, variant=storage)
    def multiply(inputs: Floats, panels: NDArray[np.int32], out: Floats, accumulate: bool) -> None:
        rows, width = inputs.shape
        tiles, steps = -(-rows // TILE_ROWS), panels.shape[1]
        panel_size = steps * PANEL
        # Interleaving a tile's rows lets the inner loop read them as one stream.
        laid = np.empty((tiles, width, TILE_ROWS), np.float32)
        for index in parallel_range(tiles):
            _interleave(inputs[index * rows // tiles : (index + 1) * rows // tiles], laid[index])
        for panel in parallel_range(len(panels)):
            start, column = np.int64(panel) * panel_size, np.int64(panel) * PANEL
            for index in range(tiles):
                first, end = index * rows // tiles, (index + 1) * rows // tiles
                # Each tile fetches its share of the next panel, to hide memory behind arithmetic.
                ahead = start + (_LEAD if tiles == 1 else panel_size + index * panel_size // tiles)
                tile_product(
                    storage,
                    end - first,
                    steps,
                    (laid, index * width * TILE_ROWS, 1, TILE_ROWS),
                    (panels, start),
                    (out, first * out.shape[1] + column, out.shape[1]),
                    accumulate,
                    (panels, ahead, -(-PANEL // tiles)),
                )

    return multiply


class Packing:
    """Decides how one model's matrices are stored, and holds the memory that they share."""

    def __init__(self, bits: int = 0) -> None:
        """With `bits`, products are of integers of that size. Otherwise they are float32."""
        self.bits, self._spare = bits, aligned_empty(0)

    def panels(self, *shape: int) -> NDArray[np.int32]:
        """Cuts panels from a large allocation, since only those get the faster huge pages."""
        size = math.prod(shape) * PANEL
        if size > len(self._spare):
            self._spare = aligned_empty(max(size, _PIECE_WORDS))
        words, self._spare = self._spare[:size], self._spare[size:]
        return words.view(np.int32).reshape(*shape, PANEL)


class PackedMatrix:
    """Computes `inputs @ cat(weights).T`. For float32 products, weights keep their type."""

    def __init__(self, weights: list[torch.Tensor], packing: Packing) -> None:
        self.columns, self.width = sum(map(len, weights)), weights[0].shape[1]
        self._bits, self._dtype = packing.bits, weights[0].dtype
        if self._dtype == torch.float16 and not tile.CAN_WIDEN_FLOAT16:
            self._dtype = torch.float32
        if self._bits:
            size, *block_rows = FORMATS[self._bits].block_shape(self.width)
            self._multiply = integer_kernels(self._bits).multiply
        else:
            size, block_rows = 4 // self._dtype.itemsize, []
            self._multiply = _float_multiplier(_STORAGE[self._dtype])
        self._padding = -self.width % size
        if self._padding or any(len(weight) % PANEL for weight in weights):
            margins = (0, self._padding, 0, -self.columns % PANEL)
            weights = [functional.pad(torch.cat(weights), margins)]
        self.panels = packing.panels(-(-self.columns // PANEL), -(-self.width // size), *block_rows)
        start = 0
        for weight in weights:
            # Small parts are still in the processor's cache after they are widened.
            for part in weight.detach().split(256 if self._bits else len(weight)):
                self._fill(part, self.panels[start // PANEL : (start + len(part)) // PANEL])
                start += len(part)

    def _fill(self, part: torch.Tensor, panels: NDArray[np.int32]) -> None:
        if self._bits:
            integer_kernels(self._bits).pack(part.float().contiguous().numpy(), panels)
        else:
            _pack(part.to(self._dtype).contiguous().view(torch.int32).numpy(), panels)

    def __call__(self, inputs: Floats) -> Floats:
        """Takes inputs [rows, width], and returns their product [rows, columns]."""
        out = np.empty((len(inputs), len(self.panels) * PANEL), np.float32)
        self._product(inputs, out, accumulate=False)
        return np.ascontiguousarray(out[:, : self.columns]) if self.columns % PANEL else out

    def add_to(self, total: Floats, inputs: Floats) -> None:
        if self.columns % PANEL:
            total += self(inputs)
        else:
            self._product(inputs, total, accumulate=True)

    def _product(self, inputs: Floats, out: Floats, accumulate: bool) -> None:
        if self._padding:
            inputs = np.pad(inputs, ((0, 0), (0, self._padding)))
        if len(inputs):
            self._multiply(np.ascontiguousarray(inputs), self.panels, out, accumulate)

    def weight_rows(self, ids: NDArray[np.int64]) -> torch.Tensor:
        """Unpacks rows of the weight, so that a tied embedding needs no copy of its own."""
        words = torch.from_numpy(np.ascontiguousarray(self.panels[ids // PANEL, ..., ids % PANEL]))
        if self._bits:
            rows = FORMATS[self._bits].dequantise(words).flatten(1)
        else:
            rows = words.view(self._dtype).float()
        return rows[:, : self.width].contiguous()
