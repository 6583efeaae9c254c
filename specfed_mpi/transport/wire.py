"""The Top-K buffers that workers send. All numbers are little-endian."""

import struct
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specfed_mpi.protocols.types import Candidates, id_type

_COVER, _BOUND = struct.Struct("4B"), struct.Struct("<f")
# A buffer starts with its count of entries, in one byte. These two values stand in its place.
_LONG = 255  # The count follows in four bytes.
_WHOLE = 254  # The vocabulary's size follows in four bytes, and then every value.


class Cover(NamedTuple):
    """On bytes, this says which positions of an entry a worker has answered.

    One pass may not reach all that were wanted. It also shows which bytes the worker itself would
    write next, and those serve as guesses.
    """

    answered: int  # This many of the wanted positions have answers.
    fork: int  # The worker's continuation leaves the guessed path at this one of them.
    known: int  # This many more answers follow, along that continuation.
    way: list[tuple[int, int]]  # This is the continuation: each byte with its level of evidence.


def encode_covers(covers: list[Cover]) -> bytes:
    return b"".join(_COVER.pack(*sizes, len(way)) + bytes(chain(*way)) for *sizes, way in covers)


def decode_covers(data: bytes) -> list[Cover]:
    covers, offset = [], 0
    while offset < len(data):
        answered, fork, known, length = _COVER.unpack_from(data, offset)
        offset += _COVER.size + 2 * length
        way = data[offset - 2 * length : offset]
        covers.append(Cover(answered, fork, known, list(zip(way[::2], way[1::2], strict=True))))
    return covers


class Wire:
    def __init__(self, id_limit: int) -> None:
        # On bytes a token takes several answers, so ids are 8 bits, and bounds their top 16.
        self._is_short = id_limit == 2**8
        self._id_type = np.dtype("u1") if self._is_short else id_type(id_limit)
        self._id = self._id_type.char

    def encode_best(
        self, scores: NDArray[np.float32], tokens: NDArray[Any], counts: NDArray[np.int64]
    ) -> list[bytes]:
        """Each row becomes its count, that many ids and scores, and the next score as a bound."""
        ids, values = tokens.astype(self._id_type), np.ascontiguousarray(scores, "<f4")
        bounds = values[np.arange(len(counts)), counts]
        if self._is_short:  # Rounding up keeps it a bound.
            bounds = ((bounds.view("<u4") + np.uint32(0xFFFF) * (bounds > 0)) >> 16).astype("<u2")
        return [
            (bytes([count]) if count < _WHOLE else struct.pack("<BI", _LONG, count))
            + ids[row, :count].tobytes()
            + values[row, :count].tobytes()
            + bounds[row].tobytes()
            for row, count in enumerate(counts.tolist())
        ]

    def encode_whole(self, values: NDArray[np.float32]) -> bytes:
        return struct.pack("<BI", _WHOLE, len(values)) + values.astype("<f4", copy=False).tobytes()

    def encode_candidates(self, row: Candidates) -> bytes:
        scores = np.array([[*row.scores.values(), row.bound]], np.float32)
        return self.encode_best(scores, np.array([[*row.scores]]), np.array([len(row.scores)]))[0]

    def decode_candidates(self, data: bytes) -> list[Candidates]:
        offset, rows, entry_size = 0, [], self._id_type.itemsize + 4
        padding = bytes(2 * self._is_short)
        while offset < len(data):
            count, offset = data[offset], offset + 1
            if (kind := count) >= _WHOLE:
                count, offset = struct.unpack_from("<I", data, offset)[0], offset + 4
            if kind == _WHOLE:
                rows.append(Candidates({}, np.inf, np.frombuffer(data, "<f4", count, offset)))
                offset += 4 * count
                continue
            values = struct.unpack_from(f"<{count}{self._id}{count}f", data, offset)
            offset += count * entry_size + 4 - len(padding)
            (bound,) = _BOUND.unpack(padding + data[offset - 4 + len(padding) : offset])
            rows.append(Candidates(dict(zip(values[:count], values[count:], strict=True)), bound))
        return rows


def encode_payloads(payloads: list[bytes]) -> bytes:
    """Under the paper's protocols, the positions' sizes come first, and then their bytes."""
    return b"".join([struct.pack(f"<{len(payloads)}I", *map(len, payloads)), *payloads])


def decode_payloads(data: bytes, count: int) -> list[bytes]:
    ends = np.cumsum([4 * count, *struct.unpack_from(f"<{count}I", data)]).tolist()
    return [data[start:end] for start, end in pairwise(ends)]
