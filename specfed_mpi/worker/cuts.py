"""Computes a model's distribution over the next byte, as docs/tokenizers.md defines it.

A cut is a place in the text where a token may end. It costs a row of the model, so it sleeps until
its weight matters.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specfed_mpi.jit import kernel
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.text.spelling import END, SYMBOLS, Speller

# A sleeper wakes when its weight passes a share of the awake cuts' total. The first share holds at
# its offset. The second holds at later bytes, where little of its weight is likely to be left.
THRESHOLD, LATE_THRESHOLD = 0.01, 1.0

Row = NDArray[np.float32]  # It has the next token's probabilities, in `Speller.order`.
# A key has the number of bytes since a cut, then its last token if inside a character, or else -1.
Key = tuple[int, int]
Masses = NDArray[np.float64]  # It has each next symbol's weight, as [SYMBOLS].
RowOf = Callable[[Tokens], Row | None]


class Cut(NamedTuple):
    context: Tokens  # These tokens spell the text before the cut.
    weight: float
    since: bytes  # This text follows the cut.
    lead: float = 0.0  # A sleeper has the context of its largest offer, which was this large.
    row: Row | None = None  # Only an awake cut has a row.


@dataclass(slots=True)
class Reading:
    """These are the cuts after a text. Weights are relative to the total one byte earlier."""

    text: bytes
    awake: list[Cut]
    sleepers: dict[Key, Cut]
    masses: Masses = field(default_factory=lambda: np.zeros(SYMBOLS))
    total: float = 0.0  # Under a grammar, this counts only the symbols that it allows.
    late: list[Cut] = field(default_factory=list)  # The last byte woke these earlier cuts.
    unrun: list[Cut] = field(default_factory=list)  # These woke here, but have no rows yet.
    is_exact: bool = True  # No row has been missing so far.
    has_bad_row: bool = False  # The model gave NaN for a cut that was woken here or earlier.

    @property
    def usable_masses(self) -> Masses:
        return self.masses * np.nan if self.has_bad_row else self.masses


def _valid_next() -> dict[bytes, list[int]]:
    """Returns the symbols that UTF-8 allows next, by the bytes of an unfinished character.

    The key `*` stands for any unfinished character that has no key of its own.
    """
    narrow = {0xE0: (0xA0, 0xC0), 0xED: (0x80, 0xA0), 0xF0: (0x90, 0xC0), 0xF4: (0x80, 0x90)}
    valid = {bytes([first]): list(range(*limits)) for first, limits in narrow.items()}
    return valid | {b"": [*range(0x80), *range(0xC2, 0xF5), END], b"*": list(range(0x80, 0xC0))}


@kernel(reorder_sums=True)
def _add_sums(
    masses: Masses, shares: Row, places: NDArray[np.int64], starts: NDArray[np.int64], weight: float
) -> None:
    for run in range(len(starts)):
        part = shares[starts[run] : starts[run + 1] if run + 1 < len(starts) else len(shares)]
        total = 0.0
        for index in range(len(part)):
            total += part[index]
        masses[places[run]] += weight * total


class Cutter:
    def __init__(self, speller: Speller, alphabet: frozenset[int]) -> None:
        """Every worker can read the bytes of `alphabet`."""
        self._speller, readable = speller, {*alphabet, END}
        # This stands in for a row of NaN, so that the text after it can still be read through.
        self.bad_row = np.full(len(speller.order), 1 / len(speller.order), np.float32)
        self._masks: dict[bytes, Masses] = {
            key: np.array(
                [symbol in readable and symbol in valid for symbol in range(SYMBOLS)], float
            )
            for key, valid in _valid_next().items()
        }

    def prepare(self) -> None:
        """Compiles the kernel, which must not count against the rounds."""
        self.first(lambda _: np.ones(len(self._speller.order), np.float32))

    def mask(self, text: bytes) -> Masses:
        """Returns 1 for each symbol that keeps the text valid UTF-8, and 0 for the others."""
        if text[-1:] < b"\x80":
            return self._masks[b""]
        for back, byte in enumerate(text[:-4:-1], 1):
            if byte >= 0xC0 and back < 2 + (byte >= 0xE0) + (byte >= 0xF0):
                return self._masks.get(text[-back:], self._masks[b"*"])
            if not 0x80 <= byte < 0xC0:
                break
        return self._masks[b""]

    def _spread(self, cut: Cut, since: bytes, masses: Masses) -> bool:
        """Shares the cut's weight among the next bytes, and says whether any token goes on."""
        span = self._speller.span(since)
        if cut.row is None or not len(span.starts):
            return False
        first, end = span.exact.stop, span.end
        _add_sums(masses, cut.row[first:end], span.next_bytes, span.starts, cut.weight)
        return True

    def _offer(self, cut: Cut, length: int, reading: Reading) -> None:
        """Offers weight to the cut that lies `length` bytes later, if those bytes are a token."""
        assert cut.row is not None
        for column in self._speller.span(cut.since[:length]).exact:
            offer, since = cut.weight * float(cut.row[column]), cut.since[length:]
            token, before = int(self._speller.order[column]), len(reading.text) - len(since)
            # Inside a character, the last token decides which characters can follow.
            is_whole = self.mask(reading.text[max(before - 3, 0) : before])[END]
            key = len(since), -1 if is_whole else token
            context, weight, _, lead, _ = reading.sleepers.get(key) or Cut((), 0.0, since, -1.0)
            if offer > lead:
                context, lead = (*cut.context, token), offer
            reading.sleepers[key] = Cut(context, weight + offer, since, lead)

    def _wake(
        self, reading: Reading, prompt: Tokens, row_of: RowOf, allowed: Masses | None
    ) -> None:
        """A sleeper competes only with the `allowed` symbols, which may all need it to wake."""
        valid, masses = self.mask(reading.text), reading.masses
        mask = valid if allowed is None else valid * allowed
        reading.total = float(masses @ mask)
        while due := [
            cut
            for cut in reading.sleepers.values()
            if cut.weight > (LATE_THRESHOLD if cut.since else THRESHOLD) * reading.total
        ]:
            cut = max(due, key=lambda cut: cut.weight)
            reading.sleepers = {
                k: s for k, s in reading.sleepers.items() if k[0] <= len(cut.since) and s is not cut
            }
            context = self._speller.corrected(prompt, cut.context)
            cut = Cut(context, cut.weight, cut.since, row=row_of(context))
            if cut.row is None:
                reading.unrun.append(cut)
                reading.is_exact = False
                continue
            reading.has_bad_row |= cut.row is self.bad_row
            for length in range(1, len(cut.since) + 1):
                self._offer(cut, length, reading)
            reading.late += [cut] if cut.since else []
            if self._spread(cut, cut.since, masses):
                reading.awake.append(cut)
                reading.total = float(masses @ mask)
        masses *= valid

    def first(self, row_of: RowOf, allowed: Masses | None = None) -> Reading:
        self._wake(reading := Reading(b"", [], {(0, -1): Cut((), 1.0, b"")}), (), row_of, allowed)
        return reading

    def after(
        self, before: Reading, byte: int, prompt: Tokens, row_of: RowOf, allowed: Masses | None
    ) -> Reading:
        added, scale = bytes([byte]), 1 / (before.total or 1)
        sleepers = {
            (n + 1, token): Cut(
                cut.context, cut.weight * scale, cut.since + added, cut.lead * scale
            )
            for (n, token), cut in before.sleepers.items()
        }
        reading = Reading(before.text + added, [], sleepers, is_exact=before.is_exact)
        reading.has_bad_row = before.has_bad_row
        for context, weight, since, _, row in before.awake:
            cut = Cut(context, weight * scale, since + added, 0.0, row)
            self._offer(cut, len(cut.since), reading)
            if self._spread(cut, cut.since, reading.masses):
                reading.awake.append(cut)
        self._wake(reading, prompt, row_of, allowed)
        return reading

    def in_hindsight(self, before: Reading, after: Reading) -> Masses:
        """Returns the masses before a scored byte, with those of the sleepers that it woke."""
        masses = before.usable_masses / before.total
        for cut in after.late:
            masses *= np.nan if cut.row is self.bad_row else 1.0
            self._spread(cut, cut.since[:-1], masses)
        return masses * self.mask(before.text)
