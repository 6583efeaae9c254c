"""Holds what one model knows of one sequence's bytes, and finds the rows that it needs next."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from specfed_mpi.grammars.guide import Guide
from specfed_mpi.models.passes.cache import Tokens, common_length
from specfed_mpi.models.text.spelling import Speller
from specfed_mpi.worker.cuts import Cut, Cutter, Masses, Reading, Row

_LOOK_BACK = 32  # This many bytes before a cut bear on how the tokenizer splits what follows.
_WORD_BYTES = 4  # A new token of this many bytes is expected to compete with longer ones.
_KEPT_TOKENS = 64  # Trimming leaves this many shared tokens, far more than corrections change.
_TRIMMED_TOKENS = 32  # Trimming waits until it can take this many tokens at once.

Wishes = dict[Tokens, bytes]  # These contexts are to be run. Each has the text that it spells.


class SideCuts:
    """Learns which tokens wake a cut inside a longer token, so that one pass can run both."""

    def __init__(self, speller: Speller) -> None:
        self._speller, self._balance = speller, Counter[int]()

    def observe(self, reading: Reading) -> None:
        """A cut that woke counts double, since a further pass costs more than a wasted row."""
        if sleeper := reading.sleepers.get((0, -1)):
            self._balance[sleeper.context[-1]] -= 1
        elif reading.text and reading.awake and not reading.awake[-1].since:
            self._balance[reading.awake[-1].context[-1]] += 2

    def within(self, token: int) -> list[int]:
        """Returns the shorter tokens that start this one and are likely to wake a cut."""
        speller, text = self._speller, self._speller.bytes_of[token]
        return [
            shorter
            for length in range(1, len(text))
            for column in speller.span(text[:length]).exact
            if self._balance[shorter := int(speller.order[column])] + (length >= _WORD_BYTES) > 0
        ]


class Tools(NamedTuple):
    speller: Speller
    cutter: Cutter
    side_cuts: SideCuts


class ByteText:
    """Texts and contexts here hold only the end of the sequence, so each byte costs the same.

    `trim` takes away the start that they all share.
    """

    def __init__(self, tools: Tools, prompt: Tokens, given: bytes, guide: Guide | None) -> None:
        """The model is made to write the `given` bytes before the output starts."""
        self._tools, self._guide = tools, guide
        self._trimmed_output = b""
        self.prefix = prompt  # These tokens precede every context: the prompt, then trimmed ones.
        self.committed = given
        self.origin = len(given)  # The output starts at this offset, which trimming makes negative.
        self.rows: dict[Tokens, tuple[bytes, Row]] = {}  # Each context has its text and its row.
        self.readings: dict[bytes, Reading] = {}  # Only exact readings are kept, by their text.
        self.settled = 0  # The shortest of those texts has this length.

    def _row_of(self, context: Tokens) -> Row | None:
        return self.rows[context][1] if context in self.rows else None

    def output(self, text: bytes) -> Tokens:
        """Returns the whole output that ends as a text does, if a grammar needs it."""
        return tuple(self._trimmed_output + text[max(self.origin, 0) :]) if self._guide else ()

    def _allowed_after(self, text: bytes) -> Masses | None:
        if (
            self._guide
            and len(text) >= self.origin
            and (mask := self._guide.mask(self.output(text)))
        ):
            return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").astype(float)
        return None

    def after(self, before: Reading, byte: int) -> Reading:
        text = before.text + bytes([byte])
        if known := before.is_exact and self.readings.get(text):
            return known
        cutter, allowed = self._tools.cutter, self._allowed_after(text)
        return self._kept(cutter.after(before, byte, self.prefix, self._row_of, allowed))

    def _kept(self, reading: Reading) -> Reading:
        if reading.is_exact:
            self.readings[reading.text] = reading
            self._tools.side_cuts.observe(reading)
        return reading

    def advance(self, text: bytes, wishes: Wishes | None = None) -> int:
        """Reads as far as the rows allow, and returns that length, or -1 until the prompt is run.

        The contexts that the rest of the text is likely to need are added to `wishes`.
        """
        reading = self.readings.get(text[: self.settled]) or self._kept(
            self._tools.cutter.first(self._row_of, self._allowed_after(b""))
        )
        length, token_at = -1, None
        while True:
            length = len(reading.text) if reading.is_exact else length
            if not reading.is_exact and wishes is None:
                break
            for cut in reading.unrun:
                assert wishes is not None
                offset = len(reading.text) - len(cut.since)
                wishes[cut.context] = text[:offset]
                if token_at is None:
                    start = max(offset - _LOOK_BACK, 0)
                    split = self._tools.speller.split(text[start:])
                    token_at = {start + at: token for at, token in split.items()}
                if offset in token_at:
                    self._wish_along(cut.context, offset, text, token_at, wishes)
                    return length
            if len(reading.text) == len(text) or not reading.total:
                break
            reading = self.after(reading, text[len(reading.text)])
        return length

    def _wish_along(
        self, context: Tokens, offset: int, text: bytes, token_at: dict[int, int], wishes: Wishes
    ) -> None:
        """Wishes for the cut after each of the tokenizer's tokens, and the likely ones inside."""
        speller = self._tools.speller
        while (token := token_at.get(offset)) is not None:
            for each in (*self._tools.side_cuts.within(token), token):
                longer = speller.corrected(self.prefix, (*context, each))
                end = offset + len(speller.bytes_of[each])
                if longer not in self.rows:
                    wishes[longer] = text[:end]
            context, offset = longer, end

    def settle(self, text: bytes) -> list[Tokens]:
        """Forgets what cannot follow a text that has been read. Returns the contexts in use."""
        reading, self.settled = self.readings[text], len(text)
        self.readings = {key: one for key, one in self.readings.items() if key.startswith(text)}
        awake = {cut.context for cut in reading.awake}
        earliest = len(text) - max((since for since, _ in reading.sleepers), default=0)
        self.rows = {
            context: (spelled, row)
            for context, (spelled, row) in self.rows.items()
            if context in awake
            or (len(spelled) >= earliest and spelled[: len(text)] == text[: len(spelled)])
        }
        return [*self.rows, *(cut.context for cut in reading.sleepers.values())]

    def trim(self) -> None:
        """Takes the shared start off all texts and contexts, if it has grown long.

        Any text, context or reading that the caller got earlier is then out of date.
        """
        enough = _KEPT_TOKENS + _TRIMMED_TOKENS
        if min(map(len, self.rows), default=0) < enough:
            return
        spelled = {context: len(text) for context, (text, _) in self.rows.items()}
        for reading in self.readings.values():
            for cut in (*reading.awake, *reading.sleepers.values()):
                spelled[cut.context] = len(reading.text) - len(cut.since)
        first, last = min(spelled), max(spelled)  # What these two share, all the contexts share.
        if (shared := common_length(first, last)) >= enough:
            earliest = min(self.settled, *spelled.values())
            self._drop(first[: shared - _KEPT_TOKENS], max(earliest - _LOOK_BACK, 0))

    def _drop(self, tokens: Tokens, length: int) -> None:
        """Moves `tokens` from each context to the prefix, and forgets `length` bytes of text."""

        def shortened(cut: Cut) -> Cut:
            return cut._replace(context=cut.context[len(tokens) :])

        self._trimmed_output += self.committed[max(self.origin, 0) : length]
        self.prefix, self.committed = self.prefix + tokens, self.committed[length:]
        self.origin, self.settled = self.origin - length, self.settled - length
        self.rows = {
            context[len(tokens) :]: (spelled[length:], row)
            for context, (spelled, row) in self.rows.items()
        }
        self.readings = {
            text[length:]: replace(
                reading,
                text=text[length:],
                awake=list(map(shortened, reading.awake)),
                sleepers={key: shortened(cut) for key, cut in reading.sleepers.items()},
                late=list(map(shortened, reading.late)),
            )
            for text, reading in self.readings.items()
        }
