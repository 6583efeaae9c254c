"""The plainer routes, which leave attention to transformers too."""

import copy
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from transformers import Cache

from specfed_mpi.models.passes.attention import MOST_GATHERED, Pools, gather, marked, slots_at
from specfed_mpi.models.passes.batch import Batch, Piece
from specfed_mpi.models.passes.forward import CacheBytes, NoLayers, Transformer, Unfit, are_finite
from specfed_mpi.models.passes.lora import RowAdapters

_FREE_ROWS = 16  # of padding, which cost less than another call
_COPIES = 4  # of a sequence's own cache that may be alive at once


class _Places(NamedTuple):
    real: torch.Tensor  # the rectangle's rows that are not padding
    slots: torch.Tensor  # where each of those goes
    history: torch.Tensor  # [sequences, past + rows] of slots, with the pasts ending together


class _WatchedPools(Pools):
    """Spares a CPU the work of marking entries, until it meets one that is not finite."""

    def __init__(self, blocks: int, device: torch.device) -> None:
        super().__init__(blocks, device)
        self.has_marks = device.type != "cpu"  # The host would have to wait for a GPU's answer.

    def write(self, store: int, slots: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        self.has_marks = self.has_marks or not math.isfinite(entries.sum(dtype=torch.float32))
        return super().write(store, slots, marked(entries) if self.has_marks else entries)


class _PagedCache(Cache):
    """Stores what is new in the pools, and returns each sequence's whole history."""

    def __init__(self, pools: _WatchedPools, places: _Places, past: int, pads: bool) -> None:
        super().__init__(layers=NoLayers())
        self._pools, self._places, self._past, self._stores = pools, places, past, count()
        self._pads = pads
        # This tells which tokens of the history are not finite in some layer.
        self.spoilt = torch.zeros_like(places.history, dtype=torch.bool)

    def _extended(self, new: torch.Tensor) -> torch.Tensor:
        """Stores new [sequences, rows, ...], and returns all of [sequences, past + rows, ...]."""
        history = self._places.history
        entries = new.flatten(2).flatten(0, 1)[self._places.real]
        pool = self._pools.write(next(self._stores), self._places.slots, entries)
        if self._pools.has_marks:
            entries, spoilt = gather(pool, history)
            self.spoilt |= spoilt
        else:
            entries = functional.embedding(history, pool)
        return entries.view(*history.shape, *new.shape[2:])

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        return tuple(
            self._extended(new.transpose(1, 2)).transpose(1, 2)
            for new in (key_states, value_states)
        )

    def update_compressed_states(self, states: Any, *args: Any, **kwargs: Any) -> Any:
        """Stores the keys by which sparse attention selects its tokens."""
        if len(args) > 3 or kwargs.keys() - {"layer_idx", "attention_mask", "query_length"}:
            raise Unfit("it compresses groups of tokens")
        if self._pads:  # some select whole blocks, which padding would shift, far beyond a probe
            raise Unfit("its attention is sparse")
        return self._extended(states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._past + query_length, 0


class PaddedForward:
    """Runs neighbouring segments as a rectangle: padding, history, new rows, padding."""

    def __init__(self, transformer: Transformer, blocks: int, context: int) -> None:
        """`context` bounds a rectangle's length. With 0, each segment runs alone, unpadded."""
        self._transformer, self._context = transformer, context
        self._pools = _WatchedPools(blocks, transformer.device)

    def cache_bytes(self) -> CacheBytes:
        return CacheBytes(self._pools.token_bytes)

    def _rectangles(self, batch: Batch) -> Iterator[slice]:
        first = real = width = past = 0
        for number, (_, rows, start) in enumerate(batch.segments):
            real, width, past = real + rows, max(width, rows), max(past, start)
            members = number - first + 1
            fits = past + width <= min(self._context, MOST_GATHERED // members)
            if members > 1 and (not fits or members * width > 1.25 * real + _FREE_ROWS):
                yield slice(first, number)
                first, real, width, past = number, rows, rows, start
        yield slice(first, None)

    def __call__(self, batch: Batch) -> torch.Tensor:
        self._pools.plan_copies(batch)
        return torch.cat([self._run(batch, members) for members in self._rectangles(batch)])

    def _run(self, batch: Batch, members: slice) -> torch.Tensor:
        on_device = self._pools.on_device
        first_row, rows, start = np.array(batch.segments[members], np.int64).T[:, :, None]
        past, columns = int(start.max()), np.arange(rows.max())
        steps, is_real = np.minimum(columns, rows - 1), columns < rows
        in_batch, at = first_row + steps, np.arange(past + len(columns)) - (past - start)
        history = slots_at(batch.table[members], at.clip(0, start + rows - 1))
        places = np.flatnonzero(is_real), batch.slots[in_batch[is_real]], history
        cache = _PagedCache(
            self._pools, _Places(*map(on_device, places)), past, bool(self._context)
        )
        is_wanted = is_real & np.isin(in_batch, batch.wanted)
        kept = np.flatnonzero(is_wanted.any(0))
        adapters = batch.row_adapters[in_batch].ravel()
        adapters = adapters if np.ptp(adapters) else adapters[:1]
        logits, _ = self._transformer(
            on_device(np.array(batch.tokens)[in_batch]),
            on_device(kept),
            on_device(start + steps) if self._context else None,
            adapters=RowAdapters(on_device(adapters)),
            attention_mask=on_device((at >= 0).astype(np.int64)),
            cache=cache,
            use_cache=True,
        )
        if self._pools.has_marks:
            follows_spoilt = cache.spoilt.cumsum(1)[:, on_device(past + kept)] > 0
            logits.masked_fill_(follows_spoilt[..., None], torch.nan)
        return logits.flatten(0, 1)[on_device(np.flatnonzero(is_wanted[:, kept]))]


def _wanted_among(batch: Batch, row: int, rows: int, offset: int = 0) -> list[int]:
    return [wanted - row + offset for wanted in batch.wanted if row <= wanted < row + rows]


def _mend_leak(logits: torch.Tensor, first_rows: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """Runs again the rows that come before a NaN, which transformers lets through its masks.

    first_rows(n) gives the first n rows of the logits, from a text that ends with those rows.
    """
    if len(logits) > 1 and not are_finite(logits):
        counts = range(1, len(logits))
        if sound := bisect_left(counts, True, key=lambda rows: not are_finite(first_rows(rows))):
            logits[:sound] = first_rows(sound)
    return logits


def _tensors_in(value: Any) -> list[torch.Tensor]:
    seen: dict[int, Any] = {}
    copy.deepcopy(value, seen)
    return [part for part in seen.values() if isinstance(part, torch.Tensor)]


class OwnCacheForward:
    """Calls the model once for each piece, and keeps copies of transformers' cache as states."""

    def __init__(self, transformer: Transformer, is_stepwise: bool) -> None:
        """With `is_stepwise`, a cache is given one token at a time, as in plain generation."""
        self._transformer, self._is_stepwise = transformer, is_stepwise
        self._samples: dict[int, Any] = {}  # the first caches, by tokens read

    def cache_bytes(self) -> CacheBytes:
        (few, small), *_, (many, large) = (
            (tokens, sum(part.nbytes for part in _tensors_in(cache)))
            for tokens, cache in sorted(self._samples.items())
        )
        return CacheBytes(_COPIES * max(large - small, 0) // (many - few), small)

    def _read(self, batch: Batch, piece: Piece) -> tuple[torch.Tensor, Any]:
        """Returns the logits of the piece's wanted rows, and the cache that follows the piece."""
        (row, rows, before, _), out = piece, []
        tokens = torch.tensor([batch.tokens[row : row + rows]], device=self._transformer.device)
        cache = copy.deepcopy(before.layers["cache"]) if before else None
        step = 1 if before and self._is_stepwise else rows
        for first in range(0, rows, step):
            columns = tokens.new_tensor(_wanted_among(batch, row + first, step))
            logits, cache = self._transformer(
                tokens[:, first : first + step],
                columns,
                adapters=int(batch.row_adapters[row]),
                cache=cache,
                use_cache=True,
            )
            out.append(logits[0])
        return torch.cat(out), cache

    def _first_rows(self, batch: Batch, piece: Piece, wanted: int) -> torch.Tensor:
        last = _wanted_among(batch, piece.row, piece.rows)[wanted - 1]
        return self._read(batch, piece._replace(rows=last + 1))[0]

    def __call__(self, batch: Batch) -> torch.Tensor:
        out = []
        for piece in batch.pieces:
            logits, cache = self._read(batch, piece)
            out.append(_mend_leak(logits, partial(self._first_rows, batch, piece)))
            if cache is None:
                raise Unfit("it returns no cache")
            piece.after.layers["cache"] = cache
            if len(self._samples) < 3:
                self._samples[int(batch.positions[piece.row]) + piece.rows] = cache
        return torch.cat(out)


class UncachedForward:
    """Keeps only the tokens, and reads a text from its start for every segment."""

    def __init__(self, transformer: Transformer, blocks: int) -> None:
        self._transformer, self._pools = transformer, Pools(blocks, transformer.device)

    def cache_bytes(self) -> CacheBytes:
        return CacheBytes(self._pools.token_bytes)

    def _first_rows(
        self, text: torch.Tensor, adapter: int, wanted: list[int], rows: int
    ) -> torch.Tensor:
        text, columns = text[:, : wanted[rows - 1] + 1], text.new_tensor(wanted[:rows])
        return self._transformer(text, columns, adapters=adapter, use_cache=False)[0][0]

    def __call__(self, batch: Batch) -> torch.Tensor:
        tokens, on_device = batch.inputs(self._pools.device).tokens, self._pools.on_device
        self._pools.plan_copies(batch)
        pool, out = self._pools.write(0, on_device(batch.slots), tokens[:, None]), []
        for table, (row, rows, start) in zip(batch.table, batch.segments, strict=True):
            if wanted := _wanted_among(batch, row, rows, start):
                text = pool[on_device(slots_at(table[None], np.arange(start + rows)[None])), 0]
                first_rows = partial(self._first_rows, text, int(batch.row_adapters[row]), wanted)
                out.append(_mend_leak(first_rows(len(wanted)), first_rows))
        # If no row is wanted, a pass over one token gives the empty logits their width.
        return torch.cat(out) if out else self._first_rows(tokens[None], 0, [0], 1)[:0]
