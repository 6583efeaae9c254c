"""What the workers agree on at each step: a token of one vocabulary, or a byte.

The rest of the engine sees either through `Unit`, and calls both symbols.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from specfed_mpi.drafting.guesser import Symbols
from specfed_mpi.errors import InputError
from specfed_mpi.grammars.guide import Guide
from specfed_mpi.grammars.lexicon import ByteLexicon, Lexicon, TokenLexicon
from specfed_mpi.intake.base import Intake, RunSettings
from specfed_mpi.intake.on_bytes import ByteIntake
from specfed_mpi.intake.on_tokens import TokenIntake
from specfed_mpi.models.card import Card
from specfed_mpi.models.text.decoding import Decoder, Misfits, TextStream
from specfed_mpi.models.text.spelling import END, SYMBOLS, Speller
from specfed_mpi.models.text.vocabulary import Vocabulary
from specfed_mpi.protocols.base import ServerHalf
from specfed_mpi.protocols.constrained import ConstrainedRace
from specfed_mpi.protocols.paper import Speculation
from specfed_mpi.sequences.byte_sequence import LONGEST_PATH, ByteSequence
from specfed_mpi.sequences.request import DRAFT, Request
from specfed_mpi.sequences.sequence import Generation, TokenSequence
from specfed_mpi.settings import Settings
from specfed_mpi.transport.set_up import ReaderConfig
from specfed_mpi.transport.wire import Wire
from specfed_mpi.worker.reader import Reader
from specfed_mpi.worker.readers import reader_for, token_reader

if TYPE_CHECKING:  # A server without a draft is spared this import.
    from specfed_mpi.models.loading import LocalModel

Cards = dict[int, Card]  # Each worker's number gives its card, and `DRAFT` the draft's.
_WAY_BYTES = 16  # A worker's guesses at its own continuation add at most this many bytes.
_BYTE_REACH_SHARE = 0.3  # A token takes several answers on bytes, and most bytes are clear.


class Unit(ABC):
    name: str
    ids: NDArray[np.int64]  # These are the V symbols, in ascending order.
    symbols: Symbols
    lexicon: Lexicon
    wire: Wire
    row_width: int  # A row of a model's logits has at most this many columns.
    is_python_heavy: bool  # Much of a worker's time goes to Python, which one thread runs.
    notes: list[str]

    @abstractmethod
    def protocol(self, settings: Settings) -> ServerHalf: ...

    @abstractmethod
    def intake(self, run: RunSettings) -> Intake: ...

    @abstractmethod
    def reader_config(self, worker: int, sizes: ReaderConfig) -> ReaderConfig:
        """Adds to `sizes` how a worker is to read its model."""

    @abstractmethod
    def draft_reader(self, draft: LocalModel, sizes: ReaderConfig) -> Reader: ...

    @abstractmethod
    def prepare(self) -> None:
        """Builds tables, which must not count against the rounds."""

    @abstractmethod
    def longest_path(self, draft_tokens: int) -> int:
        """The most symbols that may be guessed ahead of the committed ones."""

    @abstractmethod
    def _generation(self, request: Request, sample: int) -> Generation: ...

    def generation(self, request: Request, sample: int) -> Generation:
        sequence = self._generation(request, sample)
        if grammar := request.params.grammar:
            sequence.guide = Guide(self.lexicon, grammar)
        return sequence

    @abstractmethod
    def describe(self, symbol: int) -> dict[str, Any]:
        """Gives a symbol's `token_id` and `bytes`, for a row's log-probabilities."""

    def _race(self, settings: Settings, reach_share: float = 1.0) -> ConstrainedRace:
        assert settings.reach
        reach, uses_triton = max(settings.reach * reach_share, 1.0), settings.gpu_mode != "plain"
        return ConstrainedRace(self.wire, reach, settings.cap, self.ids, uses_triton)


class TokenUnit(Unit):
    name, is_python_heavy = "token", False

    def __init__(self, cards: Cards, vocabulary: Vocabulary) -> None:
        self._cards, self._vocabulary, self.ids = cards, vocabulary, vocabulary.ids
        self.symbols = Symbols(vocabulary.members, 1, 1.0, (1, 2, 3, 4, 5))
        self._decoder = Decoder(cards[0].tokenizer)
        self._misfits = Misfits(cards[0].tokenizer, self.ids)
        self.lexicon = TokenLexicon(cards[0].tokenizer, self.ids, vocabulary.end_tokens)
        self._id_limit = max(card.head_size for model, card in cards.items() if model != DRAFT)
        self.wire, self.row_width, self._translate = Wire(self._id_limit), len(self.ids), None
        if DRAFT in cards:
            self._draft_view, self._translate = vocabulary.draft_view(cards[DRAFT])
        self.notes = []
        if losses := vocabulary.losses:
            self.notes = [
                f"The workers differ in {len(losses)} added tokens, such as {losses[0]!r}, and "
                "none of those is generated. --unit byte keeps them, under --protocol exact."
            ]

    def protocol(self, settings: Settings) -> ServerHalf:
        if settings.is_exact:
            return self._race(settings)
        return Speculation(settings, self.ids, self._misfits)

    def intake(self, run: RunSettings) -> Intake:
        return TokenIntake(
            run, self._cards, self.lexicon, self._vocabulary.members, self._translate
        )

    def reader_config(self, worker: int, sizes: ReaderConfig) -> ReaderConfig:
        skipped = np.delete(np.arange(self._id_limit), self.ids).tolist()
        absent = self._vocabulary.worker_view(worker).absent.tolist()
        sizes = replace(sizes, end_tokens=self.lexicon.ends)
        return replace(sizes, id_limit=self._id_limit, skipped_ids=skipped, absent_columns=absent)

    def draft_reader(self, draft: LocalModel, sizes: ReaderConfig) -> Reader:
        view, translate = self._draft_view, self._translate
        return token_reader(draft, sizes, view, self.lexicon, self._misfits, translate)

    def prepare(self) -> None:
        """Tokens need no tables."""

    def longest_path(self, draft_tokens: int) -> int:
        return draft_tokens

    def _generation(self, request: Request, sample: int) -> Generation:
        text = TextStream(self._decoder, request.stops, request.params.healed)
        return TokenSequence(request, sample, self._vocabulary.end_tokens, text)

    def describe(self, symbol: int) -> dict[str, Any]:
        return {"token_id": symbol, "bytes": list(self._decoder.spelling(symbol))}


class ByteUnit(Unit):
    name, is_python_heavy = "byte", True

    def __init__(self, cards: Cards, notes: list[str]) -> None:
        self._cards, self.notes = cards, notes
        self.ids, self.wire = np.arange(SYMBOLS), Wire(SYMBOLS)
        distinct: dict[int, Speller] = {}  # A text is then counted once for each tokenizer.
        self._spellers = {
            model: distinct.setdefault((speller := Speller(card)).fingerprint, speller)
            for model, card in cards.items()
        }
        self._workers = [speller for model, speller in self._spellers.items() if model != DRAFT]
        self._members = set.intersection(*(speller.alphabet for speller in self._workers)) | {END}
        self.symbols = Symbols(self._members, 4, 0.65, (4, 8, 12, 16, 24))
        self.lexicon = ByteLexicon(self._members)
        self.row_width = max(card.head_size for card in cards.values())

    def protocol(self, settings: Settings) -> ServerHalf:
        return self._race(settings, _BYTE_REACH_SHARE)

    def intake(self, run: RunSettings) -> Intake:
        return ByteIntake(run, self._cards, self.lexicon, self._members, self._spellers)

    def reader_config(self, worker: int, sizes: ReaderConfig) -> ReaderConfig:
        return replace(sizes, id_limit=SYMBOLS, alphabet=frozenset(self._members - {END}))

    def draft_reader(self, draft: LocalModel, sizes: ReaderConfig) -> Reader:
        return reader_for(draft, self.reader_config(DRAFT, sizes))

    def prepare(self) -> None:
        for speller in self._workers:
            speller.prepare()

    def longest_path(self, draft_tokens: int) -> int:
        """The workers' guesses are followed even where nothing is drafted."""
        return min(draft_tokens * self.symbols.per_token + _WAY_BYTES, LONGEST_PATH)

    def _generation(self, request: Request, sample: int) -> Generation:
        return ByteSequence(request, sample, self._workers)

    def describe(self, symbol: int) -> dict[str, Any]:
        return {"token_id": symbol, "bytes": [] if symbol == END else [symbol]}


def choose_unit(settings: Settings, cards: Cards) -> Unit:
    """`--unit auto` takes tokens wherever that loses nothing."""
    if settings.unit == "byte":
        return ByteUnit(cards, [])
    vocabulary = Vocabulary([card for model, card in cards.items() if model != DRAFT])
    if settings.unit == "auto" and settings.is_exact and (vocabulary.conflict or vocabulary.losses):
        reason = vocabulary.conflict or (
            f"The workers differ in added tokens, such as {vocabulary.losses[0]!r}."
        )
        outcome = (
            "So --unit auto takes bytes, which is slower, and gives log-probabilities by byte."
        )
        return ByteUnit(cards, [f"{reason} {outcome}"])
    if vocabulary.conflict:
        flag = "--unit token" if settings.is_exact else f"--protocol {settings.protocol}"
        raise InputError(f"{vocabulary.conflict} {flag} needs one tokenizer for all workers.")
    return TokenUnit(cards, vocabulary)
