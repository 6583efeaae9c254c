"""Holds a site's reply to what was asked, and its numbers to what a model can give.

A reply that passes can neither crash the engine nor keep it asking for ever. It can still be a lie.
"""

import math
import struct
from collections.abc import Callable, Collection, Container, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import msgpack

from specfed_mpi.errors import Malformed
from specfed_mpi.models.passes.cache import blocks_for
from specfed_mpi.protocols.types import EVIDENCE_LEVELS, WHOLE, Candidates, SamplingParams
from specfed_mpi.transport.messages import Entry, Message, Question, Topic, WorkerReply
from specfed_mpi.transport.sites import sizes
from specfed_mpi.transport.sites.frames import decode, require
from specfed_mpi.transport.sites.mirror import Mirror
from specfed_mpi.transport.wire import Wire, decode_covers

_REPLIES = msgpack.Decoder(tuple[WorkerReply])
_ROUNDING = 1e-2  # On bytes, a bound is rounded up by nearly this share.
_LARGEST_SCORE = 2.0**43  # A score is a probability over noise, which is at least 2^-42.
_LARGEST_LOG_SCORE = 10 * math.log(_LARGEST_SCORE)  # The temperature is at most 10.
_LEAST_LIKELIHOOD = -1e9
_LONGEST_TEXT = 4096


class ReplyFormat(NamedTuple):
    """Describes the ensemble's tokens or bytes, and how they travel."""

    wire: Wire
    ids: Collection[int]  # A row of logits has a column for each of these.
    members: Container[int]  # The ensemble can write these.
    are_bytes: bool
    cap: int  # A first answer has at most this many entries.


def _decoded[Item](decoder: Callable[[bytes], list[Item]], data: bytes) -> list[Item]:
    try:
        return decoder(data)
    except struct.error, ValueError, MemoryError:
        raise Malformed("a buffer that is cut short") from None


def _answered[Item](asked: list[Item], failed: list[int]) -> list[Item]:
    """Leaves out what the model gave NaN for."""
    if not failed:
        return asked
    gaps = set(failed)
    require(len(gaps) == len(failed) and gaps <= set(range(len(asked))), "gaps out of range")
    return [item for number, item in enumerate(asked) if number not in gaps]


class ReplyChecks:
    def __init__(self, symbols: ReplyFormat, context: int) -> None:
        self._symbols, self._context = symbols, context
        self._first_answer_bytes = sizes.first_answer_bytes(symbols.cap, len(symbols.ids))

    def check(self, data: bytes, message: Message, mirror: Mirror) -> None:
        """Raises `Malformed`. The mirror must have followed the message already."""
        (reply,) = decode(_REPLIES, data)
        self._check_positions(reply, message, mirror)
        self._check_written(reply, message, mirror)
        self._check_answers(reply, message, mirror)
        self._check_prompts(reply, message, mirror)

    def _rows(self, data: bytes, most_bytes: int) -> list[Candidates]:
        require(len(data) <= most_bytes, "more than was asked for")
        return _decoded(self._symbols.wire.decode_candidates, data)

    def _check_covers(self, reply: WorkerReply, entries: list[Entry]) -> list[int]:
        """Returns how many positions the site has answered for each entry."""
        require(len(reply.covers) <= 2**10 * len(entries), "too many guesses")
        covers = _decoded(decode_covers, reply.covers)
        require(len(covers) == len(entries), "the wrong number of paths")
        for (answered, fork, known, way), entry in zip(covers, entries, strict=True):
            starts_at_root = entry.wanted > len(entry.symbols) - entry.committed
            require(starts_at_root <= answered <= entry.wanted, "the wrong number of answers")
            require(fork < max(answered, 1) and known <= len(way), "a guess out of place")
            for symbol, level in way:
                require(symbol in self._symbols.members and level <= EVIDENCE_LEVELS, "a bad guess")
        return [cover.answered + cover.known for cover in covers]

    def _check_positions(self, reply: WorkerReply, message: Message, mirror: Mirror) -> None:
        entries = [entry for entry in message.entries if entry.wanted]
        if self._symbols.are_bytes:
            counts = self._check_covers(reply, entries)
        else:
            require(not reply.covers, "guesses at bytes")
            counts = [entry.wanted for entry in entries]
        slots = [entry.slot for entry, n in zip(entries, counts, strict=True) for _ in range(n)]
        slots = _answered(slots, reply.failed_positions)
        rows = self._rows(reply.positions, len(slots) * self._first_answer_bytes)
        require(len(rows) == len(slots), "the wrong number of answers")
        for row, slot in zip(rows, slots, strict=True):
            self._check_scores(row, mirror[slot].params)

    def _check_written(self, reply: WorkerReply, message: Message, mirror: Mirror) -> None:
        require(len(reply.written) == len(message.writings), "the wrong number of continuations")
        most_passes = max((writing.passes for writing in message.writings), default=0)
        require(0 <= reply.passes <= most_passes, "the wrong number of passes")
        for runs, (_, slot, passes, width, room) in zip(
            reply.written, message.writings, strict=True
        ):
            left = passes * width
            for start, data in runs:
                rows = self._rows(data, left * self._first_answer_bytes)
                left -= len(rows)
                require(rows and left >= 0, "the wrong number of answers")
                require(len(start) + len(rows) <= room + 1, "a continuation that is too long")
                require(all(symbol in self._symbols.members for symbol in start), "a bad guess")
                for row in rows:
                    self._check_scores(row, mirror[slot].params)

    def _check_answers(self, reply: WorkerReply, message: Message, mirror: Mirror) -> None:
        asked: list[tuple[Question, Sequence[int]]] = []  # Each position names some symbols.
        for question in message.questions:
            is_text = question.topic == Topic.GIVEN_TEXT
            each = [(symbol,) for symbol in question.symbols] if is_text else [question.symbols]
            asked += [(question, named) for named in each]
        asked = _answered(asked, reply.failed_answers)
        most = sum(sizes.answer_bytes(one, len(self._symbols.ids)) for one in message.questions)
        rows = self._rows(reply.answers, most)
        require(len(rows) == len(asked), "the wrong number of answers")
        for row, (question, named) in zip(rows, asked, strict=True):
            if question.width == WHOLE:
                self._check_whole(row, question.topic)
                continue
            require(all(symbol in row.scores for symbol in named), "no score for a named token")
            if question.topic == Topic.MORE_SCORES:
                self._check_scores(row, mirror[question.slot].params, is_first=False)
            else:
                self._check_logs(row, question.width)

    def _check_entries(self, row: Candidates, known: Container[int]) -> None:
        require(row.whole is None, "a whole distribution that nobody asked for")
        require(all(symbol in known for symbol in row.scores), "a token outside the vocabulary")
        require(not any(map(math.isnan, (row.bound, *row.scores.values()))), "a score that is NaN")

    def _check_scores(self, row: Candidates, params: SamplingParams, is_first: bool = True) -> None:
        self._check_entries(row, self._symbols.members)
        require(row.scores or not is_first, "an answer with no token")
        scores, sampling = row.scores.values(), params.sampling
        if sampling.is_product or params.grammar:  # These scores are logarithms.
            highest = max(scores, default=0)
            require(highest > -math.inf or not is_first, "an answer with no token")
            bound = 0 if sampling.is_product else row.bound  # A product's may be infinite.
            require(max(highest, bound) <= _LARGEST_LOG_SCORE, "a score that is too large")
            return
        require(min((row.bound, *scores)) >= 0, "a negative score")
        largest = _LARGEST_SCORE if sampling.temperature else 1 + _ROUNDING
        require(max((row.bound, *scores)) <= largest, "a score that is too large")

    def _check_logs(self, row: Candidates, width: int) -> None:
        self._check_entries(row, self._symbols.ids)
        logs, count = row.scores.values(), len(self._symbols.ids)
        require(max((row.bound, *logs)) <= _ROUNDING, "a likelihood above 1")
        require(sum(map(math.exp, logs)) <= 1 + _ROUNDING, "likelihoods that sum to more than 1")
        require(len(logs) >= min(width, count), "too few tokens")
        require(width < count or row.bound == -math.inf, "a bound where no token is left")

    def _check_whole(self, row: Candidates, topic: Topic) -> None:
        require(
            row.whole is not None and len(row.whole) == len(self._symbols.ids), "too few tokens"
        )
        assert row.whole is not None
        require(not np.isnan(row.whole).any(), "a score that is NaN")
        require(row.whole.max() <= _LARGEST_LOG_SCORE, "a score that is too large")
        if topic != Topic.MORE_SCORES:
            total = np.exp(row.whole, dtype=np.float64).sum()
            require(abs(total - 1) <= _ROUNDING, "likelihoods that do not sum to 1")

    def _check_prompts(self, reply: WorkerReply, message: Message, mirror: Mirror) -> None:
        require(len(reply.has_more_pieces) == len(message.prompt_pieces), "pieces out of step")
        for task in message.prompt_pieces:
            has_end = mirror[task.slot].prompt_pieces <= blocks_for(self._context) + 1
            require(has_end, "a prompt that never ends")
        require(len(reply.likelihoods) == len(message.weighings), "likelihoods out of step")
        for log in (log for pair in reply.likelihoods if pair for log in pair):
            require(not math.isnan(log), "a likelihood that is NaN")
            require(log <= _ROUNDING, "a likelihood above 1")
            require(log >= _LEAST_LIKELIHOOD, "a likelihood of 0")
        ids = [search.request_id for search in message.searches]
        require([id_ for id_, _ in reply.found] == ids, "prompts out of step")
        for _, (length, source, error) in reply.found:
            require(error or 0 < length <= self._context, "a prompt's length beyond its context")
            require(len(f"{source}{error}") <= _LONGEST_TEXT, "a name that is too long")
