"""Token ids back to text."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


class Decoder:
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
        """Each token's own text."""
        anchor, length = self._anchor
        rows = [[*anchor, token] for token in tokens]
        if backend := getattr(self._tokenizer, "backend_tokenizer", None):  # ten times as fast
            return [text[length:] for text in backend.decode_batch(rows, skip_special_tokens=False)]
        return list(map(self.piece, tokens))


class Misfits:
    """[V] for a text: the tokens that do not start with it."""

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


class TextStream:
    """One generation's text as its tokens arrive, watched for stop strings."""

    def __init__(self, decode: Decoder, stops: list[str], healed: str = "") -> None:
        """healed: the prompt's end, which the first token spells again."""
        self._decode, self._stops, self._healed = decode, stops, healed
        self._overlap = max(map(len, stops), default=0)
        self._tokens: list[int] = []
        self._whole = 0  # tokens that end on a whole character
        self._recent = ""
        self.length = 0
        self.stopped = False

    def adds_nothing(self, token: int) -> bool:
        return bool(self._healed) and not self._tokens and self._decode.piece(token) == self._healed

    def push(self, token: int) -> None:
        is_alone = self._whole == len(self._tokens)
        self._tokens.append(token)
        piece = self._decode.piece(token) if is_alone else self._decode(self._tokens[self._whole :])
        piece = piece if self._whole else piece.removeprefix(self._healed)
        recent = self._recent + piece.rstrip("\ufffd")
        if self._stops:
            self.stopped = any(stop in recent for stop in self._stops)
        if not piece.endswith("\ufffd"):
            self._whole = len(self._tokens)
            self._recent = recent[-self._overlap :] if self._overlap else ""
            self.length += len(piece)

    def text(self) -> str:
        text = self._decode(self._tokens).removeprefix(self._healed)
        return text[: min((text.index(s) for s in self._stops if s in text), default=len(text))]
