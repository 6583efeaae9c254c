"""A prompt's token ids, as one model expects them. Only the server does this."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateError
from transformers.utils import chat_template_utils

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.models.text.decoding import Decoder
from specfed_mpi.prompts.conversations import Conversation

_SPACE = " \t\n"
_LOOK_BACK = 8  # tokens that can bear on how the next text is split
_WORD = "a"  # stands for whatever the model will write after white space
_MARKER = "Qz7Reply"
_REPLY = {"role": "assistant", "content": _MARKER}


def _marked(conversation: Conversation) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
    """Each message with markers in place of its parts, and what each marker stands for."""
    for number, message in enumerate(conversation.messages):
        parts, text, name = {}, f"Qz{number}Text", f"Qz{number}Call"
        if message["content"].strip():
            message = message | {"content": text}
            parts[text] = f"message {number + 1}, whose role is '{message['role']}'"
        if calls := message.get("tool_calls"):
            calls = [call | {"function": call["function"] | {"name": name}} for call in calls]
            message = message | {"tool_calls": calls}
            parts[name] = f"the tool calls of message {number + 1}"
        yield message, parts


class PromptEncoder:
    def __init__(self, card: Card, chat: bool, date: datetime) -> None:
        self.card, self._date = card, date
        self.template = str(card.tokenizer.chat_template or "") if chat else ""
        self._whole_shapes: set[Any] = set()
        self._reply_space: str | None = None

    def _apply_template(self, conversation: Conversation, tokenize: bool) -> Any:
        messages = conversation.messages
        if "developer" not in self.template:  # OpenAI's name for `system`
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        # Templates read the date from this module's clock, and accept no function in its place.
        vars(chat_template_utils)["datetime"] = SimpleNamespace(now=lambda: self._date)
        try:
            return self.card.tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools,
                tokenize=tokenize,
                add_generation_prompt=not conversation.has_prefill,
                continue_final_message=conversation.has_prefill,
                return_dict=False,
                **conversation.arguments,
            )
        except (TemplateError, TypeError, ValueError) as error:
            roles = [message["role"] for message in messages]
            hint = " Move the system text into the user's message." if "system" in roles else ""
            raise InputError(
                f"The chat template of {self.card.name} refuses the roles {', '.join(roles)}: "
                f"{str(error).partition(chr(10))[0].rstrip('.')}.{hint}"
            ) from None
        finally:
            vars(chat_template_utils)["datetime"] = datetime

    def _check_whole(self, conversation: Conversation) -> None:
        """Templates skip what they do not know, and say nothing."""
        if (shape := conversation.shape) in self._whole_shapes:
            return
        messages, parts = zip(*_marked(conversation), strict=True)
        marked = replace(conversation, messages=list(messages))
        text = self._apply_template(marked, tokenize=False)
        lost = [part for own in parts for marker, part in own.items() if marker not in text]
        if marked.tools and text == self._apply_template(replace(marked, tools=None), False):
            lost.append("the tools")
        if lost:
            raise InputError(f"The chat template of {self.card.name} leaves out {lost[0]}.")
        self._whole_shapes.add(shape)

    def _uses_template(self, conversation: Conversation) -> bool:
        return bool(self.template) and not conversation.is_raw

    def render(self, conversation: Conversation) -> str:
        if self._uses_template(conversation):
            self._check_whole(conversation)
            return str(self._apply_template(conversation, tokenize=False))
        *before, last = (message["role"] for message in conversation.messages)
        if last != "user" or before not in ([], ["system"], ["developer"]) or conversation.tools:
            raise InputError(
                "A conversation with tools or several turns needs a chat template, and "
                f"{self.card.name} is running without one. Use an instruct model with --chat "
                "auto, or plain text."
            )
        return "\n\n".join(message["content"] for message in conversation.messages)

    def _tokens(self, conversation: Conversation) -> list[int]:
        if self._uses_template(conversation):
            self._check_whole(conversation)
            return list(self._apply_template(conversation, tokenize=True))
        tokenizer, text = self.card.tokenizer, self.render(conversation)
        has_start = text.startswith(tokenizer.bos_token or ())
        return list(tokenizer.encode(text, add_special_tokens=not has_start))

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

    def _is_continued(self, conversation: Conversation) -> bool:
        """Whether the output follows the user's own text, with nothing of a template between."""
        return conversation.has_prefill or not self._uses_template(conversation)

    def without_end_space(self, conversation: Conversation) -> tuple[Conversation, str]:
        *earlier, last = conversation.messages
        kept = last["content"].rstrip(_SPACE)
        if not kept or not self._is_continued(conversation):
            return conversation, ""
        shorter = replace(conversation, messages=[*earlier, last | {"content": kept}])
        return shorter, last["content"][len(kept) :]

    def space_before_text(
        self,
        conversation: Conversation | None,
        tokens: list[int],
        spell: Callable[[list[int]], bytes],
    ) -> str:
        """The space that the tokenizer or the template puts before a reply, and that is not text.

        conversation: none if the text stands alone. tokens: the prompt's.
        """
        tokenizer = self.card.tokenizer
        if conversation and not self._is_continued(conversation):
            if self._reply_space is None:
                question = [{"role": "user", "content": "Hello"}]
                prompt, whole = (
                    spell(
                        tokenizer.apply_chat_template(turns, add_generation_prompt=ask)["input_ids"]
                    )
                    for turns, ask in [(question, True), ([*question, _REPLY], False)]
                )
                self._reply_space = " " * whole.startswith(f"{prompt.decode()} {_MARKER}".encode())
            return self._reply_space
        if tokens[-1] not in self._added:
            return ""
        text = (tokenizer.convert_ids_to_tokens(tokens[-1]) if conversation else "") + _MARKER
        spelled = spell(tokenizer.encode(text, add_special_tokens=False))
        return " " * (spelled.endswith(f" {_MARKER}".encode()) and f" {_MARKER}" not in text)

    @cached_property
    def _added(self) -> set[int]:
        return set(self.card.tokenizer.added_tokens_decoder)

    def start(self) -> list[int]:
        """What stands before a text that has no prompt."""
        tokenizer = self.card.tokenizer
        marks = [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t is not None]
        return self.checked(marks[:1])

    def continuation(self, context: list[int], text: str, decode: Decoder) -> list[int]:
        """A text's tokens after others. Alone, many tokenizers would put a space before it."""
        encode = partial(self.card.tokenizer.encode, add_special_tokens=False)
        for before in (decode(context[-_LOOK_BACK:]), "\n") if context else ():
            own, joined = encode(before), encode(before + text)
            if joined[: len(own)] == own and decode(joined[len(own) :]) == text:
                return list(joined[len(own) :])
        return list(encode(text))

    def heal(self, conversation: Conversation, decode: Decoder) -> tuple[list[int], str] | None:
        """For text that the model continues after white space, which is the middle of a token.

        Returns the tokens before that one, and the text that it must start with.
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
