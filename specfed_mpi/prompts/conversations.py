"""Turns messages, as people store them, into what chat templates expect."""

import json
from dataclasses import dataclass, field
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.columns import MISSING, as_text, look_up
from specfed_mpi.prompts.files import ARRAY_HINT, JSON, with_numbers

Messages = list[dict[str, Any]]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


@dataclass(frozen=True)
class Conversation:
    """A conversation is all that a model reads of a prompt."""

    messages: Messages
    tools: list[dict[str, Any]] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # The chat template reads these.
    is_raw: bool = False  # No chat template applies to a raw prompt.

    @property
    def question_turn(self) -> int:
        """This is the index of the user's last message, or -1 if there is none."""
        turns = (n for n, message in enumerate(self.messages) if message["role"] == "user")
        return max(turns, default=-1)

    @property
    def question(self) -> str:
        """Workers search their documents for this text, and are weighted by its likelihood."""
        return str(self.messages[self.question_turn]["content"]) if self.question_turn >= 0 else ""

    @property
    def has_prefill(self) -> bool:
        return bool(self.messages[-1]["role"] == "assistant")

    @property
    def prefill_reasoning(self) -> str:
        """This is the reasoning that a prefill holds beside its content, if any."""
        last = self.messages[-1] if self.has_prefill else {}
        return next((as_text(last[key]) for key in REASONING_KEYS if last.get(key)), "")

    @property
    def shape(self) -> tuple[Any, ...]:
        """A chat template treats conversations of one shape alike."""
        turns = ((m["role"], bool(m["content"].strip()), "tool_calls" in m) for m in self.messages)
        has_reasoning = bool(self.prefill_reasoning)
        return *turns, has_reasoning, bool(self.tools), self.is_raw, repr(self.arguments)


def decoded(text: str, what: str, place: str) -> Any:
    try:
        return JSON.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: {what} should be JSON ({error.msg}).") from None


def _text_of(content: Any, place: str) -> str:
    if isinstance(content, str | int | float) or content is None:
        return as_text(content)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(text := part if isinstance(part, str) else look_up(part, "text"), str):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise InputError(f"{place} has a part of type '{kind}'. The models read only text.")
        texts.append(text)
    return "\n".join(texts)


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    call = decoded(call, "a tool call", place) if isinstance(call, str) else call
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call}
    if not isinstance(look_up(call, "function.name"), str):
        raise InputError(f"{place} has a tool call that names no function.")
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI's are text, and templates take an object.
        arguments = decoded(arguments, "a tool call's arguments", place)
    return dict(with_numbers(call | {"function": call["function"] | {"arguments": arguments}}))


def _message(item: Any, place: str) -> dict[str, Any]:
    pairs = item.items() if isinstance(item, dict) else ()
    message = {str(key).strip().lower(): value for key, value in pairs}
    if is_sharegpt := "role" not in message and "from" in message:
        message["role"], message["content"] = message.pop("from"), message.pop("value", MISSING)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None) or []
    role, content = message.get("role"), message.get("content", None if calls else MISSING)
    if not isinstance(role, str) or content is MISSING:
        raise InputError(
            f"{place}: the prompt is a list, but not of messages with a role and content. "
            f"To take one element, add its number to --field, as in turns.0. {ARRAY_HINT}"
        )
    role = role.strip().lower()
    if is_sharegpt and role == "function_call":
        calls, content = content, None
    message = {key: with_numbers(value) for key, value in message.items() if value is not None}
    message |= {"role": _SHAREGPT_ROLES.get(role, role), "content": _text_of(content, place)}
    if calls:
        calls = decoded(calls, "a tool call", place) if isinstance(calls, str) else calls
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, place) for call in calls]
    return message


def read_messages(items: list[Any] | str, place: str) -> Messages:
    """Reads a list of messages, or the JSON text that a table's cell holds."""
    items = decoded(items, "the conversation", place) if isinstance(items, str) else items
    messages = [_message(item, place) for item in items]
    if messages and messages[-1]["role"] == "assistant":
        if "tool_calls" in messages[-1]:
            raise InputError(f"{place} ends with a tool call. Add the tool's answer, or remove it.")
        if not messages[-1]["content"] and messages[-1].keys() == {"role", "content"}:
            messages.pop()  # It only keeps a place for the answer.
    return messages
