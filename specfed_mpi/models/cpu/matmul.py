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
from specfed_mpi.models.cpu import int8, squeezed, tile
from specfed_mpi.models.cpu.squeezed import NO_STRAYS
from specfed_mpi.models.cpu.tile import PANEL, TILE_ROWS, tile_product

Floats = NDArray[np.float32]

_STORAGE = {
    torch.float32: tile.FLOAT32,
    torch.bfloat16: tile.BFLOAT16,
    torch.float16: tile.FLOAT16,
}
_PIECE_WORDS = 2**26
_LEAD = 1024  # words by which a lone tile prefetches ahead of itself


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
def _multiplier(storage: int) -> Callable[..., None]:
    """Makes the kernel for one kind of storage, so that only the kinds in use are compiled."""
    is_int8, is_squeezed = storage == tile.INT8, storage == tile.SQUEEZED

    @kernel(parallel=True, variant=storage)
    def multiply(
        inputs: Floats,
        panels: NDArray[np.int32],
        steps: int,
        out: Floats,
        accumulate: bool,
        stray_starts: NDArray[np.int64],
        stray_entries: NDArray[np.int32],
    ) -> None:
        rows, width = inputs.shape
        tiles = -(-rows // TILE_ROWS)
        panel_size = panels.shape[1] * PANEL
        words = steps * int8.INPUT_WORDS if is_int8 else width
        # Interleaving a tile's rows lets the inner loop read them as one stream.
        laid = np.empty((tiles, words, TILE_ROWS), np.float32)
        for index in parallel_range(tiles):
            first, end = index * rows // tiles, (index + 1) * rows // tiles
            if is_int8:
                int8.lay_out(inputs[first:end], laid[index])
            else:
                _interleave(inputs[first:end], laid[index])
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
                    (laid, index * words * TILE_ROWS, 1, TILE_ROWS),
                    (panels, start),
                    (out, first * out.shape[1] + column, out.shape[1]),
                    accumulate,
                    (panels, ahead, -(-PANEL // tiles)),
                )
                if is_squeezed:
                    for at in range(stray_starts[column], stray_starts[column + PANEL]):
                        stray, source = stray_entries[at, 0], stray_entries[at, 1]
                        lack = squeezed.lack_of(panels, stray, stray_entries[at, 2])
                        for row in range(end - first):
                            out[first + row, stray] += laid[index, source, row] * lack

    return multiply


class Packing:
    """Decides how one model's matrices are stored, and holds the memory that they share."""

    def __init__(
        self, quantise: bool = False, round_inputs: bool = False, squeeze: bool = squeezed.PAYS
    ) -> None:
        self.quantise, self._round_inputs, self.squeeze = quantise, round_inputs, squeeze
        self._spare = aligned_empty(0)

    def storage(self, dtype: torch.dtype) -> int:
        if self.quantise:
            return tile.INT8
        return tile.BFLOAT16_PAIRS if self._round_inputs else _STORAGE[dtype]

    def panels(self, count: int, steps: int) -> NDArray[np.int32]:
        """Cuts panels from a large allocation, since only those get the faster huge pages."""
        size = count * steps * PANEL
        if size > len(self._spare):
            self._spare = aligned_empty(max(size, _PIECE_WORDS))
        words, self._spare = self._spare[:size], self._spare[size:]
        return words.view(np.int32).reshape(count, steps, PANEL)


class PackedMatrix:
    """Computes `inputs @ cat(weights).T + bias`. Weights keep their type unless quantised."""

    def __init__(
        self, weights: list[torch.Tensor], bias: torch.Tensor | None, packing: Packing
    ) -> None:
        self.columns, self.width = sum(map(len, weights)), weights[0].shape[1]
        self.bias = None if bias is None else bias.detach().float().numpy().copy()
        self.dtype = weights[0].dtype
        if self.dtype == torch.float16 and not tile.CAN_WIDEN_FLOAT16:
            self.dtype = torch.float32
        self.storage, self._strays = packing.storage(self.dtype), NO_STRAYS
        per_step = int8.BLOCK if packing.quantise else 4 // self.dtype.itemsize
        self.padding = -self.width % per_step
        self.steps = (self.width + self.padding) // per_step
        if self.padding or any(len(weight) % PANEL for weight in weights):
            margins = (0, self.padding, 0, -self.columns % PANEL)
            weights = [functional.pad(torch.cat(weights), margins)]
        panel_rows = self.steps * (int8.PANEL_ROWS if packing.quantise else 1)
        if self.storage == tile.BFLOAT16 and packing.squeeze:
            weights = [weight.contiguous() for weight in weights]
            if strays := squeezed.find_strays(weights):
                self.storage, self._strays = tile.SQUEEZED, strays
                self.steps = weights[0].shape[1] // squeezed.GROUP
                panel_rows = 1 + 3 * self.steps
        self._multiply = _multiplier(self.storage)
        self.panels = packing.panels(-(-self.columns // PANEL), panel_rows)
        start = 0
        for weight in weights:
            # Small parts are still in the processor's cache after they are widened.
            for part in weight.detach().split(256 if packing.quantise else len(weight)):
                self._fill(start, part)
                start += len(part)

    def _fill(self, column: int, part: torch.Tensor) -> None:
        panels = self.panels[column // PANEL : (column + len(part)) // PANEL]
        if self.storage == tile.INT8:
            int8.pack(part.float().contiguous().numpy(), panels)
        elif self.storage == tile.SQUEEZED:
            squeezed.pack(squeezed.halves(part), panels, column, *self._strays)
        else:
            _pack(part.to(self.dtype).contiguous().view(torch.int32).numpy(), panels)

    def __call__(self, inputs: Floats) -> Floats:
        """Takes inputs [rows, width], and returns their product [rows, columns]."""
        out = np.empty((len(inputs), len(self.panels) * PANEL), np.float32)
        self._product(inputs, out, accumulate=False)
        return np.ascontiguousarray(out[:, : self.columns])

    def add_to(self, total: Floats, inputs: Floats) -> None:
        if self.columns % PANEL:
            total += self(inputs)
        else:
            self._product(inputs, total, accumulate=True)

    def _product(self, inputs: Floats, out: Floats, accumulate: bool) -> None:
        if self.padding:
            inputs = np.pad(inputs, ((0, 0), (0, self.padding)))
        inputs = np.ascontiguousarray(inputs)
        if self.storage == tile.BFLOAT16_PAIRS:
            inputs = torch.from_numpy(inputs).bfloat16().view(torch.int16).numpy().view(np.float32)
        self._multiply(inputs, self.panels, self.steps, out, accumulate, *self._strays)
        if self.bias is not None:
            out[:, : self.columns] += self.bias

    def weight_rows(self, ids: NDArray[np.int64]) -> torch.Tensor:
        """Unpacks rows of the weight, so that a tied embedding needs no copy of its own."""
        words = torch.from_numpy(np.ascontiguousarray(self.panels[ids // PANEL, :, ids % PANEL]))
        if self.storage == tile.INT8:
            rows = int8.unpack_rows(words)
        elif self.storage == tile.SQUEEZED:
            rows = squeezed.unpack_rows(words, ids, self._strays)
        else:
            rows = words.view(self.dtype).float()
        return rows[:, : self.width].contiguous()
