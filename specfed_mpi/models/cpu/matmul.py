"""Weight matrices packed for float32 products that stay cheap from one row upwards."""

import math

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


def aligned_empty(*shape: int) -> Floats:
    """Untouched memory that starts on a cache line, so that no vector load straddles two."""
    count = math.prod(shape)
    memory = np.empty(count + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + count].reshape(shape)


@kernel(parallel=True)
def _pack(words: NDArray[np.int32], panels: NDArray[np.int32]) -> None:
    """words [columns, steps] -> panels [columns / PANEL, steps, PANEL]"""
    for panel in parallel_range(len(panels)):
        source, target = words[panel * PANEL : (panel + 1) * PANEL], panels[panel]
        for first in range(0, len(target), 16):
            for column in range(PANEL):
                for step in range(first, min(first + 16, len(target))):
                    target[step, column] = source[column, step]


@kernel()
def _interleave(rows: Floats, target: Floats) -> None:
    for row in range(len(rows)):
        for column in range(len(target)):
            target[column, row] = rows[row, column]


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
    if tiles == 1:
        _interleave(inputs, interleaved[0])
    else:
        for index in parallel_range(tiles):
            first, end = index * rows // tiles, (index + 1) * rows // tiles
            _interleave(inputs[first:end], interleaved[index])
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


def _quantised(weight: torch.Tensor) -> torch.Tensor:
    """Each row as its float32 scale, then its 8-bit levels."""
    levels = weight.to(torch.float32, copy=True)
    scale = levels.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
    return torch.cat([scale.view(torch.int8), levels.div_(scale).round_().to(torch.int8)], dim=1)


class PackedMatrix:
    """`inputs @ cat(weights).T + bias`. Weights keep their own type unless `quantise` is set."""

    def __init__(
        self, weights: list[torch.Tensor], bias: torch.Tensor | None = None, quantise: bool = False
    ) -> None:
        self.columns, self.width = sum(map(len, weights)), weights[0].shape[1]
        self.bias = None if bias is None else bias.detach().float().numpy().copy()
        self.dtype = weights[0].dtype
        if self.dtype == torch.float16 and not tile.CAN_WIDEN_FLOAT16:
            self.dtype = torch.float32
        self.storage = tile.INT8 if quantise else _STORAGE[self.dtype]
        per_word = tile.WEIGHTS_PER_WORD[self.storage]
        self.padding = -self.width % per_word
        self.steps = (self.width + self.padding) // per_word
        if self.padding or any(len(weight) % PANEL for weight in weights):
            margins = (0, self.padding, 0, -self.columns % PANEL)
            weights = [functional.pad(torch.cat(weights), margins)]
        shape = -(-self.columns // PANEL), self.steps + quantise, PANEL
        self.panels = aligned_empty(*shape).view(np.int32)
        start = 0
        for weight in weights:
            for part in weight.detach().split(1024) if quantise else [weight.detach()]:
                stored = _quantised(part) if quantise else part.to(self.dtype).contiguous()
                end = start + len(part) // PANEL
                _pack(stored.view(torch.int32).numpy(), self.panels[start:end])
                start = end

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
