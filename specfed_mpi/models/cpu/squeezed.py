"""bfloat16 weights in 12 bits each, without loss. A pass over few rows is bound by their bytes.

Nearly all of a column's weights lie within 16 powers of two of its largest, so four bits of
exponent do. The others, about one in 10,000, are strays: what they lack is added after the product.

A panel is a row of each column's largest power of two, and then three rows for every eight inputs.
Those hold three pairs of weights, and the upper four bits of their exponents hold the fourth pair.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numpy.typing import NDArray

from specfed_mpi.jit import helper, kernel, parallel_range
from specfed_mpi.models.cpu.vectors import (
    FEATURES,
    FLOATS,
    HALVES,
    INDEX,
    PANEL,
    WORDS,
    Tile,
    filled,
)

# Unpacking is free only with 32 registers and vector units beside the two that multiply.
PAYS = {"+avx512f", "+sse4a"} <= set(FEATURES)  # the second marks AMD's processors
GROUP = 8  # inputs
MOST_STRAYS = 1 / 500  # of a matrix's weights. With more, as after pruning, 16 bits are faster.
_TOO_MANY = 2**40
_WINDOW = 15 << 7  # powers of two below a column's largest, in the exponent's place

Halves = NDArray[np.uint16]
Words = NDArray[np.int32]
_BOTH = 0x10001  # spreads a mask over both halves of a word
_SIGN, _SPARE, _MAGNITUDE = 0x8000 * _BOTH, 0x7800 * _BOTH, 0x07FF * _BOTH
_KEPT = _SIGN | _MAGNITUDE
_UPPER_EXPONENT = 0x3800 * _BOTH  # puts a column's largest weights between 1 and 2


class Strays(NamedTuple):
    starts: NDArray[np.int64]  # [columns + 1]
    entries: Words  # [strays, 3]: the column, the input, and the weight's bits as a float32


NO_STRAYS = Strays(np.zeros(0, np.int64), np.zeros((0, 3), np.int32))


@helper
def _top(column: Halves) -> np.int16:
    """Returns the column's largest exponent, in the bits where bfloat16 keeps it."""
    top = np.int16(0)
    for index in range(len(column)):
        top = max(top, np.int16(column[index] & 0x7F80))
    return top


@helper
def _least(top: np.int16) -> np.int16:
    """Returns the bits of the least magnitude that is no stray. A column of zeros has no strays."""
    return np.int16(max(int(top) - _WINDOW, 1 << 7) if top else 0)


@kernel(parallel=True)
def _count_strays(weight: Halves, counts: NDArray[np.int64]) -> None:
    for number in parallel_range(len(weight)):
        column, count, bits = weight[number], np.int32(0), np.uint16(0)
        least = _least(_top(column))
        for index in range(len(column)):
            count = np.int32(count + (np.int16(column[index] & 0x7FFF) < least))
            bits = np.uint16(bits | column[index])
        is_subnormal = not least and bits & 0x7FFF
        counts[number] = _TOO_MANY if is_subnormal else count


def find_strays(weights: list[torch.Tensor]) -> Strays | None:
    """Makes room for the strays, which `pack` lists. Returns None if 12 bits do not suit."""
    if weights[0].shape[1] % GROUP:
        return None
    counts = [np.zeros(len(weight), np.int64) for weight in weights]
    for weight, column_counts in zip(weights, counts, strict=True):
        _count_strays(halves(weight), column_counts)
    starts = np.concatenate([[0], *counts]).cumsum()
    if starts[-1] > MOST_STRAYS * sum(weight.numel() for weight in weights):
        return None
    return Strays(starts, np.empty((starts[-1], 3), np.int32))


def halves(weight: torch.Tensor) -> Halves:
    return weight.detach().view(torch.uint16).numpy()


@kernel()
def _pack_column(column: Halves, codes: Halves, entries: Words, number: np.int64) -> int:
    """Leaves 12 bits of each weight in `codes`, where a stray is the least positive weight."""
    top = _top(column)
    least, base = _least(top), np.int16(top - _WINDOW)
    for index in range(len(column)):
        bits = column[index]
        code = np.uint16(bits & 0x8000 | np.int16((bits & 0x7FFF) - base) & 0x7FF)
        codes[index] = code if np.int16(bits & 0x7FFF) >= least else np.uint16(0)
    index = 0
    for entry in entries:
        while column[index] & 0x7FFF >= least:
            index += 1
        entry[0], entry[1], entry[2] = number, index, np.int32(column[index]) << 16
        index += 1
    return int(top) << 16


@kernel(parallel=True)
def pack(
    weight: Halves, panels: Words, first: int, starts: NDArray[np.int64], entries: Words
) -> None:
    """Packs weight [columns, width] into panels [columns / PANEL, 1 + 3 * groups, PANEL].

    `first` is the number of the weight's first column in the whole matrix.
    """
    for panel in parallel_range(len(panels)):
        target, codes = panels[panel], np.empty((PANEL, weight.shape[1]), np.uint16)
        for lane in range(PANEL):
            column = np.int64(panel) * PANEL + lane
            strays = entries[starts[first + column] : starts[first + column + 1]]
            target[0, lane] = _pack_column(weight[column], codes[lane], strays, first + column)
        _hide(codes.view(np.int32), target[1:])


@kernel()
def _hide(pairs: Words, target: Words) -> None:
    """Spreads each group's fourth pair over the spare bits of the other three.

    pairs: [PANEL, 4 * groups]
    target: [3 * groups, PANEL]
    """
    for first in range(0, PANEL, 8):  # more streams at once would evict each other
        for group in range(len(target) // 3):
            for lane in range(first, first + 8):
                fourth = pairs[lane, 4 * group + 3]
                fourth = fourth & _MAGNITUDE | (fourth & _SIGN) >> 4
                for row in range(3):
                    hidden = fourth << (11 - 4 * row) & _SPARE
                    target[3 * group + row, lane] = pairs[lane, 4 * group + row] | hidden


def unpack_rows(words: torch.Tensor, ids: NDArray[np.int64], strays: Strays) -> torch.Tensor:
    """Turns the panels' columns `ids`, as words [rows, 1 + 3 * groups], back into weights."""
    stored = words.numpy()
    holders = stored[:, 1:].view(np.uint32).reshape(len(ids), (stored.shape[1] - 1) // 3, 3)
    pairs = np.zeros((*holders.shape[:2], 4), np.uint32)
    pairs[..., :3] = holders
    fourth = sum((holders[..., row] & _SPARE) >> (11 - 4 * row) for row in range(3))
    pairs[..., 3] = fourth & _MAGNITUDE | fourth << 4 & _SIGN
    scaled = torch.from_numpy(pairs & _KEPT | _UPPER_EXPONENT).view(torch.bfloat16)
    rows = scaled.flatten(1).float() * words[:, :1].view(torch.float32)
    starts, entries = strays
    for row in np.flatnonzero(starts[ids + 1] > starts[ids]):
        listed = entries[starts[ids[row]] : starts[ids[row] + 1]]
        rows.numpy()[row, listed[:, 1]] = listed[:, 2].view(np.float32)
    return rows


@helper
def lack_of(panels: Words, column: int, bits: np.int32) -> np.float32:
    """Returns a stray's weight, less the weight that the panel holds in its place."""
    top = np.int32(panels[column // PANEL, 0, column % PANEL]).view(np.float32)
    return np.int32(bits).view(np.float32) - top * np.float32(2.0**-15)


class SqueezedTile(Tile):
    """Each step takes a group of inputs. Registers are few, so each use loads its words again."""

    def _words(self, first: Any, row: int) -> list[Any]:
        pointer = self.panel.type
        # LLVM cannot see through this, and so keeps no earlier load.
        panel = self.builder.asm(
            ir.FunctionType(pointer, [pointer]), "", "=r,0", [self.panel], True
        )
        return [self.load(self.at(panel, first, PANEL, row * PANEL + at), WORDS) for at in HALVES]

    def _hidden(self, first: Any) -> list[Any]:
        """Returns the fourth pair, with each weight in bits 14 to 3 of its half of a word."""
        build, pairs = self.builder, [filled(WORDS, 0)] * len(HALVES)
        for row in range(3):
            pairs = [
                build.or_(
                    build.lshr(pair, filled(WORDS, 4)), build.and_(word, filled(WORDS, _SPARE))
                )
                for pair, word in zip(pairs, self._words(first, row), strict=True)
            ]
        return pairs

    def step(self, index: Any, sums: list[list[Any]]) -> None:
        build = self.builder
        first = build.add(build.mul(index, INDEX(3)), INDEX(1))
        kept, upper = (filled(WORDS, bits & 0xFFFF0000) for bits in (_KEPT, _UPPER_EXPONENT))
        for number in range(GROUP):
            row, shift = number // 2, 0 if number % 2 else 16
            if row < 3:
                if shift:
                    self.prefetch(build.add(first, INDEX(row)))
                words = [build.shl(word, filled(WORDS, shift)) for word in self._words(first, row)]
            else:
                if shift:
                    hidden = self._hidden(first)
                signed = (build.shl(pair, filled(WORDS, shift + 1)) for pair in hidden)
                words = [build.ashr(word, filled(WORDS, 4)) for word in signed]
            weights = [build.bitcast(build.or_(build.and_(w, kept), upper), FLOATS) for w in words]
            self.add_products(
                build.add(build.mul(index, INDEX(GROUP)), INDEX(number)), weights, sums
            )

    def finished(self, total: Any, start: int) -> Any:
        return self.builder.fmul(total, self.load(self.at(self.panel, start), FLOATS))
