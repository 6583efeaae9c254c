"""One sequence as a model reads it in bytes: what is known, and which rows it takes to go on."""

from collections import Counter
from typing import NamedTuple

from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.text.spelling import Speller
from specfed_mpi.worker.cuts import Cutter, Reading, Row

_LOOK_BACK = 32  # bytes before a cut that bear on how the tokenizer splits what follows
_WORD_BYTES = 4  # from which a token that is new is expected to compete with longer ones

Wishes = dict[Tokens, bytes]  # contexts to be run, with the text that each spells


class SideCuts:
    """Learns which tokens wake a cut inside a longer one, to run those in the same pass."""

    def __init__(self, speller: Speller) -> None:
        self._speller, self._balance = speller, Counter[int]()

    def observe(self, reading: Reading) -> None:
        if sleeper := reading.sleepers.get((0, -1)):
            self._balance[sleeper.context[-1]] -= 1
        elif reading.text and reading.awake and not reading.awake[-1].since:
            self._balance[reading.awake[-1].context[-1]] += 2  # a miss costs more than a row

    def within(self, token: int) -> list[int]:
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
    def __init__(self, tools: Tools, prompt: Tokens, given: bytes) -> None:
        """given: bytes that the text is made to start with."""
        self._tools, self.prompt, self.given = tools, prompt, given
        self.rows: dict[Tokens, tuple[bytes, Row]] = {}  # by context, with the text that it spells
        self.readings: dict[bytes, Reading] = {}  # exact ones, by their text
        self.base = 0  # the length of the shortest of those

    def _row_of(self, context: Tokens) -> Row | None:
        return self.rows[context][1] if context in self.rows else None

    def after(self, before: Reading, byte: int) -> Reading:
        if known := before.is_exact and self.readings.get(before.text + bytes([byte])):
            return known
        return self._kept(self._tools.cutter.after(before, byte, self.prompt, self._row_of))

    def _kept(self, reading: Reading) -> Reading:
        if reading.is_exact:
            self.readings[reading.text] = reading
            self._tools.side_cuts.observe(reading)
        return reading

    def advance(self, text: bytes, wishes: Wishes | None = None) -> int:
        """Reads as far as the rows allow, and returns that length; -1 before the prompt is run.

        wishes: is given the rows that the rest is likely to take.
        """
        first = self.readings.get(text[: self.base])
        reading = first or self._kept(self._tools.cutter.first(self._row_of))
        reached, own = -1, None
        while True:
            reached = len(reading.text) if reading.is_exact else reached
            if not reading.is_exact and wishes is None:
                break
            for cut in reading.unrun:
                assert wishes is not None
                offset = len(reading.text) - len(cut.since)
                wishes[cut.context] = text[:offset]
                if own is None:
                    start = max(offset - _LOOK_BACK, 0)
                    own = {start + n: t for n, t in self._tools.speller.split(text[start:]).items()}
                if offset in own:
                    self._wish_along(cut.context, offset, text, own, wishes)
                    return reached
            if len(reading.text) == len(text) or not reading.total:
                break
            reading = self.after(reading, text[len(reading.text)])
        return reached

    def _wish_along(
        self, context: Tokens, offset: int, text: bytes, own: dict[int, int], wishes: Wishes
    ) -> None:
        """The cuts after each of the tokenizer's own tokens, and the likely ones inside them."""
        speller = self._tools.speller
        while (token := own.get(offset)) is not None:
            for each in (*self._tools.side_cuts.within(token), token):
                longer = speller.corrected(self.prompt, (*context, each))
                end = offset + len(speller.bytes_of[each])
                if longer not in self.rows:
                    wishes[longer] = text[:end]
            context, offset = longer, end

    def settle(self, text: bytes) -> list[Tokens]:
        """Forgets what cannot follow a text that has been read. Returns the contexts in use."""
        reading, self.base = self.readings[text], len(text)
        self.readings = {own: one for own, one in self.readings.items() if own.startswith(text)}
        awake = {cut.context for cut in reading.awake}
        earliest = len(text) - max((since for since, _ in reading.sleepers), default=0)
        self.rows = {
            context: (own, row)
            for context, (own, row) in self.rows.items()
            if context in awake or (len(own) >= earliest and own[: len(text)] == text[: len(own)])
        }
        return [*self.rows, *(cut.context for cut in reading.sleepers.values())]
