"""Turns a prompt into the token ids that one model expects."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.models.text.decoding import Decoder
from specfed_mpi.models.text.template import ChatTemplate
from specfed_mpi.prompts.conversations import Conversation

_SPACE = " \t\n"
_LOOK_BACK = 8  # This many tokens can bear on how the next text is split.
_WORD = "a"  # This stands for whatever the model will write after white space.
_MARKER = "Qz7Marker"
_QUESTION = {"role": "user", "content": "Hello"}
_REPLY = {"role": "assistant", "content": _MARKER}


class PromptEncoder:
    def __init__(self, card: Card, chat: bool, date: datetime) -> None:
        self.card, self._chat_template = card, ChatTemplate(card, date)
        self.template = self._chat_template.source if chat else ""
        self._reply_spaces: dict[str, str] = {}  # The template's arguments are the key.
        self._checked_characters: set[str] = set()

    def _uses_template(self, conversation: Conversation) -> bool:
        return bool(self.template) and not conversation.is_raw

    def render(self, conversation: Conversation) -> str:
        if self._uses_template(conversation):
            return self._chat_template.text(conversation)
        *before, last = (message["role"] for message in conversation.messages)
        if last != "user" or before not in ([], ["system"], ["developer"]) or conversation.tools:
            raise InputError(
                "A conversation with tools or several turns needs a chat template, and "
                f"{self.card.name} is running without one. Use an instruct model with --chat "
                "auto, or plain text."
            )
        return "\n\n".join(message["content"] for message in conversation.messages)

    def _adds_start(self, conversation: Conversation, text: str) -> bool:
        """A template writes the start token itself, and so may a raw prompt."""
        has_start = text.startswith(self.card.tokenizer.bos_token or ())
        return not has_start and not self._uses_template(conversation)

    def _tokens(self, conversation: Conversation) -> list[int]:
        if self._uses_template(conversation):
            return self._chat_template.tokens(conversation)
        if not (text := self.render(conversation)):
            return self.start()
        adds_start = self._adds_start(conversation, text)
        return list(self.card.tokenizer.encode(text, add_special_tokens=adds_start))

    def checked(self, tokens: list[int], spare: int = 1) -> list[int]:
        if len(tokens) + spare > self.card.context:
            raise InputError(
                f"The prompt has {len(tokens)} tokens, which leaves no room in the context of "
                f"{self.card.name} ({self.card.context} tokens)."
            )
        if not tokens or max(tokens) >= self.card.head_size:
            problem = "a token that has no embedding in" if tokens else "no tokens for"
            raise InputError(f"The prompt has {problem} {self.card.name}.")
        return tokens

    def encode(self, conversation: Conversation) -> list[int]:
        return self.checked(self._tokens(conversation))

    def span_of(self, conversation: Conversation, text: str) -> tuple[list[int], range]:
        """Returns the prompt's tokens, and the range of those that cover `text`.

        The range is that of the text's last occurrence in the last user message, without the white
        space around it. Its first token may include a space before the text.
        """
        tokenizer, tokens = self.card.tokenizer, self.encode(conversation)
        if not tokenizer.is_fast:
            raise InputError(f"{self.card.name} needs a tokenizer.json to find a text's tokens.")
        rendered = self.render(conversation)
        start, end = self._place_of(conversation, text.strip(), rendered)
        adds_start = self._adds_start(conversation, rendered)
        plain = tokenizer(rendered, add_special_tokens=adds_start, return_offsets_mapping=True)
        offsets = enumerate(plain["offset_mapping"])
        inside = [n for n, (first, last) in offsets if first < end and last > start]
        # Earlier messages have more tokens where a tokenizer reads control tokens in them as text.
        shift = len(tokens) - len(plain["input_ids"])
        if not inside or tokens[inside[0] + shift :] != plain["input_ids"][inside[0] :]:
            raise InputError(f"The tokenizer of {self.card.name} gives the text no tokens.")
        return tokens, range(inside[0] + shift, inside[-1] + shift + 1)

    def _place_of(self, conversation: Conversation, text: str, rendered: str) -> tuple[int, int]:
        """Finds a user's text in the rendered prompt, whose other parts may have the same words."""
        messages = list(conversation.messages)
        users = [n for n, message in enumerate(messages) if message["role"] == "user"]
        if not (text and users and text in messages[users[-1]]["content"]):
            raise InputError("The text to find is not in the last user message.")
        marker = _MARKER
        while marker in rendered:
            marker += marker[1:]
        message = messages[users[-1]]
        messages[users[-1]] = message | {
            "content": marker.join(message["content"].rpartition(text))
        }
        parts = self.render(replace(conversation, messages=messages)).split(marker)
        if len(parts) < 3 or "".join(parts) != rendered:
            raise InputError(f"The chat template of {self.card.name} rewrites the text to find.")
        end = len(rendered) - len(parts[-1])
        return end - len(parts[-2]), end

    def _is_continued(self, conversation: Conversation) -> bool:
        """Says whether the output follows the user's own text with no template between them."""
        return conversation.has_prefill or not self._uses_template(conversation)

    def without_end_space(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Splits off the white space that ends a raw prompt or a prefill.

        That space starts the next token. A raw prompt may consist of nothing else.
        """
        *earlier, last = conversation.messages
        kept = last["content"].rstrip(_SPACE)
        if self._uses_template(conversation) and not (conversation.has_prefill and kept):
            return conversation, ""
        shorter = replace(conversation, messages=[*earlier, last | {"content": kept}])
        return shorter, last["content"][len(kept) :]

    def space_before_text(
        self,
        conversation: Conversation | None,
        tokens: list[int],
        spell: Callable[[list[int]], bytes],
    ) -> str:
        """Returns the white space that the template or the tokenizer puts before a text.

        `conversation` is None if the text has no prompt, and `tokens` are the prompt's.
        """
        tokenizer = self.card.tokenizer
        if conversation and not self._is_continued(conversation):
            if (key := repr(conversation.arguments)) not in self._reply_spaces:
                self._reply_spaces[key] = self._space_before_reply(conversation.arguments, spell)
            return self._reply_spaces[key]
        if tokens[-1] not in self._added:
            return ""
        has_prompt = conversation and conversation.messages[-1]["content"]
        text = (tokenizer.convert_ids_to_tokens(tokens[-1]) if has_prompt else "") + _MARKER
        spelled = spell(tokenizer.encode(text, add_special_tokens=False))
        return " " * (spelled.endswith(f" {_MARKER}".encode()) and f" {_MARKER}" not in text)

    def _space_before_reply(
        self, arguments: dict[str, Any], spell: Callable[[list[int]], bytes]
    ) -> str:
        """Compares the tokens of a question with those of the question and its reply."""
        try:
            asked, answered = (
                spell(self._chat_template.tokens(Conversation(turns, arguments=arguments)))
                for turns in ([_QUESTION], [_QUESTION, _REPLY])
            )
        except InputError:  # This template takes no such conversation.
            return ""
        between = answered.removeprefix(asked).removesuffix(_MARKER.encode())
        return between.decode() if between.isspace() else ""

    @cached_property
    def _added(self) -> set[int]:
        return set(self.card.tokenizer.added_tokens_decoder)

    def start(self) -> list[int]:
        """Returns the token that stands before a text that has no prompt."""
        tokenizer = self.card.tokenizer
        marks = [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t is not None]
        return self.checked(marks[:1])

    def continuation(self, context: list[int], text: str, decode: Decoder) -> list[int]:
        """Returns a text's tokens after a context. Alone, many tokenizers would add a space."""
        encode = partial(self.card.tokenizer.encode, add_special_tokens=False)
        for character in sorted(set(text) - self._checked_characters):
            if not character.isspace() and not encode(character):
                raise InputError(
                    f"The text has the character U+{ord(character):04X}, for which "
                    f"{self.card.name} has no token."
                )
            self._checked_characters.add(character)
        alone = list(encode(text))
        if not context:
            return alone
        indent = " " * (len(text) - len(text.lstrip(" ")))
        normalised = indent + decode(alone).lstrip(" ")
        for before in (decode(context[-_LOOK_BACK:]), "\n"):
            head, joined = encode(before), encode(before + text)
            if joined[: len(head)] == head and decode(joined[len(head) :]) in (text, normalised):
                return list(joined[len(head) :])
        return alone

    def heal(self, conversation: Conversation, decode: Decoder) -> tuple[list[int], str] | None:
        """Takes the last token off a prompt that ends in white space, and so inside a token.

        Returns the other tokens, and the text that the first generated token must start with.
        """
        *earlier, last = conversation.messages
        if not self._is_continued(conversation) or not last["content"].endswith(tuple(_SPACE)):
            return None
        # Tokenizers split a run of white space by what follows it.
        messages = [*earlier, last | {"content": last["content"] + _WORD}]
        tokens = self._tokens(replace(conversation, messages=messages))
        for count in range(1, min(len(tokens), 3)):
            if (end := decode(tokens[-count:])) != _WORD:
                is_cut_off = end and messages[-1]["content"].endswith(end)
                return (self.checked(tokens[:-count]), end[:-1]) if is_cut_off else None
        return None
