"""Adds LoRA's two thin products to a layer's output, with each row's adapter, in float32."""

import numpy as np

from specfed_mpi.jit import kernel, parallel_range
from specfed_mpi.models.cpu.matmul import Floats
from specfed_mpi.models.passes.batch import Indices

RANK_STEP = 4  # This many ranks share each pass over a row, so a rank is padded to a multiple.


@kernel(reorder_sums=True)
def _add_to_row(out: Floats, inputs: Floats, down: Floats, up: Floats) -> None:
    for rank in range(0, len(down), RANK_STEP):
        first = second = third = fourth = np.float32(0)
        rows = down[rank : rank + RANK_STEP]
        for index in range(len(inputs)):
            first += rows[0, index] * inputs[index]
            second += rows[1, index] * inputs[index]
            third += rows[2, index] * inputs[index]
            fourth += rows[3, index] * inputs[index]
        rows = up[rank : rank + RANK_STEP]
        for index in range(len(out)):
            low = first * rows[0, index] + second * rows[1, index]
            out[index] += low + third * rows[2, index] + fourth * rows[3, index]


@kernel(parallel=True)
def add_low_rank(
    out: Floats,  # [rows, any], of which the layer's columns start at `column`
    column: int,
    inputs: Floats,  # [rows, width]
    adapters: Indices,  # [rows], or [1] if all rows have the same adapter
    down: Floats,  # [all adapters' ranks, width]
    up: Floats,  # [all adapters' ranks, the layer's columns]
    starts: Indices,  # [adapters + 1]: where each adapter's ranks start
) -> None:
    """Each row is computed alone, so its bits do not depend on the other rows or adapters."""
    for number in parallel_range(len(inputs)):
        row = np.int64(number)
        adapter = adapters[row % len(adapters)]
        start, end = starts[adapter], starts[adapter + 1]
        target = out[row, column : column + up.shape[1]]
        _add_to_row(target, inputs[row], down[start:end], up[start:end])
