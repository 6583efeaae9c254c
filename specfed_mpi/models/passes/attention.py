"""Attention over the paged cache: what a layer asks for, and a way in plain PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.nn import functional

from specfed_mpi.jit import helper
from specfed_mpi.models.passes.batch import Batch, Indices, Inputs
from specfed_mpi.models.passes.cache import BLOCK

UNLIMITED = 2**30  # tokens
MOST_GATHERED = 2**15  # tokens of history that are copied out of the cache at once
_FREE_SCORES = 2**18  # of padding, which cost a GPU less than another launch


@dataclass(frozen=True, eq=False)
class Layer:
    store: int  # whose keys and values it reads
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    scaling: float
    window: int = UNLIMITED
    chunk: int = UNLIMITED
    softcap: float = 0.0
    sinks: torch.Tensor | None = None  # [heads] in float32: a score that belongs to no token
    writes: bool = True  # False if an earlier layer fills its store

    @property
    def query_size(self) -> int:
        return self.heads * self.key_width


@helper
def first_visible(positions: Any, window: int, chunk: int) -> Any:
    return np.maximum(positions + 1 - window, positions - positions % chunk)


class Pages(Protocol):
    """Holds keys and values in blocks. A store is allocated when a layer first writes to it.

    A key or value that is not finite gives NaN to the rows that see it, and to no other row.
    """

    @property
    def token_bytes(self) -> int: ...

    def begin(self, batch: Batch) -> Inputs: ...

    def attend(self, layer: Layer, states: torch.Tensor) -> torch.Tensor:
        """Stores the new keys and values, then attends. Returns [rows, heads, value width].

        states [rows, size]: each head's query, then the keys and the values if the layer writes.
        """


class Pools:
    """Holds a tensor [slots, entry size] for each store."""

    def __init__(self, blocks: int, device: torch.device) -> None:
        self._size, self.device = blocks * BLOCK, device
        self._pools: dict[int, torch.Tensor] = {}

    @property
    def token_bytes(self) -> int:
        return sum(pool[0].nbytes for pool in self._pools.values())

    def on_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def plan_copies(self, batch: Batch) -> None:
        self._copies = self.on_device(batch.copied_slots) if batch.copies else None

    def pool(self, store: int, entries: torch.Tensor) -> torch.Tensor:
        """Returns a store's tensor, which the first call allocates to fit these entries."""
        if store not in self._pools:
            self._pools[store] = entries.new_empty((self._size, entries.shape[1]))
        return self._pools[store]

    def write(self, store: int, slots: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        """Stores entries [rows, size], makes the batch's copies, and returns the pool."""
        pool = self.pool(store, entries).index_copy_(0, slots, entries)
        if self._copies is not None:
            pool.index_copy_(0, self._copies[0], pool[self._copies[1]])
        return pool


def is_spoilt(rows: torch.Tensor) -> torch.Tensor:
    """Tells which of the rows [..., size] hold a NaN or an infinity."""
    return (rows * 0).sum(-1).isnan()


def marked(entries: torch.Tensor) -> torch.Tensor:
    """Turns each of the entries [rows, size] that is not finite into zeros that start with a NaN.

    Masked attention multiplies a hidden token by 0, which does not hide a NaN. So `gather` takes
    the mark off again, and its caller spoils just the rows that see a marked token.
    """
    spoilt = is_spoilt(entries)
    entries = entries.masked_fill(spoilt[:, None], 0)
    entries[:, 0].masked_fill_(spoilt, torch.nan)
    return entries


def gather(pool: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the slots' entries, which are all finite, and which of the slots were marked."""
    entries = functional.embedding(slots, pool)
    spoilt = entries[..., 0].isnan()
    entries[..., 0].masked_fill_(spoilt, 0)
    return entries, spoilt


def slots_at(table: Indices, positions: Indices) -> Indices:
    """Looks up the slots of positions [segments, any] in the block table [segments, blocks]."""
    return np.take_along_axis(table, positions // BLOCK, 1) * BLOCK + positions % BLOCK


class _Group(NamedTuple):
    """Segments of a like size. Each is padded by repeating its last row and its last slot."""

    rows: torch.Tensor  # [segments, rows]
    slots: torch.Tensor  # [segments, length]
    visible: torch.Tensor  # [segments, 1, heads per key head * rows, length]


def _alike(counts: Indices, lengths: Indices) -> Iterator[list[int]]:
    """Yields the segments in groups, in each of which padding at most doubles the work."""
    members: list[int] = []
    scores = most_rows = longest = 0
    for segment in np.lexsort((lengths, np.log2(counts) // 3)).tolist():
        rows, length = int(counts[segment]), int(lengths[segment])
        gathered = (len(members) + 1) * max(longest, length)
        is_wasteful = gathered * max(most_rows, rows) > 2 * (scores + rows * length) + _FREE_SCORES
        if members and (is_wasteful or gathered > MOST_GATHERED):
            yield members
            members, scores, most_rows, longest = [], 0, 0, 0
        members.append(segment)
        scores += rows * length
        most_rows, longest = max(most_rows, rows), max(longest, length)
    yield members


class TorchPages(Pools):
    """Attends on any device and in any number type, in a few operations for the whole batch."""

    def begin(self, batch: Batch) -> Inputs:
        self.plan_copies(batch)
        self._batch, self._slots = batch, self.on_device(batch.slots)
        self._groups: dict[tuple[int, int, int], list[_Group]] = {}
        return batch.inputs(self.device)

    def attend(self, layer: Layer, states: torch.Tensor) -> torch.Tensor:
        if layer.writes:
            self.write(layer.store, self._slots, marked(states[:, layer.query_size :]))
        return self._read(layer, states, self._pools[layer.store])

    def _plan(self, layer: Layer) -> Iterator[_Group]:
        segments = np.array(self._batch.segments, np.int64)
        (_, counts, starts), limits = segments.T, (layer.window, layer.chunk)
        for members in _alike(counts, starts + counts - first_visible(starts, *limits)):
            first_row, count, start = segments[members].T[:, :, None]
            steps = np.minimum(np.arange(count.max()), count - 1)
            begin = first_visible(start, *limits)
            at = begin + np.arange((start + count - begin).max())
            slots = slots_at(self._batch.table[members], np.minimum(at, start + count - 1))
            last = np.tile(start + steps, layer.heads // layer.key_heads)[:, None, :, None]
            keys = self.on_device(at)[:, None, None]
            visible = keys >= self.on_device(first_visible(last, *limits))
            visible &= keys <= self.on_device(last)
            yield _Group(self.on_device(first_row + steps), self.on_device(slots), visible)

    def _read(self, layer: Layer, states: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
        kind = layer.window, layer.chunk, layer.heads // layer.key_heads
        if kind not in self._groups:
            self._groups[kind] = list(self._plan(layer))
        by_head, key_size = (layer.key_heads, -1), layer.key_heads * layer.key_width
        queries = states[:, : layer.query_size].unflatten(1, (*by_head, layer.key_width))
        out = states.new_empty((*queries.shape[:-1], layer.value_width))
        for rows, slots, visible in self._groups[kind]:
            entries, spoilt = gather(pool, slots)
            history = entries.tensor_split([key_size], dim=2)
            keys, values = (part.unflatten(2, by_head).transpose(1, 2) for part in history)
            # Heads that share a key become extra rows, so that no key is copied per head.
            query = queries[rows].permute(0, 2, 3, 1, 4).flatten(2, 3)
            mixed = _attend(layer, query, keys, values, visible)
            sees_spoilt = (visible & spoilt[:, None, None]).any(-1)
            # PyTorch's attention may give zeros for a query that is not finite.
            mixed.masked_fill_((sees_spoilt | is_spoilt(query))[..., None], torch.nan)
            out[rows] = mixed.unflatten(2, (-1, rows.shape[1])).permute(0, 3, 1, 2, 4)
        return out.flatten(1, 2)


def _attend(
    layer: Layer,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
) -> torch.Tensor:
    """The query, keys and values are each [segments, key heads, rows or length, width]."""
    if not layer.softcap and layer.sinks is None:
        return functional.scaled_dot_product_attention(
            query, keys, values, visible, scale=layer.scaling
        )
    scores = (query @ keys.mT).float().mul_(layer.scaling)
    if layer.softcap:
        scores.div_(layer.softcap).tanh_().mul_(layer.softcap)
    total = scores.masked_fill_(~visible, -torch.inf).logsumexp(-1, keepdim=True)
    if layer.sinks is not None:
        sinks = layer.sinks.repeat_interleave(query.shape[2] * layer.key_heads // layer.heads)
        total = total.logaddexp(sinks.view(layer.key_heads, -1, 1))
    return scores.sub_(total).exp_().to(values.dtype) @ values
