"""Attention over the paged cache, plugged into transformers' own model classes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.nn import functional
from transformers import AttentionInterface

from specfed_mpi.models.batch import Batch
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

    def begin(self, batch: Batch) -> None: ...

    def attend(
        self, layer: Layer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """Stores the new keys and values, then attends. All are [rows, heads, dimension]."""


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
    by_row = (states[0].transpose(0, 1) for states in (query, key, value))
    return pages.attend(layer, *by_row)[None], None


AttentionInterface.register(ATTENTION_NAME, _paged_attention)


class TorchPages:
    """Plain PyTorch, for any device and number type."""

    def __init__(
        self, shape: tuple[int, int, int], blocks: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        layers, heads, dimension = shape
        # [layers, key or value, slots, heads, dimension]
        self._pool = torch.empty(
            (layers, 2, blocks * BLOCK, heads, dimension), device=device, dtype=dtype
        )

    def begin(self, batch: Batch) -> None:
        device = self._pool.device
        self._batch = batch
        self._slots = torch.from_numpy(batch.slots).to(device)
        table = torch.from_numpy(batch.table).to(device)
        self._history = (table[:, :, None] * BLOCK + torch.arange(BLOCK, device=device)).flatten(1)

    def attend(
        self, layer: Layer, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        pool = self._pool[layer.index]
        pool[:, self._slots] = torch.stack([key, value]).to(pool.dtype)
        by_block = pool.unflatten(1, (-1, BLOCK))
        for source, target, count in self._batch.copies:
            by_block[:, target, :count] = by_block[:, source, :count]
        outputs = []
        for history, (row, rows, start) in zip(self._history, self._batch.segments, strict=True):
            keys, values = pool[:, history[: start + rows]].transpose(1, 2)
            outputs.append(_attend(layer, query[row : row + rows].to(pool.dtype), keys, values))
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
