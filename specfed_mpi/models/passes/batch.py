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
    """Holds what a model's layers need of a batch, on their device."""

    tokens: torch.Tensor
    positions: torch.Tensor
    wanted: torch.Tensor
    adapters: torch.Tensor  # each row's


class Piece(NamedTuple):
    """Recurrent layers run these rows of one segment from the state `before`, and fill `after`."""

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
    adapters: list[int] = field(default_factory=list)  # each segment's; if empty, all are 0

    def inputs(self, device: torch.device) -> Inputs:
        parts = (self.tokens, self.positions, self.wanted, self.row_adapters)
        return Inputs(*(torch.from_numpy(np.array(part, np.int64)).to(device) for part in parts))

    @cached_property
    def positions(self) -> Indices:
        first_rows, rows, starts = np.array(self.segments, np.int64).T
        offsets: Indices = np.repeat(starts - first_rows, rows)
        return np.arange(len(self.tokens)) + offsets

    @cached_property
    def row_adapters(self) -> Indices:
        if not any(self.adapters):
            return np.zeros(len(self.tokens), np.int64)
        return np.repeat(self.adapters, [rows for _, rows, _ in self.segments])

    @cached_property
    def table(self) -> Indices:
        """Gives the segments' blocks as one array [segments, most blocks], padded with zeros."""
        width = max(map(len, self.tables))
        return np.array([blocks + [0] * (width - len(blocks)) for blocks in self.tables], np.int64)

    @cached_property
    def slots(self) -> Indices:
        """Gives the slot of each row's key and value, which is block * BLOCK + offset."""
        segment = np.repeat(np.arange(len(self.segments)), [rows for _, rows, _ in self.segments])
        return self.table[segment, self.positions // BLOCK] * BLOCK + self.positions % BLOCK

    @cached_property
    def copied_slots(self) -> Indices:
        """Gives the copies' target and source slots. A copy of a copy reads the original."""
        sources: dict[int, int] = {}
        for old, new, tokens in self.copies:
            for offset in range(tokens):
                source = old * BLOCK + offset
                sources[new * BLOCK + offset] = sources.get(source, source)
        return np.array([list(sources), list(sources.values())], np.int64)
