"""Weight matrices packed for float32 products that stay cheap from one row upwards."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from specfed_mpi.jit import kernel, parallel_range
from specfed_mpi.models.cpu import tile
from specfed_mpi.models.cpu.tile import PANEL, TILE_ROWS, tile_product

Floats = NDArray[np.float32]

_STORAGE = {
    torch.float32: tile.FLOAT32,
    torch.bfloat16: tile.BFLOAT16,
    torch.float16: tile.FLOAT16,
}
_LEAD = 1024  # words by which a lone tile prefetches ahead of itself


def aligned_empty(count: int) -> Floats:
    """Untouched memory that starts on a cache line, so that no vector load straddles two."""
    memory = np.empty(count + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + count]


@kernel(parallel=True)
def _pack(words: NDArray[np.int32], panels: NDArray[np.int32]) -> None:
    """words [columns, steps] -> panels [columns / PANEL, steps, PANEL]"""
    for panel in parallel_range(len(panels)):
        source, target = words[panel * PANEL : (panel + 1) * PANEL], panels[panel]
        for first in range(0, len(target), 16):
            for column in range(PANEL):
                for step in range(first, min(first + 16, len(target))):
                    target[step, column] = source[column, step]


@kernel(parallel=True)
def _multiply(
    inputs: Floats,
    panels: NDArray[np.int32],
    storage: int,
    steps: int,
    out: Floats,
    accumulate: bool,
) -> None:
    rows, width = inputs.shape
    tiles = -(-rows // TILE_ROWS)
    panel_size = panels.shape[1] * PANEL
    # Interleaving a tile's rows lets the inner loop read them as one stream.
    interleaved = np.empty((tiles, width, TILE_ROWS), np.float32)
    for index in parallel_range(tiles):
        first, end = index * rows // tiles, (index + 1) * rows // tiles
        for column in range(width):
            for row in range(end - first):
                interleaved[index, column, row] = inputs[first + row, column]
    for panel in parallel_range(len(panels)):
        start = np.int64(panel) * panel_size
        for index in range(tiles):
            first, end = index * rows // tiles, (index + 1) * rows // tiles
            # Each tile fetches its share of the next panel, which hides memory behind arithmetic.
            ahead = start + (_LEAD if tiles == 1 else panel_size + index * panel_size // tiles)
            tile_product(
                storage,
                end - first,
                steps,
                (interleaved, index * width * TILE_ROWS, 1, TILE_ROWS),
                (panels, start),
                (out, first * out.shape[1] + np.int64(panel) * PANEL, out.shape[1]),
                accumulate,
                (panels, ahead, -(-PANEL // tiles)),
            )


class PackedMatrix:
    """`inputs @ weight.T + bias`, with the weight kept in its own type unless `quantise` is set."""

    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, quantise: bool = False
    ) -> None:
        self.columns, self.width = weight.shape
        self.bias = None if bias is None else bias.detach().float().numpy().copy()
        if weight.dtype == torch.float16 and not tile.CAN_WIDEN_FLOAT16:
            weight = weight.float()
        self.dtype = weight.dtype
        self.storage = tile.INT8 if quantise else _STORAGE[weight.dtype]
        per_word = tile.WEIGHTS_PER_WORD[self.storage]
        self.padding = -self.width % per_word
        self.steps = (self.width + self.padding) // per_word
        weight = weight.detach()
        if self.padding or self.columns % PANEL:
            weight = functional.pad(weight, (0, self.padding, 0, -self.columns % PANEL))
        if quantise:
            scale = weight.abs().amax(1, keepdim=True).float().clamp_min(1e-30) / 127
            levels = (weight / scale).round_().to(torch.int8)
            weight = torch.cat([scale.view(torch.int8), levels], dim=1)
        words = weight.contiguous().view(torch.int32).numpy()
        self.panels = aligned_empty(words.size).view(np.int32).reshape(-1, words.shape[1], PANEL)
        _pack(words, self.panels)

    def __call__(self, inputs: Floats) -> Floats:
        """[rows, width] -> [rows, columns]"""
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
        _multiply(inputs, self.panels, self.storage, self.steps, out, accumulate)
        if self.bias is not None:
            out[:, : self.columns] += self.bias

    def weight_rows(self, ids: NDArray[np.int64]) -> torch.Tensor:
        """Rows of the weight, so that a tied embedding needs no copy of its own."""
        words = torch.from_numpy(np.ascontiguousarray(self.panels[ids // PANEL, :, ids % PANEL]))
        if self.storage == tile.INT8:
            rows = words.view(torch.int8)[:, 4:] * words[:, :1].view(torch.float32)
        else:
            rows = words.view(self.dtype).float()
        return rows[:, : self.width].contiguous()
