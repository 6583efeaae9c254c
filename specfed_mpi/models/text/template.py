"""Applies one model's chat template, and refuses a conversation that it would not show whole."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace
from typing import Any

from transformers.utils import chat_template_utils

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.prompts.conversations import REASONING_KEYS, Conversation

_THINK, _END_THINK = "<think>", "</think>"
# A generation prompt may end by opening a think block, or with an empty one that skips reasoning.
_EMPTY_BLOCK_AT_END = re.compile(rf"({_THINK}\s*)?({_END_THINK}\s*)?\Z")
_REASONING_MARKER = "Qz7Reasoning"


def _marked(conversation: Conversation) -> Iterator[tuple[dict[str, Any], dict[str, str]]]:
    """Yields each message with markers in place of its parts, and what each marker stands for."""
    for number, message in enumerate(conversation.messages):
        parts, text, name = {}, f"Qz{number}Text", f"Qz{number}Call"
        if message["content"].strip():
            message = message | {"content": text}
            parts[text] = f"message {number + 1}, whose role is '{message['role']}'"
        if calls := message.get("tool_calls"):
            calls = [call | {"function": call["function"] | {"name": name}} for call in calls]
            message = message | {"tool_calls": calls}
            parts[name] = f"the tool calls of message {number + 1}"
        # Templates leave out the reasoning of earlier turns on purpose, as in training.
        if conversation.prefill_reasoning and number == len(conversation.messages) - 1:
            message = message | dict.fromkeys(message.keys() & REASONING_KEYS, _REASONING_MARKER)
            parts[_REASONING_MARKER] = f"the reasoning of message {number + 1}"
        yield message, parts


def _redacted(value: Any, key: str = "") -> Any:
    """Returns messages of the same structure, with none of their text."""
    if key == "arguments":
        return {}
    if isinstance(value, dict):
        return {name: _redacted(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return "..." if value and key not in ("role", "type") else value


def _with_think_block(opening: str, prefill: str) -> str:
    """Joins a generation prompt and a prefill that holds reasoning, with one think block."""
    block = _EMPTY_BLOCK_AT_END.search(opening)
    assert block  # The pattern matches an empty end too.
    tag = "" if prefill.lstrip().startswith(_THINK) else block[1] or f"{_THINK}\n"
    return opening[: block.start()] + tag + prefill


class ChatTemplate:
    def __init__(self, card: Card, date: datetime) -> None:
        self._name, self._tokenizer, self._date = card.name, card.tokenizer, date
        self.source = str(card.tokenizer.chat_template or "")
        self._left_out_by_shape: dict[Any, dict[str, str]] = {}

    def text(self, conversation: Conversation) -> str:
        if split := self._split_at_reasoning(conversation):
            earlier, prefill = split
            return _with_think_block(self.text(earlier), prefill)
        self._check_whole(conversation)
        return str(self._apply(conversation))

    def tokens(self, conversation: Conversation) -> list[int]:
        if not (split := self._split_at_reasoning(conversation)):
            self._check_whole(conversation)
            return list(self._apply(conversation, tokenize=True))
        earlier, _ = split
        # Some tokenizers read a control token in a message as text, but only through the template.
        may_differ = self._tokenizer.sanitize_control_tokens
        if may_differ and self.tokens(earlier) != self._encode(self.text(earlier)):
            raise InputError(
                f"{self._name} cannot continue reasoning after a message with a control token."
            )
        return self._encode(self.text(conversation))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _split_at_reasoning(self, conversation: Conversation) -> tuple[Conversation, str] | None:
        """Returns the earlier turns and the prefill, if the template would spoil its reasoning.

        Templates treat a prefill as a finished turn. They close, move or delete its think block.
        """
        *earlier, last = conversation.messages
        knows_reasoning = _THINK in self.source or _END_THINK in self.source
        if not (conversation.has_prefill and earlier and knows_reasoning):
            return None
        prefill = last["content"]
        if reasoning := conversation.prefill_reasoning:
            if _REASONING_MARKER not in self._left_out(conversation):
                return None
            prefill = f"{_THINK}\n{reasoning}\n{_END_THINK}\n\n{prefill}"
        elif not prefill.lstrip().startswith(_THINK) and _END_THINK not in prefill:
            return None
        return replace(conversation, messages=earlier), prefill

    def _left_out(self, conversation: Conversation) -> dict[str, str]:
        """Names, by marker, the parts that the template skips. It says nothing of them itself."""
        if (shape := conversation.shape) not in self._left_out_by_shape:
            messages, parts = zip(*_marked(conversation), strict=True)
            marked = replace(conversation, messages=list(messages))
            text = self._apply(marked)
            lost = {m: part for each in parts for m, part in each.items() if m not in text}
            if marked.tools and text == self._apply(replace(marked, tools=None)):
                lost["tools"] = "the tools"
            self._left_out_by_shape[shape] = lost
        return self._left_out_by_shape[shape]

    def _check_whole(self, conversation: Conversation) -> None:
        if part := next(iter(self._left_out(conversation).values()), None):
            raise InputError(f"The chat template of {self._name} leaves out {part}.")

    def _run(self, conversation: Conversation, tokenize: bool = False) -> Any:
        messages = conversation.messages
        if "developer" not in self.source:  # This role is OpenAI's name for `system`.
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        # Templates read the date from this module's clock, and accept no function in its place.
        vars(chat_template_utils)["datetime"] = SimpleNamespace(now=lambda: self._date)
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools,
                tokenize=tokenize,
                add_generation_prompt=not conversation.has_prefill,
                continue_final_message=conversation.has_prefill,
                return_dict=False,
                **conversation.arguments,
            )
        finally:
            vars(chat_template_utils)["datetime"] = datetime

    def _apply(self, conversation: Conversation, tokenize: bool = False) -> Any:
        try:
            return self._run(conversation, tokenize)
        except Exception as error:  # A template is a program, and can raise anything.
            message = str(error)
        # Raised here, the error holds no link to the template's, which may quote a message.
        cause = self._cause(conversation, message)
        raise InputError(f"The chat template of {self._name} {cause}")

    def _cause(self, conversation: Conversation, message: str) -> str:
        """Explains a template's error without quoting any message, which may be private."""
        if message.startswith("continue_final_message"):
            return "changes or leaves out the prefill, which therefore cannot be continued."
        redacted = replace(conversation, messages=_redacted(conversation.messages))
        try:
            self._run(redacted)
        except Exception as error:
            roles = ", ".join(turn["role"] for turn in redacted.messages)
            reason = str(error).partition("\n")[0].rstrip(".")
            return f"refuses the roles {roles}: {reason}.{self._hint(redacted)}"
        is_fixed_text = message and message in self.source
        return "refuses the text of a message" + (f": {message}" if is_fixed_text else ".")

    def _hint(self, conversation: Conversation) -> str:
        turns = [m for m in conversation.messages if m["role"] not in ("system", "developer")]
        with suppress(Exception):
            self._run(replace(conversation, messages=turns))
            return " Move the system text into the user's message."
        return ""
