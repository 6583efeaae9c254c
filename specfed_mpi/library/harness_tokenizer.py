"""One worker's tokenizer, used as the hf backend of lm-evaluation-harness uses it."""

import warnings
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from specfed_mpi.errors import InputError

Chat = list[dict[str, str]]


@dataclass(frozen=True)
class HarnessTokenizer:
    tokenizer: Any
    context: int  # The worker reads at most this many tokens.
    add_bos_token: bool | None  # None leaves it to the tokenizer.

    @property
    def start(self) -> int:
        """The token that stands before a text with no context."""
        bos = self.tokenizer.bos_token_id
        return int(self.tokenizer.eos_token_id if bos is None else bos)

    def bare(self, text: str) -> list[int]:
        """Returns a text's tokens, with no special token added."""
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def encode(self, text: str) -> list[int]:
        if text.startswith(self.tokenizer.decode(self.start)):
            return self.bare(text)
        if self.add_bos_token is None:
            return list(self.tokenizer.encode(text))
        adds_start = self.add_bos_token and self.tokenizer.bos_token_id is not None
        return [self.start] * adds_start + self.bare(text)

    def split(self, context: str, text: str) -> tuple[list[int], list[int]]:
        """Returns the tokens of each. White space that ends the context goes to the text."""
        if not context:
            tokens = self.bare(text)
            return [self.start], tokens[tokens[:1] == [self.start] :]
        before = self.encode(context.rstrip())
        return before, self.encode(context + text)[len(before) :]

    def render(self, chat: Chat, **options: Any) -> tuple[str, bool]:
        """Returns the chat template's text, and whether that holds every message."""
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, **options), True
        except (TemplateError, ValueError) as error:
            name, rest = self.tokenizer.name_or_path, [m for m in chat if m["role"] != "system"]
            if rest == chat or not isinstance(error, TemplateError):
                raise InputError(f"Cannot apply the chat template of {name}: {error}") from None
        warnings.warn(f"The chat template of {name} gets no system message.", stacklevel=1)
        return self.render(rest, **options)[0], False
