"""Attention over all of a pass's sequences in one Triton kernel, which reads the cache in place.

Everything that varies between passes of one size is read from one buffer on the device.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from specfed_mpi.models.attention import Layer, TorchPages
from specfed_mpi.models.batch import Batch, Indices, Inputs
from specfed_mpi.models.cache import BLOCK

# The buffer holds a run of `rows` values for each of these, and then the block tables.
_FIELDS = 7
_TOKEN, _POSITION, _WANTED, _SLOT, _BEFORE, _FROM_HERE, _TABLE = map(tl.constexpr, range(_FIELDS))
_BLOCK = tl.constexpr(BLOCK)


@triton.jit(do_not_specialize=["rows", "window"])  # type: ignore[untyped-decorator]
def attend_tile(
    states: tl.tensor,  # [rows, HEADS + 2 * KEY_HEADS, DIMENSION]
    pool: tl.tensor,  # [slots, 2 * KEY_HEADS, DIMENSION]
    layout: tl.tensor,
    out: tl.tensor,  # [rows, HEADS, DIMENSION]
    rows: int,
    window: int,
    scaling: float,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIMENSION: tl.constexpr,
    WIDTH: tl.constexpr,  # DIMENSION, rounded up to a power of two
    PAIRS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A tile holds (token, query head) pairs that read the same keys. Its first row computes it."""
    row, key_head = tl.program_id(0), tl.program_id(1)
    group = HEADS // KEY_HEADS
    if tl.load(layout + _BEFORE * rows + row) % (PAIRS // group) == 0:
        count = tl.minimum(tl.load(layout + _FROM_HERE * rows + row), PAIRS // group)
        first = tl.load(layout + _POSITION * rows + row)
        table = layout + tl.load(layout + _TABLE * rows + row)
        pairs, lanes = tl.arange(0, PAIRS)[:, None], tl.arange(0, WIDTH)[None, :]
        tokens, heads = tl.minimum(pairs // group, count - 1), key_head * group + pairs % group
        in_states = ((row + tokens) * (HEADS + 2 * KEY_HEADS) + heads) * DIMENSION + lanes
        queries = tl.load(states + in_states, lanes < DIMENSION, 0.0)
        # Finite, so that a pair whose window starts after the first keys gets no NaN from them.
        highest = tl.full((PAIRS, 1), -1e30, tl.float32)
        total, mixed = tl.zeros((PAIRS, 1), tl.float32), tl.zeros((PAIRS, WIDTH), tl.float32)
        for start in range(tl.maximum(first + 1 - window, 0), first + count, KEYS):
            at = start + tl.arange(0, KEYS)
            is_stored = at < first + count
            slots = tl.load(table + at // _BLOCK, is_stored, 0) * _BLOCK + at % _BLOCK
            in_pool = (slots[:, None] * 2 * KEY_HEADS + key_head) * DIMENSION + lanes
            readable = is_stored[:, None] & (lanes < DIMENSION)
            keys = tl.load(pool + in_pool, readable, 0.0)
            values = tl.load(pool + in_pool + KEY_HEADS * DIMENSION, readable, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scaling
            if SOFTCAP > 0:
                scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP  # tanh
            distance = (first + tokens).to(tl.int32) - at.to(tl.int32)[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
            raised = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
            shares, fade = tl.exp(scores - raised), tl.exp(highest - raised)
            highest, total = raised, total * fade + tl.sum(shares, 1, keep_dims=True)
            mixed = tl.dot(shares.to(values.dtype), values, mixed * fade, input_precision="ieee")
        in_out = ((row + tokens) * HEADS + heads) * DIMENSION + lanes
        tl.store(out + in_out, mixed / total, (pairs < count * group) & (lanes < DIMENSION))


def tile_shape(heads: int, key_heads: int, dimension: int, dtype: torch.dtype) -> dict[str, int]:
    """The largest tiles that stay in registers and in any recent GPU's shared memory."""
    width = max(triton.next_power_of_2(dimension), 16)
    side = 64 if width <= 128 and dtype.itemsize == 2 else 16
    pairs = max(side, triton.next_power_of_2(heads // key_heads))
    model = {"HEADS": heads, "KEY_HEADS": key_heads, "DIMENSION": dimension}
    return model | {"WIDTH": width, "PAIRS": pairs, "KEYS": side, "num_stages": 2}


class FusedPages(TorchPages):
    def __init__(
        self,
        shape: tuple[int, int, int],
        blocks: int,
        device: torch.device,
        dtype: torch.dtype,
        most_rows: int,
    ) -> None:
        super().__init__(shape, blocks + 1, device, dtype)
        self._spare_block = blocks
        # Admission counts a shared block once for each sequence, so all tables fit in `blocks`.
        size = _FIELDS * most_rows + 1 + blocks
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
        self._plan_writes(slots, batch)
        return Inputs(tokens, positions, wanted[: padded_rows or len(batch.wanted)])

    def _read(self, layer: Layer, states: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
        (rows, _, dimension), key_heads = states.shape, pool.shape[1] // 2
        heads = states.shape[1] - 2 * key_heads
        out = states.new_empty((rows, heads, dimension))
        attend_tile[rows, key_heads](
            *(states.contiguous(), pool, self._layout, out),
            *(rows, layer.window or 2**30, float(layer.scaling), float(layer.softcap)),
            **tile_shape(heads, key_heads, dimension, states.dtype),
        )
        return out
