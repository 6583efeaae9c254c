"""What the workers agree on: tokens of one vocabulary, or bytes."""

from functools import cached_property
from typing import Any

import numpy as np

from specfed_mpi.engine.byte_sequence import LONGEST_PATH, ByteSequence
from specfed_mpi.engine.request import DRAFT, Request
from specfed_mpi.engine.sequence import Sequence, TokenSequence
from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.models.text.decoding import Decoder, Misfits, TextStream
from specfed_mpi.models.text.spelling import END, SYMBOLS, Speller
from specfed_mpi.models.text.vocabulary import Vocabulary, whole_view
from specfed_mpi.settings import Settings
from specfed_mpi.worker.reader_config import ReaderConfig

Cards = dict[int, Card]  # by worker, then the draft's
_WAY_BYTES = 16


class TokenUnit:
    name, is_bytes = "token", False
    symbols_per_token = 1
    rows_per_symbol = reach_share = 1.0
    ngram_lengths = (1, 2, 3, 4, 5)

    def __init__(self, cards: Cards, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.ids, self.members = vocabulary, vocabulary.ids, vocabulary.members
        self.decoder = Decoder(cards[0].tokenizer)
        self.misfits = Misfits(cards[0].tokenizer, self.ids)
        self.id_limit = max(card.head_size for model, card in cards.items() if model != DRAFT)
        self.row_width = len(self.ids)
        if DRAFT in cards:
            self._draft_view, self.translate = vocabulary.draft_view(cards[DRAFT])
        self.notes = []
        if losses := vocabulary.losses:
            self.notes = [
                f"The workers differ in {len(losses)} added tokens, such as {losses[0]!r}, and "
                "none of those is generated. --unit byte keeps them, under --protocol exact."
            ]

    def reader_config(self, model: int, blocks: int, states: int) -> ReaderConfig:
        if model != DRAFT:
            return ReaderConfig(self._vocabulary.worker_view(model), blocks, states)
        return ReaderConfig(self._draft_view, blocks, states, None, self.translate, self.misfits)

    def prepare(self) -> None:
        """Tokens need no tables."""

    def longest_path(self, draft_tokens: int) -> int:
        return draft_tokens

    def sequence(self, request: Request, sample: int) -> Sequence:
        text = TextStream(self.decoder, request.stops, request.params.healed)
        return TokenSequence(request, sample, self._vocabulary.end_tokens, text)

    def describe(self, symbol: int) -> dict[str, Any]:
        return {"token_id": symbol, "bytes": list(self.decoder.spelling(symbol))}


class ByteUnit:
    name, is_bytes = "byte", True
    symbols_per_token = 4
    rows_per_symbol = 0.65
    reach_share = 0.3  # of --reach: a token takes several answers, and most bytes are clear
    ngram_lengths = (4, 8, 12, 16, 24)
    ids, id_limit = np.arange(SYMBOLS), SYMBOLS

    def __init__(self, cards: Cards) -> None:
        self._cards, self.notes = cards, list[str]()
        distinct: dict[int, Speller] = {}  # so that a text is counted once for each tokenizer
        self.spellers = {
            model: distinct.setdefault((speller := Speller(card)).fingerprint, speller)
            for model, card in cards.items()
        }
        self._workers = [speller for model, speller in self.spellers.items() if model != DRAFT]
        self._alphabet = set.intersection(*(speller.alphabet for speller in self._workers)) - {END}
        self.has_several_tokenizers = len(set(self._workers)) > 1
        self.members = self._alphabet | {END}
        self.row_width = max(card.head_size for card in cards.values())

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self._cards[0].tokenizer)

    def reader_config(self, model: int, blocks: int, states: int) -> ReaderConfig:
        return ReaderConfig(whole_view(self._cards[model]), blocks, states, self._alphabet)

    def prepare(self) -> None:
        for speller in self._workers:
            speller.prepare()

    def longest_path(self, draft_tokens: int) -> int:
        """The workers' own ways are guessed along even where nothing is drafted."""
        return min(draft_tokens * self.symbols_per_token + _WAY_BYTES, LONGEST_PATH)

    def sequence(self, request: Request, sample: int) -> Sequence:
        return ByteSequence(request, sample, self._workers)

    def describe(self, symbol: int) -> dict[str, Any]:
        return {"token_id": symbol, "bytes": [] if symbol == END else [symbol]}


Unit = TokenUnit | ByteUnit


def choose_unit(settings: Settings, cards: Cards) -> Unit:
    """`auto` is tokens wherever that loses nothing."""
    if settings.unit == "byte":
        return ByteUnit(cards)
    vocabulary = Vocabulary([card for model, card in cards.items() if model != DRAFT])
    if settings.unit == "auto" and settings.is_exact and (vocabulary.conflict or vocabulary.losses):
        return ByteUnit(cards)
    if vocabulary.conflict:
        flag = "--unit token" if settings.is_exact else f"--protocol {settings.protocol}"
        raise InputError(f"{vocabulary.conflict} {flag} needs one tokenizer for all workers.")
    return TokenUnit(cards, vocabulary)
