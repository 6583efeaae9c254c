"""Attention over all of a pass's sequences in a Triton kernel that reads the cache in place.

Everything that varies between passes of one size is read from one buffer on the device.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from specfed_mpi.models.passes.attention import Layer, TorchPages
from specfed_mpi.models.passes.batch import MOST_TABLE_ENTRIES, Batch, Indices, Inputs
from specfed_mpi.models.passes.cache import BLOCK

# The buffer holds a run of `rows` values for each of these, and then the block tables.
_FIELDS = 7
_TOKEN, _POSITION, _WANTED, _SLOT, _BEFORE, _FROM_HERE, _TABLE = map(tl.constexpr, range(_FIELDS))
_BLOCK = tl.constexpr(BLOCK)


# A pass of few rows has few tiles, so each shares its keys out among several thread blocks.
SPLITS, MOST_SPLIT_ROWS, LEAST_SPLIT_KEYS = 16, 32, 256


@triton.jit(do_not_specialize=["rows", "window", "chunk"])  # type: ignore[untyped-decorator]
def attend_tile(
    states: tl.tensor,  # [rows, ROW_SIZE], which starts with the queries
    pool: tl.tensor,  # [slots, KEY_HEADS * (KEY_WIDTH + VALUE_WIDTH)]
    layout: tl.tensor,
    sinks: tl.tensor,  # [HEADS], or None
    out: tl.tensor,  # [rows, HEADS, SPLITS, VALUE_WIDTH]
    log_totals: tl.tensor,  # [rows, HEADS, SPLITS], or None for one split
    rows: int,
    window: int,
    chunk: int,
    scaling: float,
    SOFTCAP: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_LANES: tl.constexpr,  # the widths, rounded up to powers of two
    VALUE_LANES: tl.constexpr,
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
) -> None:
    """A tile holds (token, query head) pairs that read the same keys. Its first row computes it."""
    row, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    group = HEADS // KEY_HEADS
    if tl.load(layout + _BEFORE * rows + row) % (PAIRS // group) == 0:
        count = tl.minimum(tl.load(layout + _FROM_HERE * rows + row), PAIRS // group).to(tl.int32)
        first = tl.load(layout + _POSITION * rows + row).to(tl.int32)
        table = layout + tl.load(layout + _TABLE * rows + row)
        pairs = tl.arange(0, PAIRS)[:, None]
        key_lanes, lanes = tl.arange(0, KEY_LANES)[None, :], tl.arange(0, VALUE_LANES)[None, :]
        tokens, heads = tl.minimum(pairs // group, count - 1), key_head * group + pairs % group
        in_states = (row + tokens) * ROW_SIZE + heads * KEY_WIDTH + key_lanes
        queries = tl.load(states + in_states, key_lanes < KEY_WIDTH, 0.0)
        last = first + tokens
        earliest = tl.maximum(last + 1 - window, last - last % chunk)
        begin = tl.maximum(first + 1 - window, first - first % chunk)
        share = tl.maximum(tl.cdiv(first + count - begin, SPLITS), LEAST_KEYS)
        begin += split * share
        end = tl.minimum(begin + share, first + count)
        # Finite, so that a pair whose window starts after the first keys gets no NaN from them.
        highest = tl.full((PAIRS, 1), -1e30, tl.float32)
        total = tl.zeros((PAIRS, 1), tl.float32)
        mixed = tl.zeros((PAIRS, VALUE_LANES), tl.float32)
        if sinks is not None:
            highest = tl.where(split == 0, tl.load(sinks + heads), highest)
            total += tl.where(split == 0, 1.0, 0.0)
        for start in range(begin, end, KEYS):
            at = start + tl.arange(0, KEYS)
            slots = tl.load(table + at // _BLOCK, at < end, 0) * _BLOCK + at % _BLOCK
            entries = pool + slots[:, None] * (KEY_HEADS * (KEY_WIDTH + VALUE_WIDTH))
            is_stored = (at < end)[:, None]
            in_keys = key_head * KEY_WIDTH + key_lanes
            keys = tl.load(entries + in_keys, is_stored & (key_lanes < KEY_WIDTH), 0.0)
            in_values = KEY_HEADS * KEY_WIDTH + key_head * VALUE_WIDTH + lanes
            values = tl.load(entries + in_values, is_stored & (lanes < VALUE_WIDTH), 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scaling
            if SOFTCAP > 0:
                scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP  # tanh
            visible = (at[None, :] >= earliest) & (at[None, :] <= tl.minimum(last, end - 1))
            scores = tl.where(visible, scores, -float("inf"))
            raised = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
            shares, fade = tl.exp(scores - raised), tl.exp(highest - raised)
            highest, total = raised, total * fade + tl.sum(shares, 1, keep_dims=True)
            mixed = tl.dot(shares.to(values.dtype), values, mixed * fade, input_precision="ieee")
        total = tl.maximum(total, 1e-30)  # a split may have had no keys
        place, is_real = ((row + tokens) * HEADS + heads) * SPLITS + split, pairs < count * group
        tl.store(out + place * VALUE_WIDTH + lanes, mixed / total, is_real & (lanes < VALUE_WIDTH))
        if SPLITS > 1:
            tl.store(log_totals + place, highest + tl.log(total), is_real)


@triton.jit  # type: ignore[untyped-decorator]
def join_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    VALUE_WIDTH: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    pair, lanes = tl.program_id(0), tl.arange(0, VALUE_LANES)
    places = pair * SPLITS + tl.arange(0, SPLITS)[:, None]
    logs = tl.load(log_totals + places)
    shares = tl.exp(logs - tl.max(logs))
    mixed = tl.load(
        parts + places * VALUE_WIDTH + lanes[None, :], lanes[None, :] < VALUE_WIDTH, 0.0
    )
    joined = tl.sum(mixed * shares, 0) / tl.sum(shares)
    tl.store(out + pair * VALUE_WIDTH + lanes, joined, lanes < VALUE_WIDTH)


def _lanes(width: int) -> int:
    return max(int(triton.next_power_of_2(width)), 16)


def _tile_shape(layer: Layer, dtype: torch.dtype) -> dict[str, int]:
    """The largest tiles that stay in registers and in any recent GPU's shared memory."""
    is_small = max(layer.key_width, layer.value_width) <= 128 and dtype.itemsize == 2
    side = 64 if is_small else 16
    return {
        "HEADS": layer.heads,
        "KEY_HEADS": layer.key_heads,
        "KEY_WIDTH": layer.key_width,
        "KEY_LANES": _lanes(layer.key_width),
        "PAIRS": max(side, triton.next_power_of_2(layer.heads // layer.key_heads)),
        "KEYS": side,
        "LEAST_KEYS": LEAST_SPLIT_KEYS,
        "num_stages": 2,
    }


class FusedPages(TorchPages):
    def __init__(self, blocks: int, device: torch.device, most_rows: int) -> None:
        super().__init__(blocks + 1, device)
        self._spare_block = blocks
        self._most_split_rows = min(
            MOST_SPLIT_ROWS, most_rows // 2
        )  # a short probe meets both ways
        size = _FIELDS * most_rows + 1 + MOST_TABLE_ENTRIES
        self._layout = torch.empty(size, dtype=torch.int64, device=device)

    def begin(self, batch: Batch, padded_rows: int = 0) -> Inputs:
        """A padding row is a sequence of one token in the spare block, and pads `wanted` too."""
        count = len(batch.tokens)
        rows = padded_rows or count
        first_rows, lengths, _ = np.array(batch.segments).T
        tables = [[self._spare_block], *batch.tables]
        table_starts = _FIELDS * rows + np.cumsum([len(table) for table in tables[:-1]])
        before = np.arange(count) - first_rows.repeat(lengths)
        # In the fields' order: the values, and a padding row's.
        columns: list[tuple[list[int] | Indices, int]] = [
            (batch.tokens, 0),
            (batch.positions, 0),
            (batch.wanted, 0),
            (batch.slots, self._spare_block * BLOCK),
            (before, 0),
            (lengths.repeat(lengths) - before, 1),
            (table_starts.repeat(lengths), _FIELDS * rows),
        ]
        fields = np.empty((_FIELDS, rows), np.int64)
        for field, (values, padding) in zip(fields, columns, strict=True):
            field[: len(values)], field[len(values) :] = values, padding
        layout = torch.from_numpy(np.concatenate([fields.ravel(), *tables]))
        self._layout[: len(layout)].copy_(layout, non_blocking=True)
        tokens, positions, wanted, slots, *_ = self._layout[: fields.size].view(fields.shape)
        self._slots = slots
        self.plan_copies(batch)
        return Inputs(tokens, positions, wanted[: padded_rows or len(batch.wanted)])

    def _read(self, layer: Layer, states: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
        rows = len(states)
        splits = SPLITS if rows <= self._most_split_rows else 1
        parts = out = states.new_empty((rows, layer.heads, layer.value_width))
        log_totals = None
        if splits > 1:
            log_totals = states.new_empty((rows, layer.heads, splits), dtype=torch.float32)
            parts = log_totals.new_empty((*log_totals.shape, layer.value_width))
        value_lanes = _lanes(layer.value_width)
        sizes = {"VALUE_WIDTH": layer.value_width, "VALUE_LANES": value_lanes, "SPLITS": splits}
        attend_tile[rows, layer.key_heads, splits](
            *(states.contiguous(), pool, self._layout, layer.sinks, parts, log_totals, rows),
            *(layer.window, layer.chunk, layer.scaling, layer.softcap, states.shape[1]),
            **_tile_shape(layer, states.dtype) | sizes,
        )
        if splits > 1:
            join_splits[rows * layer.heads,](parts, log_totals, out, **sizes)
        return out
