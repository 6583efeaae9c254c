"""Gives the byte unit each token's bytes, and the tokens of a text."""

import json
import re
from bisect import bisect_left, bisect_right
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.models.passes.cache import Tokens

END = 0xFF  # This symbol ends a text, as UTF-8 never has this byte.
SYMBOLS = 256
# Common tokenizers lack some control characters, and the planes of Unicode that hold no script.
_NEEDED_BYTES = {*b"\t\n\r", *range(0x20, 0x7F), *range(0x80, 0xC0), *range(0xC2, 0xF1)}
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_LOOK_BACK = 12  # This many of a context's last tokens are encoded again.
_CORRECTED = 8  # Only this many of them may change.


class Span(NamedTuple):
    """A span holds the tokens that start with a prefix, as places in `Speller.order`."""

    exact: range  # These tokens spell just the prefix.
    end: int
    next_bytes: NDArray[np.int64]
    starts: NDArray[np.int64]  # Each next byte's tokens start this far after `exact`.


def _without_added_space(part: Any) -> Any:
    """Changes a tokenizer's description so that it puts no space before a text."""
    if isinstance(part, list):
        return [_without_added_space(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return {key: off.get(key, _without_added_space(value)) for key, value in part.items()}


def continuation_backend(description: dict[str, Any]) -> Tokenizer:
    """Builds a tokenizer that adds no start token and no space, from a tokenizer.json's data."""
    changes = {n: _without_added_space(description[n]) for n in ("normalizer", "pre_tokenizer")}
    changes |= dict.fromkeys(("post_processor", "truncation", "padding"))
    return Tokenizer.from_str(json.dumps(description | changes))


def _spellings(card: Card, description: dict[str, Any]) -> dict[int, bytes]:
    """Returns each token's bytes by its id, or nothing if the tokenizer cannot spell bytes."""
    letters = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}

    def of_bytes(piece: str) -> bytes:
        return piece.translate(letters).encode("latin-1", "ignore")

    def of_pieces(piece: str) -> bytes:
        match = _FALLBACK.fullmatch(piece)
        return bytes.fromhex(match[1]) if match else piece.replace("▁", " ").encode()

    is_byte_level = "ByteLevel" in json.dumps(description["decoder"])
    if not is_byte_level and not description["model"].get("byte_fallback"):
        return {}
    spell, added = of_bytes if is_byte_level else of_pieces, card.tokenizer.added_tokens_decoder
    return {
        id_: piece.encode() if is_byte_level and id_ in added else spell(piece)
        for piece, id_ in card.tokenizer.get_vocab().items()
        if id_ < card.head_size
    }


class Speller:
    def __init__(self, card: Card) -> None:
        backend = getattr(card.tokenizer, "backend_tokenizer", None)
        serialised = backend.to_str() if backend else "{}"
        self._tokenizer = card.tokenizer
        self.fingerprint, self._description = hash(serialised), json.loads(serialised)
        self.bytes_of = _spellings(card, self._description) if backend else {}
        self.end_tokens = card.end_tokens & self.bytes_of.keys()
        self.alphabet = {text[0] for text in self.bytes_of.values() if len(text) == 1}
        if missing := _NEEDED_BYTES - self.alphabet:
            raise InputError(
                f"The tokenizer of {card.name} cannot spell every text: no token is the byte "
                f"0x{min(missing):02X}. To run on bytes, a model needs byte-level BPE, or "
                "SentencePiece with byte fallback."
            )
        self.span = lru_cache(2**16)(self._span)
        self._corrected_end = lru_cache(2**12)(self._correct)

    @cached_property
    def _backend(self) -> Tokenizer:
        return continuation_backend(vars(self).pop("_description"))

    def prepare(self) -> None:
        """Builds the tables, which must not count against the rounds."""
        self.span(b"")
        self.encode("")

    def encode(self, text: str) -> Encoding:
        """Encodes a continuation, so it adds no start token and no space."""
        return self._backend.encode(text, add_special_tokens=False)

    def spell(self, tokens: Tokens | list[int]) -> bytes:
        return b"".join([self.bytes_of.get(token, b"") for token in tokens])

    def normalised(self, text: str) -> str:
        """Returns the text that the tokens of `text` spell, which is often its NFC form."""
        # An added token that the model has no embedding for is missing from `bytes_of`.
        spellings = (
            self.bytes_of.get(token) or self._tokenizer.convert_ids_to_tokens(token).encode()
            for token in self.encode(text).ids
        )
        return b"".join(spellings).decode(errors="replace")

    @cached_property
    def token_of(self) -> dict[bytes, int]:
        """Gives the token that the model was trained to read for each spelling.

        SentencePiece has both `a` and `<0x61>`, and uses the second only where it lacks the first.
        """
        names = self._tokenizer.convert_ids_to_tokens(tokens := sorted(self.bytes_of))
        ranked = sorted(zip(map(bool, map(_FALLBACK.fullmatch, names)), tokens, strict=True))
        return {self.bytes_of[token]: token for _, token in reversed(ranked)}

    def split(self, data: bytes) -> dict[int, int]:
        """Returns the tokenizer's own tokens of `data`, by the offset of their first byte.

        A broken character at either end is left out. If the tokens spell another text, none come.
        """
        text = data.decode(errors="ignore")
        tokens = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if (start := data.find(whole := text.encode())) < 0 or self.spell(tokens) != whole:
            return {}
        offsets = accumulate((len(self.bytes_of[token]) for token in tokens), initial=start)
        return dict(zip(offsets, tokens, strict=False))

    def corrected(self, prompt: Tokens, context: Tokens) -> Tokens:
        """Splits the text just before a context's last token again, as the tokenizer would."""
        recent = (prompt[-_LOOK_BACK:] + context[-_LOOK_BACK:])[-_LOOK_BACK:]
        free = min(len(context), _CORRECTED)
        return context[:-free] + self._corrected_end(recent, free) if free > 1 else context

    def _correct(self, recent: Tokens, free: int) -> Tokens:
        token_at = self.split(self.spell(recent))
        starts = list(accumulate((len(self.spell([token])) for token in recent), initial=0))
        shared = [n for n in range(len(recent) - free, len(recent)) if starts[n] in token_at]
        if len(shared) > 1:
            first, last = shared[0], shared[-1]
            middle = [t for at, t in token_at.items() if starts[first] <= at < starts[last]]
            if self.end_tokens.isdisjoint(middle):
                return (*recent[-free:first], *middle, *recent[last:])
        return recent[-free:]

    @cached_property
    def order(self) -> NDArray[np.int64]:
        """The token ids are sorted by their bytes. An end token is END, and so comes last."""
        ids = (token for token, text in self.bytes_of.items() if text and END not in text)
        return np.array(sorted(sorted(ids), key=self._symbols), np.int64)

    def _symbols(self, token: int) -> bytes:
        return bytes([END]) if token in self.end_tokens else self.bytes_of[token]

    @cached_property
    def _sorted(self) -> list[bytes]:
        return list(map(self._symbols, self.order.tolist()))

    def _span(self, prefix: bytes) -> Span:
        texts, next_bytes, starts = self._sorted, [], []
        exact = range(bisect_left(texts, prefix), at := bisect_right(texts, prefix))
        while at < len(texts) and texts[at].startswith(prefix):
            next_bytes.append(texts[at][len(prefix)])
            starts.append(at - exact.stop)
            at = bisect_right(texts, prefix + bytes([next_bytes[-1], END]), at)
        return Span(exact, at, np.array(next_bytes, np.int64), np.array(starts, np.int64))
