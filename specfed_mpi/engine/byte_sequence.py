"""A sample that is written in bytes, and measured in tokens."""

import codecs

from specfed_mpi.engine.request import Request
from specfed_mpi.engine.sequence import Output, Position, Sequence
from specfed_mpi.models.text.spelling import END, Speller

SLACK = 8  # tokens that a context may have beyond the tokenizer's own, or that a byte may add
_RECOUNT_BYTES, _RECOUNT_SHARE = 32, 8  # between counts: this many, or an eighth of the text
_BYTES_PER_TOKEN = 4
LONGEST_PATH = 200  # guessed bytes, as a worker's cover counts their positions in one byte


class ByteSequence(Sequence):
    def __init__(self, request: Request, sample: int, spellers: list[Speller]) -> None:
        """spellers: by worker. Those with one tokenizer have the same object."""
        super().__init__(request, sample, {END})
        self._first, self._text = spellers[0], ""
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._limits = {self._first: request.max_new_tokens}  # in each one's own tokens
        for worker, room in request.rooms.items():
            self._limits[spellers[worker]] = min(room, self._limits.get(spellers[worker], room))
        self._given = max((len(text.encode()) for text in request.given.values()), default=0)
        self.held = self._given + SLACK
        self.limit = max(request.rooms.values(), default=0) + self.held
        self._next_count = 1
        self._end: int | None = None  # of the text, once it is too long

    @property
    def reach(self) -> int:
        left = self.request.max_new_tokens + 1 - self.counted
        return min(super().reach, left * _BYTES_PER_TOKEN, LONGEST_PATH)

    def _may_merge(self, speller: Speller, offsets: list[tuple[int, int]]) -> bool:
        """Whether the text ends inside a longer token than one of these, as " Pari" does."""
        rests = (self._text[start:].encode() for start, _ in offsets[-SLACK:])
        return any(len(speller.span(rest).next_bytes) for rest in rests)

    def _count(self) -> None:
        """The text ends before the first token that is one too many for any tokenizer."""
        spare, most = [], 0
        for speller, limit in self._limits.items():
            offsets = speller.encode(self._text).offsets
            if len(offsets) > limit and not self._may_merge(speller, offsets[:limit]):
                self.finish_reason = "length"
                self._end = min(
                    offsets[limit][0], len(self._text) if self._end is None else self._end
                )
            if speller is self._first:
                self.counted = max(self.counted, min(len(offsets), limit))
            spare.append(limit - len(offsets) - SLACK)
            most = max(most, len(offsets))
        self.held = self._given + most + SLACK
        length = len(self.tokens)
        self._next_count = length + min(*spare, max(_RECOUNT_BYTES, length // _RECOUNT_SHARE))

    def _write(self, position: Position) -> None:
        self.positions.append(position)
        self.held += 1
        if position.symbol == END:
            self.finish_reason = "stop"
        elif character := self._decoder.decode(bytes([position.symbol])):
            self._text += character
            if len(self.tokens) >= self._next_count:
                self._count()
            if self._text.endswith(tuple(self.request.stops)) and not self.finish_reason:
                self.finish_reason = "stop"
        self.held, position.text_end = min(self.held, self.limit - 1), len(self._text)
        if self.finish_reason:
            self.counted = len(self.output().token_ids)

    def output(self) -> Output:
        text, positions = self._text[: self._end], self.positions
        token_ids = self._first.encode(text).ids
        if self.finish_reason != "stop":
            return Output(text, token_ids, positions[: len(text.encode())])
        if self.tokens[-1] == END:
            return Output(text, token_ids + sorted(self._first.end_tokens)[:1], positions)
        stop = max(len(stop) for stop in self.request.stops if text.endswith(stop))
        return Output(text[:-stop], token_ids, positions)
