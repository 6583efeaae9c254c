"""Text to token ids and back. Only the server does this."""

from datetime import datetime
from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateError
from transformers.utils import chat_template_utils

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card

Messages = list[dict[str, Any]]


class PromptEncoder:
    """Renders a conversation as one model expects it."""

    def __init__(self, card: Card, chat: bool, date: datetime) -> None:
        self.card, self._date = card, date
        self._uses_template = chat and bool(card.tokenizer.chat_template)

    def _apply_template(self, messages: Messages, tokenize: bool) -> Any:
        # Templates read the date from this module's clock, and accept no function in its place.
        vars(chat_template_utils)["datetime"] = SimpleNamespace(now=lambda: self._date)
        try:
            return self.card.tokenizer.apply_chat_template(
                messages, tokenize=tokenize, add_generation_prompt=True, return_dict=False
            )
        except (TemplateError, TypeError) as error:
            roles = [message["role"] for message in messages]
            hint = " Move the system text into the user's message." if "system" in roles else ""
            raise InputError(
                f"The chat template of {self.card.name} refuses the roles {', '.join(roles)}: "
                f"{str(error).rstrip('.')}.{hint}"
            ) from None
        finally:
            vars(chat_template_utils)["datetime"] = datetime

    def render(self, messages: Messages) -> str:
        if self._uses_template:
            return str(self._apply_template(messages, tokenize=False))
        if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
            raise InputError(
                f"A conversation of several turns needs a chat template, and {self.card.name} "
                "is running without one. Use an instruct model with --chat auto, or plain text."
            )
        return "\n\n".join(message["content"] for message in messages)

    def encode(self, messages: Messages) -> list[int]:
        if self._uses_template:
            tokens = self._apply_template(messages, tokenize=True)
        else:
            tokenizer, text = self.card.tokenizer, self.render(messages)
            has_start = text.startswith(tokenizer.bos_token or ())
            tokens = tokenizer.encode(text, add_special_tokens=not has_start)
        if len(tokens) >= self.card.context:
            raise InputError(
                f"The prompt has {len(tokens)} tokens, which leaves no room in the context of "
                f"{self.card.name} ({self.card.context} tokens)."
            )
        if not tokens or max(tokens) >= self.card.head_size:
            problem = "a token that has no embedding in" if tokens else "no tokens for"
            raise InputError(f"The prompt has {problem} {self.card.name}.")
        return list(tokens)


class Decoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Tokenizers drop a text's leading space, so a continuation is decoded after some text.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = 0
        self._anchor_length = len(self([]))

    def __call__(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(self._anchor + tokens, clean_up_tokenization_spaces=False)
        return str(text[self._anchor_length :])


class TextStream:
    """One generation's text as its tokens arrive, watched for stop strings."""

    def __init__(self, decode: Decoder, stops: list[str]) -> None:
        self._decode, self._stops = decode, stops
        self._overlap = max(map(len, stops), default=0)
        self._tokens: list[int] = []
        self._whole = 0  # tokens that end on a whole character
        self._recent = ""
        self.length = 0
        self.stopped = False

    def push(self, token: int) -> None:
        self._tokens.append(token)
        piece = self._decode(self._tokens[self._whole :])
        recent = self._recent + piece.rstrip("\ufffd")
        self.stopped = any(stop in recent for stop in self._stops)
        if not piece.endswith("\ufffd"):
            self._whole = len(self._tokens)
            self._recent = recent[max(len(recent) - self._overlap, 0) :]
            self.length += len(piece)

    def text(self) -> str:
        text = self._decode(self._tokens)
        return text[: min((text.index(s) for s in self._stops if s in text), default=len(text))]
