"""The bytes of every message. All numbers are little-endian."""

import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specfed_mpi.protocols.types import Candidates, SamplingParams, id_type

_HEAD = struct.Struct("<B?HII")  # operation, starts afresh, slots, sizes of the next two parts
_COVER, _BOUND = struct.Struct("4B"), struct.Struct("<f")
_LONG = 255  # in a count's one byte: four more follow
_WHOLE = 254  # in its place: four bytes of length, then every value


class Operation(IntEnum):
    """A request's first byte."""

    CALL = 0  # set-up, pickled
    SCORE = 1
    ASK_AGAIN = 2  # for the protocol's own values
    LOOK_UP = 3  # for log-probabilities
    READ = 4  # given texts, right after their prompts
    STOP = 5


class Admission(NamedTuple):
    slot: int
    workers: int  # bit i is set for worker i
    params: SamplingParams
    sample: int
    prompt: Sequence[int]


class Entry(NamedTuple):
    """One path through a sequence's tree of guesses."""

    slot: int
    workers: int
    committed: int  # how many of the tokens are newly committed; the rest are guessed
    wanted: int  # positions to score, ending with the one after the last token
    tokens: list[int]


class Question(NamedTuple):
    """About the position after some committed tokens."""

    slot: int
    workers: int
    position: int
    width: int
    tokens: list[int]


@dataclass
class Message:
    operation: Operation = Operation.SCORE
    released: list[int] = field(default_factory=list)
    admitted: list[Admission] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    starts_afresh: bool = False  # all sequences go, and all that the caches hold


class Cover(NamedTuple):
    """On bytes, what a worker's answers to an entry are about.

    One pass may not reach all that was wanted. And it shows how the worker itself would go on.
    """

    answered: int  # of the wanted positions
    fork: int  # the one of these where its own way starts
    known: int  # answers that follow, along that way
    way: list[tuple[int, int]]  # each byte, with its level of evidence


def encode_covers(covers: list[Cover]) -> bytes:
    return b"".join(_COVER.pack(*sizes, len(way)) + bytes(chain(*way)) for *sizes, way in covers)


def decode_covers(data: memoryview, count: int) -> tuple[list[Cover], memoryview]:
    """And the rest of the data."""
    covers, offset = [], 0
    for _ in range(count):
        answered, fork, known, length = _COVER.unpack_from(data, offset)
        offset += _COVER.size + 2 * length
        way = data[offset - 2 * length : offset]
        covers.append(Cover(answered, fork, known, list(zip(way[::2], way[1::2], strict=True))))
    return covers, data[offset:]


class Wire:
    def __init__(self, workers: int, id_limit: int) -> None:
        self._mask_size = -(-workers // 8)
        # On bytes a token takes several answers, so ids are 8 bits, and bounds their top 16.
        self._is_short = id_limit == 2**8
        self._id_type = np.dtype("u1") if self._is_short else id_type(id_limit)
        self._id = self._id_type.char

    def _encode_records(self, records: Sequence[Any], fields: str) -> bytes:
        """Records that start with a slot and a mask, and end with tokens."""
        size, head = self._mask_size, f"<H{self._mask_size}s{fields}I"
        return b"".join(
            [
                struct.pack(
                    f"{head}{len(tokens)}{self._id}",
                    *(slot, mask.to_bytes(size, "little"), *rest, len(tokens), *tokens),
                )
                for slot, mask, *rest, tokens in records
            ]
        )

    def _decode_records(self, data: memoryview, fields: str, kind: Any) -> list[Any]:
        head, offset, records = struct.Struct(f"<H{self._mask_size}s{fields}I"), 0, []
        while offset < len(data):
            slot, mask, *rest, count = head.unpack_from(data, offset)
            tokens = struct.unpack_from(f"<{count}{self._id}", data, offset + head.size)
            offset += head.size + count * self._id_type.itemsize
            records.append(kind(slot, int.from_bytes(mask, "little"), *rest, list(tokens)))
        return records

    def encode(self, message: Message) -> bytes:
        # Pickle writes an object once, so the samples of a prompt share its tokens and terms.
        admitted = pickle.dumps(list(map(tuple, message.admitted))) if message.admitted else b""
        released = struct.pack(f"<{len(message.released)}H", *message.released)
        questions = self._encode_records(message.questions, "II")
        sizes = len(message.released), len(admitted), len(questions)
        head = _HEAD.pack(message.operation, message.starts_afresh, *sizes)
        return head + released + admitted + questions + self._encode_records(message.entries, "IH")

    def decode(self, data: memoryview) -> Message:
        operation, starts_afresh, slots, *sizes = _HEAD.unpack_from(data)
        ends = accumulate([2 * slots, *sizes, len(data)], initial=_HEAD.size)
        released, admitted, questions, entries = (data[start:end] for start, end in pairwise(ends))
        return Message(
            Operation(operation),
            list(struct.unpack(f"<{slots}H", released)),
            list(map(Admission._make, pickle.loads(admitted))) if admitted else [],
            self._decode_records(entries, "IH", Entry),
            self._decode_records(questions, "II", Question),
            starts_afresh,
        )

    def encode_best(
        self, scores: NDArray[np.float32], tokens: NDArray[Any], counts: NDArray[np.int64]
    ) -> list[bytes]:
        """Per row: its count, that many ids and scores, and the next score, which is the bound."""
        ids, values = tokens.astype(self._id_type), np.ascontiguousarray(scores, "<f4")
        bounds = values[np.arange(len(counts)), counts]
        if self._is_short:  # rounded up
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

    def decode_candidates(self, data: memoryview) -> list[Candidates]:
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
    """The paper's protocols: each position's size, then each position's bytes."""
    return b"".join([struct.pack(f"<{len(payloads)}I", *map(len, payloads)), *payloads])


def decode_payloads(data: memoryview, count: int) -> list[memoryview]:
    ends = np.cumsum([4 * count, *struct.unpack_from(f"<{count}I", data)]).tolist()
    return [data[start:end] for start, end in pairwise(ends)]
