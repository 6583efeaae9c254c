"""One forward pass's work, flat and without padding."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.models.passes.cache import BLOCK, Copy, State

Indices = NDArray[np.int64]
MOST_TABLE_ENTRIES = 2**20  # blocks in all of a batch's tables together


class Inputs(NamedTuple):
    """What a model's layers need of a batch, on their device."""

    tokens: torch.Tensor
    positions: torch.Tensor
    wanted: torch.Tensor


class Piece(NamedTuple):
    """Rows of one segment, for recurrent layers. They leave `before` as it is, and fill `after`."""

    row: int
    rows: int
    before: State | None  # None at the text's start; it may be an earlier piece's `after`
    after: State


@dataclass
class Batch:
    tokens: list[int] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)  # rows whose logits are needed
    segments: list[tuple[int, int, int]] = field(default_factory=list)  # row, rows, position
    tables: list[list[int]] = field(default_factory=list)  # each segment's blocks
    copies: list[Copy] = field(default_factory=list)  # done once a layer's new keys are stored
    pieces: list[Piece] = field(default_factory=list)  # all rows in order, if the model has states

    def inputs(self, device: torch.device) -> Inputs:
        parts = (self.tokens, self.positions, self.wanted)
        return Inputs(*(torch.from_numpy(np.array(part, np.int64)).to(device) for part in parts))

    @cached_property
    def positions(self) -> Indices:
        first_rows, rows, starts = np.array(self.segments, np.int64).T
        offsets: Indices = np.repeat(starts - first_rows, rows)
        return np.arange(len(self.tokens)) + offsets

    @cached_property
    def table(self) -> Indices:
        """[segments, most blocks]"""
        width = max(map(len, self.tables))
        return np.array([blocks + [0] * (width - len(blocks)) for blocks in self.tables], np.int64)

    @cached_property
    def slots(self) -> Indices:
        """[rows]: block * BLOCK + offset, where each row's key and value go."""
        segment = np.repeat(np.arange(len(self.segments)), [rows for _, rows, _ in self.segments])
        return self.table[segment, self.positions // BLOCK] * BLOCK + self.positions % BLOCK

    @cached_property
    def copied_slots(self) -> Indices:
        """[target or source, copied tokens]. A copy of a copy reads the original."""
        sources: dict[int, int] = {}
        for old, new, tokens in self.copies:
            for offset in range(tokens):
                source = old * BLOCK + offset
                sources[new * BLOCK + offset] = sources.get(source, source)
        return np.array([list(sources), list(sources.values())], np.int64)
