"""Attention over all of a pass's sequences in a Triton kernel that reads the cache in place.

Everything that varies between passes of one size is read from buffers on the device, so that a
CUDA graph can hold the launches.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from specfed_mpi.models.passes.attention import Layer, Pools
from specfed_mpi.models.passes.batch import MOST_TABLE_ENTRIES, Batch, Indices, Inputs
from specfed_mpi.models.passes.cache import BLOCK

# The buffer holds a run of `rows` values for each of these fields, and then the block tables.
# The first fields are those of Inputs, and the kernels read the positions and the rest.
_FIELDS = 8
_POSITION, _SLOT, _BEFORE, _FROM_HERE, _TABLE = map(tl.constexpr, (1, 4, 5, 6, 7))
_BLOCK = tl.constexpr(BLOCK)

# A pass of few rows has few tiles, so each shares its keys out among several thread blocks.
SPLITS, MOST_SPLIT_ROWS, LEAST_SPLIT_KEYS = 16, 32, 256
# A copy's work is shared among this many thread blocks for each run of lanes in an entry.
COPIERS, _COPIED_LANES = 64, 1024
_STORED_ROWS = 4  # for each thread block


@triton.jit(do_not_specialize=["rows"])  # type: ignore[untyped-decorator]
def store_rows(
    entries: tl.tensor,  # [rows, ROW_SIZE], which starts with the keys and then the values
    pool: tl.tensor,  # [slots, KEY_HEADS * (KEY_WIDTH + VALUE_WIDTH)]
    layout: tl.tensor,
    rows: int,
    ROW_SIZE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    LANES: tl.constexpr,  # both widths together, rounded up to a power of two
    ROWS: tl.constexpr,
) -> None:
    """Writes one head's key and value to the slots of a few rows.

    Attention gives a hidden token's value the weight 0, and 0 times NaN is NaN. So a head that is
    not finite is stored as a value of zeros and a NaN key, which spoils only the rows that see it.
    """
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    lanes = tl.arange(0, LANES)[None, :]
    is_key, is_real = lanes < KEY_WIDTH, (row < rows) & (lanes < KEY_WIDTH + VALUE_WIDTH)
    first_value = (KEY_HEADS - 1) * KEY_WIDTH + head * VALUE_WIDTH
    columns = lanes + tl.where(is_key, head * KEY_WIDTH, first_value)
    numbers = tl.load(entries + row * ROW_SIZE + columns, is_real, 0.0).to(tl.float32)
    faults = tl.sum(tl.where(tl.abs(numbers) < float("inf"), 0, 1), 1, keep_dims=True)
    numbers = tl.where(faults > 0, tl.where(is_key, float("nan"), 0.0), numbers)
    slots = tl.load(layout + _SLOT * rows + row, row < rows, 0)
    tl.store(pool + slots * (KEY_HEADS * (KEY_WIDTH + VALUE_WIDTH)) + columns, numbers, is_real)


@triton.jit  # type: ignore[untyped-decorator]
def copy_slots(
    pool: tl.tensor,  # [slots, SIZE]
    copies: tl.tensor,  # their number, then each one's target slot, then each one's source slot
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    COPIERS: tl.constexpr,
) -> None:
    """Copies entries within the pool. No target is also a source, so any order will do."""
    count, lanes = tl.load(copies).to(tl.int32), tl.program_id(1) * LANES + tl.arange(0, LANES)
    for number in range(tl.program_id(0), count, COPIERS):
        target, source = tl.load(copies + 1 + number), tl.load(copies + 1 + count + number)
        entry = tl.load(pool + source * SIZE + lanes, lanes < SIZE)
        tl.store(pool + target * SIZE + lanes, entry, lanes < SIZE)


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
    """Attends for one tile, which holds (token, query head) pairs that read the same keys.

    Each row has a thread block, and the block of a tile's first row computes the whole tile.
    """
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
    """Returns the largest tiles that fit the registers and shared memory of any recent GPU."""
    is_small = max(layer.key_width, layer.value_width) <= 128 and dtype.itemsize == 2
    pairs, keys = (64, 32) if is_small else (16, 16)
    return {
        "HEADS": layer.heads,
        "KEY_HEADS": layer.key_heads,
        "KEY_WIDTH": layer.key_width,
        "KEY_LANES": _lanes(layer.key_width),
        "PAIRS": max(pairs, triton.next_power_of_2(layer.heads // layer.key_heads)),
        "KEYS": keys,
        "LEAST_KEYS": LEAST_SPLIT_KEYS,
        "num_stages": 2,
    }


class FusedPages(Pools):
    def __init__(self, blocks: int, device: torch.device, most_rows: int) -> None:
        super().__init__(blocks + 1, device)
        self._spare_block = blocks
        # The half lets the check at loading meet passes with and without splits.
        self._most_split_rows = min(MOST_SPLIT_ROWS, most_rows // 2)
        size = _FIELDS * most_rows + 1 + MOST_TABLE_ENTRIES
        self._layout = torch.empty(size, dtype=torch.int64, device=device)
        # A segment has at least one row, and copies less than one block.
        self._copied_slots = self._layout.new_empty(1 + 2 * most_rows * BLOCK)

    def begin(self, batch: Batch, padded_rows: int = 0) -> Inputs:
        """Sends the batch's layout to the device, padded to `padded_rows` for a graph.

        A padding row is a sequence of one token in the spare block, and pads `wanted` too.
        """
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
            (batch.row_adapters, 0),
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
        tokens, positions, wanted, adapters, *_ = self._layout[: fields.size].view(fields.shape)
        # A graph always launches the copy, which does nothing if this pass has no slots to copy.
        self._launches_copy = bool(padded_rows or batch.copies)
        if self._launches_copy:
            copies = torch.from_numpy(np.append(batch.copied_slots.shape[1], batch.copied_slots))
            self._copied_slots[: len(copies)].copy_(copies, non_blocking=True)
        return Inputs(tokens, positions, wanted[: padded_rows or len(batch.wanted)], adapters)

    def attend(self, layer: Layer, states: torch.Tensor) -> torch.Tensor:
        states = states.contiguous()
        if layer.writes:
            self._store(layer, states)
        return self._read(layer, states, self._pools[layer.store])

    def _store(self, layer: Layer, states: torch.Tensor) -> None:
        entries = states[:, layer.query_size :]
        pool, (rows, size) = self.pool(layer.store, entries), entries.shape
        lanes = _lanes(layer.key_width + layer.value_width)
        store_rows[triton.cdiv(rows, _STORED_ROWS), layer.key_heads](
            *(entries, pool, self._layout, rows, states.shape[1]),
            *(layer.key_heads, layer.key_width, layer.value_width),
            LANES=lanes,
            ROWS=_STORED_ROWS,
            num_warps=min(max(lanes // 64, 4), 16),  # With fewer, wide rows spill registers.
        )
        if self._launches_copy:
            copy_slots[COPIERS, triton.cdiv(size, _COPIED_LANES)](
                pool, self._copied_slots, size, _COPIED_LANES, COPIERS
            )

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
            *(states, pool, self._layout, layer.sinks, parts, log_totals, rows),
            *(layer.window, layer.chunk, layer.scaling, layer.softcap, states.shape[1]),
            **_tile_shape(layer, states.dtype) | sizes,
        )
        if splits > 1:
            join_splits[rows * layer.heads,](parts, log_totals, out, **sizes)
        return out
