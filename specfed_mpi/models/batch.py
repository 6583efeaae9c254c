"""One forward pass's work, flat and without padding."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from specfed_mpi.models.cache import BLOCK

Indices = NDArray[np.int64]


@dataclass
class Batch:
    tokens: list[int] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)  # rows whose logits are needed
    segments: list[tuple[int, int, int]] = field(default_factory=list)  # row, rows, position
    tables: list[list[int]] = field(default_factory=list)  # each segment's blocks
    # (from block, to block, tokens), done in order once a layer's new keys are stored
    copies: list[tuple[int, int, int]] = field(default_factory=list)

    @cached_property
    def positions(self) -> Indices:
        return np.concatenate([np.arange(start, start + rows) for _, rows, start in self.segments])

    @cached_property
    def table(self) -> Indices:
        """[segments, most blocks]"""
        table = np.zeros((len(self.tables), max(map(len, self.tables))), np.int64)
        for row, blocks in zip(table, self.tables, strict=True):
            row[: len(blocks)] = blocks
        return table

    @cached_property
    def slots(self) -> Indices:
        """[rows]: block * BLOCK + offset, where each row's key and value go."""
        segment = np.repeat(np.arange(len(self.segments)), [rows for _, rows, _ in self.segments])
        return self.table[segment, self.positions // BLOCK] * BLOCK + self.positions % BLOCK
