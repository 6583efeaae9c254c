"""A linear recurrence in float32, which keeps each head's state in the processor's cache."""

import numpy as np
import torch

from specfed_mpi.jit import kernel, parallel_range
from specfed_mpi.models.cpu.matmul import Floats
from specfed_mpi.models.passes.batch import Piece


@kernel(parallel=True, reorder_sums=True)
def _advance(
    before: Floats,  # [heads, key width, value width]
    after: Floats,
    queries: Floats,  # [rows, key heads, key width]
    keys: Floats,
    values: Floats,  # [rows, heads, value width]
    decays: Floats,  # [rows, heads, 1 or key width]
    rates: Floats,  # [rows, heads], or no rows to add each value as it is
    out: Floats,  # [rows, heads, value width]
) -> None:
    heads, key_width, width = after.shape
    decay_step = decays.shape[2] // key_width
    for number in parallel_range(heads):
        head = np.int64(number)
        key_head, change = head // (heads // keys.shape[1]), np.empty(width, np.float32)
        state = after[head]
        for row in range(len(values)):
            key, query, decay = keys[row, key_head], queries[row, key_head], decays[row, head]
            value, mixed, source = values[row, head], out[row, head], state if row else before[head]
            for column in range(width):
                change[column], mixed[column] = value[column], 0
            if len(rates):  # the delta rule writes only what the state does not recall
                for index in range(key_width):
                    line, share = source[index], key[index] * decay[index * decay_step]
                    for column in range(width):
                        change[column] -= share * line[column]
                for column in range(width):
                    change[column] *= rates[row, head]
            for index in range(key_width):
                line, kept = state[index], decay[index * decay_step]
                written, read = key[index], query[index]
                if not row:
                    old = source[index]
                    for column in range(width):
                        line[column] = old[column]
                for column in range(width):
                    line[column] = kept * line[column] + written * change[column]
                    mixed[column] += read * line[column]


def recur(
    pieces: list[Piece],
    store: int,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    decays: torch.Tensor,
    rates: torch.Tensor | None = None,
) -> torch.Tensor:
    """Runs each piece from its state, and returns the outputs [rows, heads, value width].

    A row sets state = decay * state + outer(key, value), and its output is query @ state.
    """
    rates = torch.empty(0, 0) if rates is None else rates
    out = torch.empty(values.shape)
    arrays = [part.contiguous().numpy() for part in (queries, keys, values, decays, rates, out)]
    shape = values.shape[1], keys.shape[2], values.shape[2]
    for row, rows, before, after in pieces:
        source = before.layers[store] if before else np.zeros(shape, np.float32)
        after.layers[store] = target = np.empty(shape, np.float32)
        _advance(source, target, *(array[row : row + rows] for array in arrays))
    return out
