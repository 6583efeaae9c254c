"""Describes the ensemble's symbols to llguidance, and compiles grammars for them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from specfed_mpi.errors import InputError
from specfed_mpi.models.text.decoding import Decoder
from specfed_mpi.models.text.spelling import END, SYMBOLS, continuation_backend

_KEPT_GRAMMARS = 64
_LOOK_AHEAD = 512  # bytes


def _control(symbol: int) -> bytes:
    """llguidance takes a token that starts with byte 255 for one that matches no text."""
    return b"\xff<%d>" % symbol


class _Symbols:
    """Has the attributes that llguidance reads from a tokenizer."""

    bos_token_id = None

    def __init__(self, lexicon: Lexicon) -> None:
        self.tokens, self.eos_token_id, self._lexicon = lexicon.spellings(), lexicon.end, lexicon

    def __call__(self, text: bytes) -> list[int]:
        """Only the first token of forced text is used, so a long text is not split to its end."""
        return self._lexicon.split(text[:_LOOK_AHEAD].decode(errors="ignore").encode())


class Lexicon(ABC):
    """Builds its tables on first use, so that a run without constraints pays nothing."""

    def __init__(self, ids: NDArray[np.int64], ends: Collection[int], end: int) -> None:
        """`ids` names the V symbols. `end` is the one of `ends` that closes a complete text."""
        self.ids, self.ends, self.end = ids, sorted(ends), end
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    @abstractmethod
    def spellings(self) -> list[bytes]:
        """Returns the bytes of each id up to the highest."""

    @abstractmethod
    def split(self, text: bytes) -> list[int]:
        """Returns the usual symbols of a text, or none if they would spell another text."""

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(_Symbols(self)), eos_token=self.ends)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)  # A verbose error quotes the output.
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)

    def matcher(self, grammar: str) -> LLMatcher:
        """Returns a new matcher at the start of a text. A bad grammar's is in its error state."""
        return self._compiled(grammar).deep_copy()

    @cached_property
    def mask_size(self) -> int:
        """A mask has a bit for each id, in whole 32-bit words, and so this many bytes."""
        return (int(self.ids[-1]) // 32 + 1) * 4

    def unpacked(self, masks: list[bytes], ids: torch.Tensor) -> torch.Tensor:
        """Returns which symbols are allowed, as [masks, V]. `ids` [V] gives the device."""
        packed = np.frombuffer(bytearray().join(masks), np.uint8).reshape(len(masks), -1)
        if ids.is_cpu:
            bits = torch.from_numpy(np.unpackbits(packed, 1, bitorder="little").view(bool))
        else:
            bits = bits_on_device(torch.from_numpy(packed).to(ids.device, non_blocking=True))
        return bits[:, : len(ids)] if self.ids[-1] < len(ids) else bits.index_select(1, ids)


def bits_on_device(packed: torch.Tensor) -> torch.Tensor:
    """Turns bytes [masks, N] into their bits [masks, 8 N]. Packed masks reach a GPU sooner."""
    places = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (packed[:, :, None] >> places).bitwise_and_(1).flatten(1).view(torch.bool)


class ByteLexicon(Lexicon):
    def __init__(self, alphabet: Collection[int]) -> None:
        """Every worker can read the bytes of `alphabet`."""
        super().__init__(np.arange(SYMBOLS), [END], END)
        self._alphabet = set(alphabet) - {END}

    def spellings(self) -> list[bytes]:
        return [bytes([n]) if n in self._alphabet else _control(n) for n in range(SYMBOLS)]

    def split(self, text: bytes) -> list[int]:
        return list(text) if self._alphabet.issuperset(text) else []


class TokenLexicon(Lexicon):
    """Every token but an end token is text, so a grammar spells <think> as it does on bytes."""

    def __init__(self, tokenizer: Any, ids: NDArray[np.int64], ends: Collection[int]) -> None:
        usual = tokenizer.eos_token_id
        super().__init__(ids, ends, usual if usual in ends else min(ends, default=-1))
        self._source = tokenizer

    @cached_property
    def _backend(self) -> Any:
        return continuation_backend(json.loads(self._source.backend_tokenizer.to_str()))

    @cached_property
    def _spellings(self) -> list[bytes]:
        if not self.ends:
            raise InputError("Constrained output needs a model that has an end token.")
        decoder, ends = Decoder(self._source), set(self.ends)
        tokens = [token for token in self.ids.tolist() if token not in ends]
        sample = self._source.encode("a b a", add_special_tokens=False)
        if not self._source.is_fast or "".join(decoder.pieces(sample)) != decoder(sample):
            raise InputError(
                "Constrained output needs a tokenizer.json whose tokens each have a fixed text."
            )
        spellings = list(map(_control, range(self.ids[-1] + 1)))
        for token, text in zip(tokens, decoder.spellings(tokens), strict=True):
            spellings[token] = text or _control(token)
        return spellings

    def spellings(self) -> list[bytes]:
        return self._spellings

    def split(self, text: bytes) -> list[int]:
        known = self._spellings
        tokens = self._backend.encode(text.decode(errors="replace"), add_special_tokens=False).ids
        spelled = b"".join(known[t] if t < len(known) else _control(t) for t in tokens)
        return list(tokens) if spelled == text else []
