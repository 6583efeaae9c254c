"""Attention over the paged cache, plugged into transformers' own model classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.nn import functional
from transformers import AttentionInterface

from specfed_mpi.models.batch import Batch, Inputs
from specfed_mpi.models.cache import BLOCK

ATTENTION_NAME = "specfed_paged"


@dataclass(frozen=True)
class Layer:
    index: int
    scaling: float
    window: int = 0  # 0: the whole context
    softcap: float = 0.0


class Pages(Protocol):
    """Every layer's keys and values, by block."""

    def begin(self, batch: Batch) -> Inputs: ...

    def attend(self, layer: Layer, states: torch.Tensor) -> torch.Tensor:
        """Stores the new keys and values, then attends. Returns [rows, query heads, dimension].

        states [rows, query heads, then key heads, then value heads, dimension]
        """


def _paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    pages: Pages,
    on_layer: Callable[[], None],
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    on_layer()
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] == "sliding_attention":
        sliding_window = module.config.sliding_window  # some models state it only there
    layer = Layer(module.layer_idx, scaling, sliding_window or 0, softcap or 0.0)
    states = torch.cat([part[0].transpose(0, 1) for part in (query, key, value)], dim=1)
    return pages.attend(layer, states)[None], None


AttentionInterface.register(ATTENTION_NAME, _paged_attention)


class TorchPages:
    """Plain PyTorch, for any device and number type."""

    def __init__(
        self, shape: tuple[int, int, int], blocks: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        layers, heads, dimension = shape
        # [layers, slots, key heads and then value heads, dimension]
        self._pool = torch.empty(
            (layers, blocks * BLOCK, 2 * heads, dimension), device=device, dtype=dtype
        )

    def begin(self, batch: Batch) -> Inputs:
        device = self._pool.device
        self._plan_writes(torch.from_numpy(batch.slots).to(device), batch)
        self._segments, table = batch.segments, torch.from_numpy(batch.table).to(device)
        self._history = (table[:, :, None] * BLOCK + torch.arange(BLOCK, device=device)).flatten(1)
        return batch.inputs(device)

    def _plan_writes(self, slots: torch.Tensor, batch: Batch) -> None:
        self._slots, self._copies = slots, None
        if batch.copies:
            self._copies = torch.from_numpy(batch.copied_slots).to(slots.device)

    def attend(self, layer: Layer, states: torch.Tensor) -> torch.Tensor:
        pool = self._pool[layer.index]
        states = states.to(pool.dtype)
        pool.index_copy_(0, self._slots, states[:, -pool.shape[1] :])
        if self._copies is not None:
            pool.index_copy_(0, self._copies[0], pool[self._copies[1]])
        return self._read(layer, states, pool)

    def _read(self, layer: Layer, states: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
        outputs, queries = [], states[:, : -pool.shape[1]]
        for history, (row, rows, start) in zip(self._history, self._segments, strict=True):
            keys, values = pool[history[: start + rows]].transpose(0, 1).chunk(2)
            outputs.append(_attend(layer, queries[row : row + rows], keys, values))
        return torch.cat(outputs)


def _attend(
    layer: Layer, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> torch.Tensor:
    """query [rows, heads, dimension] ends the sequence; keys [key heads, length, dimension]"""
    (rows, heads, dimension), (key_heads, length, _) = query.shape, keys.shape
    group = heads // key_heads
    # Heads that share a key become extra rows, so that no key is copied per head.
    query = query.transpose(0, 1).reshape(key_heads, group * rows, dimension)
    positions = torch.arange(length, device=query.device)
    distance = positions[-rows:].repeat(group)[:, None] - positions
    visible = (distance >= 0) & (distance < (layer.window or length))
    if layer.softcap:
        scores = (query @ keys.mT * (layer.scaling / layer.softcap)).tanh() * layer.softcap
        shares = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32)
        output = shares.to(values.dtype) @ values
    else:
        output = functional.scaled_dot_product_attention(
            query[None], keys[None], values[None], visible, scale=layer.scaling
        )
    return output.reshape(heads, rows, dimension).transpose(0, 1)
