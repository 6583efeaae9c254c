"""LoRA adapters that stay beside their base model's weights, so that one pass can serve them all.

A linear layer's output for a row becomes `layer(x) + x @ down.T @ up`, with that row's adapter.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from specfed_mpi.models.cpu.low_rank import RANK_STEP, add_low_rank

# These are an adapter's down [rank, inputs] and up [rank, outputs], which includes its scale.
Factors = tuple[torch.Tensor, torch.Tensor]


class Update:
    """Holds all adapters' factors for one layer, stacked by rank."""

    def __init__(
        self, factors: Sequence[Factors | None], dtype: torch.dtype, device: torch.device
    ) -> None:
        """An adapter that leaves this layer as it is has None for its factors."""
        padded = [
            [functional.pad(part, (0, 0, 0, -len(part) % RANK_STEP)) for part in pair or ()]
            for pair in factors
        ]
        self.ranks = tuple(len(pair[0]) if pair else 0 for pair in padded)
        self.down, self.up = (
            torch.cat(parts).to(device, dtype).contiguous()
            for parts in zip(*filter(None, padded), strict=True)
        )
        self.adapters = torch.from_numpy(np.arange(len(factors)).repeat(self.ranks)).to(device)
        self._arrays: tuple[Any, ...] = ()

    def add_with_kernel(self, out: Any, column: int, inputs: Any, adapters: Any) -> None:
        """Takes NumPy arrays in float32, as `add_low_rank` describes them."""
        if not self._arrays:
            self._arrays = self.down.numpy(), self.up.numpy(), np.cumsum([0, *self.ranks])
        add_low_rank(out, column, np.ascontiguousarray(inputs), adapters, *self._arrays)


Updates = Mapping[Any, Update]  # The keys are the model's linear layers.


class RowAdapters:
    """Knows the adapter of each row of one pass, and adds that adapter's update to the row."""

    def __init__(self, indices: torch.Tensor, uses_kernel: bool = False) -> None:
        """`indices` is [rows], or [1] if all rows have the same adapter."""
        self.indices, self._uses_kernel = indices, uses_kernel
        self._masks: dict[tuple[int, ...], torch.Tensor] = {}  # Most layers have the same ranks.

    def add(self, update: Update, out: Any, inputs: Any, column: int = 0) -> None:
        """Adds to out [rows, any] from `column` on. With the kernel, NumPy arrays will do too."""
        if self._uses_kernel:
            update.add_with_kernel(np.asarray(out), column, inputs, self.indices.numpy())
            return
        # Every row goes through all adapters' ranks, and keeps only its adapter's. So the shapes
        # do not depend on which adapters a pass has, and a CUDA graph can hold it.
        if update.ranks not in self._masks:
            self._masks[update.ranks] = self.indices[:, None] != update.adapters
        hidden = functional.linear(inputs, update.down.to(inputs.dtype))
        hidden.masked_fill_(self._masks[update.ranks], 0)
        columns = out[:, column : column + update.up.shape[1]]
        columns.addmm_(hidden.to(out.dtype), update.up.to(out.dtype))


class MixedRows(Exception):
    """An adapted layer reads something other than the pass's rows, which have several adapters."""


_CURRENT: ContextVar[RowAdapters] = ContextVar("row_adapters")


def install(updates: Updates) -> None:
    """Makes the layers add their updates whenever transformers' code calls them."""
    for layer, update in updates.items():

        def hook(_: Any, arguments: Any, out: torch.Tensor, update: Update = update) -> Any:
            adapters, rows = _CURRENT.get(), out.reshape(-1, out.shape[-1]).contiguous()
            if len(adapters.indices) not in (1, len(rows)):
                raise MixedRows("an adapted layer does not read one row for each token")
            adapters.add(update, rows, arguments[0].reshape(len(rows), arguments[0].shape[-1]))
            return rows.view(out.shape)

        layer.register_forward_hook(hook)


@contextmanager
def active(adapters: RowAdapters) -> Iterator[None]:
    """Tells the installed layers which adapter each row has."""
    token = _CURRENT.set(adapters)
    try:
        yield
    finally:
        _CURRENT.reset(token)
