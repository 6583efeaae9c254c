"""Keeps a sample that is written in bytes within limits that count tokens."""

from specfed_mpi.models.text.decoding import GrowingText
from specfed_mpi.models.text.spelling import END, Speller
from specfed_mpi.sequences.request import Request
from specfed_mpi.sequences.sequence import Generation, Output, Position

SLACK = 8  # A context may have this many tokens beyond the tokenizer's, and a byte may add as many.
# The text is counted again after this many bytes, or after an eighth of its length if that is more.
_RECOUNT_BYTES, _RECOUNT_SHARE = 32, 8
_BYTES_PER_TOKEN = 4
LONGEST_PATH = 200  # A worker's cover counts the positions of guessed bytes in one byte.

Offsets = list[tuple[int, int]]  # Each token starts and ends at these characters of a text.


def _may_merge(speller: Speller, text: str, offsets: Offsets) -> bool:
    """Says whether the text ends inside a longer token than one of these, as " Pari" does."""
    rests = (text[start:].encode() for start, _ in offsets[-SLACK:])
    return any(len(speller.span(rest).next_bytes) for rest in rests)


def _sure_to_fit(speller: Speller, text: str, offsets: Offsets, limit: int) -> int:
    """Returns how many characters stay within `limit` tokens, however the text goes on.

    Later bytes may split the last word anew, at worst into a token for each byte. They leave the
    words before it alone, and add at most SLACK tokens to the text so far.
    """
    if len(offsets) + SLACK <= limit:
        return len(text)
    sure = offsets[limit - SLACK][0] if limit > SLACK else 0
    for count in range(min(len(offsets) - 1, limit), max(limit - SLACK, 0) - 1, -1):
        start = offsets[count][0]
        starts_word = start and text[start] == " " and not text[start - 1].isspace()
        if not count or (starts_word and not _may_merge(speller, text, offsets[:count])):
            fitting = text[start:].encode()[: limit - count].decode(errors="ignore")
            return max(sure, start + len(fitting))
    return sure


class ByteSequence(Generation):
    def __init__(self, request: Request, sample: int, spellers: list[Speller]) -> None:
        """`spellers` has one for each worker. Workers with one tokenizer have the same object."""
        super().__init__(request, sample, {END})
        self._first, self._text = spellers[0], GrowingText(request.stops)
        self._limits = {self._first: request.max_new_tokens}  # Each counts that speller's tokens.
        for worker, room in request.rooms.items():
            self._limits[spellers[worker]] = min(room, self._limits.get(spellers[worker], room))
        self._given = max((len(text.encode()) for text in request.given.values()), default=0)
        self.cached_tokens = self._given + SLACK
        self.token_limit = max(request.rooms.values(), default=0) + self.cached_tokens
        self._next_count = 1
        self._sure = 0  # No limit will cut this many characters.
        self._end: int | None = None  # A text that is too long ends at this character.

    @property
    def guess_room(self) -> int:
        left = self.request.max_new_tokens + 1 - self.output_tokens
        return min(super().guess_room, left * _BYTES_PER_TOKEN, LONGEST_PATH)

    def _count(self) -> None:
        """Ends the text before the first token that is one too many for any tokenizer."""
        text, spare, sure, ends, most = self._text.characters(), [], [], [], 0
        for speller, limit in self._limits.items():
            offsets = speller.encode(text).offsets
            if len(offsets) > limit and not _may_merge(speller, text, offsets[:limit]):
                ends.append(offsets[limit][0])
            if speller is self._first:
                self.output_tokens = max(self.output_tokens, min(len(offsets), limit))
            spare.append(limit - len(offsets) - SLACK)
            sure.append(_sure_to_fit(speller, text, offsets, limit))
            most = max(most, len(offsets))
        if ends:
            self.finish_reason, self._end = "length", min(ends)
        self.cached_tokens, self._sure = self._given + most + SLACK, min(sure)
        length = len(self.symbols)
        self._next_count = length + min(*spare, max(_RECOUNT_BYTES, length // _RECOUNT_SHARE))

    def _end_token(self) -> list[int]:
        return sorted(self._first.end_tokens)[:1] if self.symbols[-1] == END else []

    def _write(self, position: Position) -> None:
        self.positions.append(position)
        self.cached_tokens += 1
        if position.symbol != END and self._text.append(bytes([position.symbol])):
            self._sure = self._text.length  # Until the next count is due, every limit has room.
            if len(self.symbols) >= self._next_count:
                self._count()
        if not self.finish_reason and (position.symbol == END or self._text.stop_at is not None):
            # As on tokens, an end token or a stop string counts only if it is within the limit.
            count = len(self._first.encode(self._text.characters()).ids + self._end_token())
            self.finish_reason = "stop" if count <= self.request.max_new_tokens else "length"
        self.cached_tokens, position.text_end = (
            min(self.cached_tokens, self.token_limit - 1),
            self._text.length,
        )
        if self.finish_reason:
            self.output_tokens = len(self.output().token_ids)

    def take_stable_text(self) -> str:
        """Returns the text that has become final since the last call."""
        return self._text.take_stable(self._sure)

    def output(self) -> Output:
        text, limit = self._text.characters(0, self._end), self.request.max_new_tokens
        # A cut text may be split into more tokens than it had as the start of a longer one.
        while len(encoding := self._first.encode(text)) > limit:
            text = text[: encoding.offsets[limit][0]]
        if self.finish_reason != "stop":
            return Output(text, encoding.ids, self.positions[: len(text.encode())])
        return Output(text[: self._text.stop_at], encoding.ids + self._end_token(), self.positions)
