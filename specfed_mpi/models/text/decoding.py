"""Token ids back to text."""

import codecs
import re
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.convert_slow_tokenizer import bytes_to_unicode

_REPLACEMENT = "\ufffd"  # Decoding writes this for bytes that are no whole character.
_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_CONTEXT_TOKENS = 4  # A character has at most this many bytes, and so at most this many tokens.


class Decoder:
    """Decodes tokens as the continuation of a text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._pieces: dict[int, str] = {}

    @cached_property
    def _anchor(self) -> tuple[list[int], int]:
        """Tokenizers drop a text's leading space, so a continuation is decoded after some text."""
        tokens = self._tokenizer.encode("a", add_special_tokens=False)
        return tokens, len(self._decode(tokens))

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def __call__(self, tokens: list[int]) -> str:
        anchor, length = self._anchor
        return self._decode(anchor + tokens)[length:]

    def piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self([token])
        return self._pieces[token]

    def pieces(self, tokens: list[int]) -> list[str]:
        """Returns the text of each token by itself."""
        anchor, length = self._anchor
        rows = [[*anchor, token] for token in tokens]
        if backend := getattr(self._tokenizer, "backend_tokenizer", None):  # ten times as fast
            return [text[length:] for text in backend.decode_batch(rows, skip_special_tokens=False)]
        return list(map(self.piece, tokens))

    @cached_property
    def _byte_steps(self) -> set[str]:
        """The steps of the tokenizer's decoder that join tokens as bytes."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        return set(re.findall("ByteLevel|ByteFallback", repr(backend and backend.decoder)))

    def spelling(self, token: int) -> bytes:
        """Returns a token's bytes, which may start or end inside a character."""
        if _REPLACEMENT in (piece := self.piece(token)):
            name = self._tokenizer.convert_ids_to_tokens(token)
            if match := _FALLBACK_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if "ByteLevel" in self._byte_steps and set(name) <= _BYTE_OF_LETTER.keys():
                return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        return piece.encode()

    def spellings(self, tokens: list[int]) -> list[bytes]:
        pairs = zip(tokens, self.pieces(tokens), strict=True)
        return [self.spelling(t) if _REPLACEMENT in piece else piece.encode() for t, piece in pairs]

    def added_bytes(self, before: list[int], token: int) -> bytes:
        """Returns the bytes that a token adds to the text of the tokens before it."""
        if self._byte_steps:
            return self.spelling(token)
        # In other tokenizers a token's text may depend on its neighbour, as after "word</w>".
        context = before[-_CONTEXT_TOKENS:]
        known = self(context).rstrip(_REPLACEMENT)
        return self([*context, token]).rstrip(_REPLACEMENT)[len(known) :].encode()


class Misfits:
    """Gives for a text the mask [V] of the tokens that do not start with it."""

    def __init__(self, tokenizer: Any, ids: NDArray[np.int64]) -> None:
        self._decoder, self._ids = Decoder(tokenizer), ids
        self._cached = lru_cache(64)(self._compute)

    @cached_property
    def _pieces(self) -> list[str]:
        return self._decoder.pieces(self._ids.tolist())

    def _compute(self, text: str) -> torch.Tensor:
        return torch.from_numpy(np.array([not piece.startswith(text) for piece in self._pieces]))

    def __call__(self, text: str) -> torch.Tensor:
        return self._cached(text)


class GrowingText:
    """A text that arrives as bytes and ends at a stop string, at a constant cost per byte."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._longest_stop = stops, max(map(len, stops), default=0)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters: list[str] = []
        self._taken = 0
        self.stop_at: int | None = None  # The first stop string starts at this character.

    @property
    def length(self) -> int:
        """The number of whole characters so far."""
        return len(self._characters)

    def append(self, data: bytes) -> str:
        """Adds bytes, and returns the characters that they complete."""
        start = max(self.length - self._longest_stop, 0)
        self._characters += (added := self._utf8.decode(data))
        if self._stops and self.stop_at is None:
            recent = self.characters(start)
            found = (start + recent.index(stop) for stop in self._stops if stop in recent)
            self.stop_at = min(found, default=None)
        return added

    def characters(self, start: int = 0, end: int | None = None) -> str:
        """Returns whole characters, those of a stop string included."""
        return "".join(self._characters[start:end])

    def text(self) -> str:
        """Returns the text before the stop string. An unfinished last character is U+FFFD."""
        if self.stop_at is not None:
            return self.characters(0, self.stop_at)
        return self.characters() + self._utf8.getstate()[0].decode(errors="replace")

    def _may_stop_at(self, start: int) -> bool:
        rest = self.characters(start, start + self._longest_stop)
        return any(stop.startswith(rest[: len(stop)]) for stop in self._stops)

    def take_stable(self, end: int) -> str:
        """Returns the new characters before `end`, up to where a stop string may start."""
        start = self._taken
        while self._taken < end and not self._may_stop_at(self._taken):
            self._taken += 1
        return self.characters(start, self._taken)


class TextStream:
    """One generation's text as its tokens arrive, watched for stop strings.

    The text is joined from the tokens' bytes. A byte-fallback tokenizer's own decoding would
    replace a whole run of byte tokens, good characters too, if one character in it is broken.
    """

    def __init__(self, decode: Decoder, stops: list[str], healed: str = "") -> None:
        """`healed` is the end of the prompt, which the first token spells again."""
        self._decode, self._healed = decode, healed
        self._tokens: list[int] = []
        self._text = GrowingText(stops)

    @property
    def length(self) -> int:
        return self._text.length

    @property
    def stopped(self) -> bool:
        return self._text.stop_at is not None

    def may_start_with(self, token: int) -> bool:
        return self._decode.piece(token).startswith(self._healed)

    def adds_nothing(self, token: int) -> bool:
        return bool(self._healed) and not self._tokens and self._decode.piece(token) == self._healed

    def push(self, token: int) -> None:
        data = self._decode.added_bytes(self._tokens, token)
        self._text.append(data if self._tokens else data.removeprefix(self._healed.encode()))
        self._tokens.append(token)

    def take_stable_text(self) -> str:
        """Returns the text that has become final since the last call."""
        return self._text.take_stable(self._text.length)

    def text(self) -> str:
        return self._text.text()
