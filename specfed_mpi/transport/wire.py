"""The bytes of every message. All numbers are little-endian."""

import struct
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise

import numpy as np

from specfed_mpi.protocols.types import Candidates, id_type


class Operation(IntEnum):
    """A request's first byte."""

    CALL = 0  # set-up, pickled
    SCORE = 1
    ASK_AGAIN = 2
    STOP = 3


@dataclass
class Admission:
    slot: int
    workers: int  # bit i is set for worker i
    index: int
    sample: int
    tokens: list[int]


@dataclass
class Entry:
    slot: int
    workers: int
    settled: int  # scores of earlier positions will not be asked for again
    keep: int  # tokens of the continuation that stand
    wanted: int  # positions to score, ending with the one after the last token
    tokens: list[int]


@dataclass
class Round:
    released: list[int] = field(default_factory=list)
    admitted: list[Admission] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.data, self.offset = data, 0

    def unpack(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(layout, self.data, self.offset)
        self.offset += struct.calcsize(layout)
        return values

    def take(self, size: int) -> memoryview:
        self.offset += size
        return self.data[self.offset - size : self.offset]


class Wire:
    def __init__(self, workers: int, id_limit: int) -> None:
        self._mask_size = -(-workers // 8)
        self._id = id_type(id_limit).char

    def encode_round(self, message: Round) -> bytes:
        counts = len(message.released), len(message.admitted), len(message.entries)
        parts = [struct.pack(f"<BHII{counts[0]}H", Operation.SCORE, *counts, *message.released)]
        for new in message.admitted:
            parts += self._record(new, struct.pack("<QI", new.index, new.sample))
        for entry in message.entries:
            parts += self._record(
                entry, struct.pack("<IIH", entry.settled, entry.keep, entry.wanted)
            )
        return b"".join(parts)

    def _record(self, record: Admission | Entry, fields: bytes) -> list[bytes]:
        count = len(record.tokens)
        return [
            struct.pack(f"<HI{count}{self._id}", record.slot, count, *record.tokens),
            record.workers.to_bytes(self._mask_size, "little"),
            fields,
        ]

    def decode_round(self, data: memoryview) -> Round:
        reader = _Reader(data)
        _, released, admitted, entries = reader.unpack("<BHII")
        message = Round(list(reader.unpack(f"<{released}H")))
        for number in range(admitted + entries):
            slot, count = reader.unpack("<HI")
            tokens = list(reader.unpack(f"<{count}{self._id}"))
            workers = int.from_bytes(reader.take(self._mask_size), "little")
            if number < admitted:
                index, sample = reader.unpack("<QI")
                message.admitted.append(Admission(slot, workers, index, sample, tokens))
            else:
                settled, keep, wanted = reader.unpack("<IIH")
                message.entries.append(Entry(slot, workers, settled, keep, wanted, tokens))
        return message

    def encode_candidates(self, rows: list[Candidates]) -> bytes:
        """Per position: a count (1 byte; 255 means that 4 more follow), the bound, ids, scores."""
        parts = []
        for row in rows:
            count = len(row.scores)
            parts.append(bytes([count]) if count < 255 else struct.pack("<BI", 255, count))
            layout = f"<f{count}{self._id}{count}f"
            parts.append(struct.pack(layout, row.bound, *row.scores, *row.scores.values()))
        return b"".join(parts)

    def decode_candidates(self, data: memoryview) -> list[Candidates]:
        reader, rows = _Reader(data), []
        while reader.offset < len(data):
            (count,) = reader.unpack("<B")
            if count == 255:
                (count,) = reader.unpack("<I")
            bound, *values = reader.unpack(f"<f{count}{self._id}{count}f")
            rows.append(Candidates(dict(zip(values[:count], values[count:], strict=True)), bound))
        return rows


def encode_ask(level: int, places: list[tuple[int, int]]) -> bytes:
    """places: (slot, position in the continuation)"""
    return bytes([Operation.ASK_AGAIN, level]) + b"".join(struct.pack("<HI", *at) for at in places)


def decode_ask(data: memoryview) -> tuple[int, list[tuple[int, int]]]:
    return data[1], list(struct.iter_unpack("<HI", data[2:]))


def encode_payloads(payloads: list[bytes]) -> bytes:
    """The paper's protocols: each position's size, then each position's bytes."""
    return b"".join([struct.pack(f"<{len(payloads)}I", *map(len, payloads)), *payloads])


def decode_payloads(data: memoryview, count: int) -> list[memoryview]:
    ends = np.cumsum([4 * count, *struct.unpack_from(f"<{count}I", data)]).tolist()
    return [data[start:end] for start, end in pairwise(ends)]
