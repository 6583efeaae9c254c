"""Splits a reply into reasoning, content and tool calls, as its text arrives."""

import hashlib
import json
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import regex

from specfed_mpi.replies.formats import ReplyFormat
from specfed_mpi.replies.values import xml_value

_ID_DIGITS = 9  # Mistral's templates refuse an id of any other length.


class Piece(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


def storable(value: Any) -> Any:
    """Raises ValueError for what a JSON file cannot hold, such as 1e999 or half a character."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


class ReplyParser:
    """The pieces are the same however the text is cut up. Tool calls are read at the end."""

    def __init__(self, reply: ReplyFormat, sample: int) -> None:
        self._reply, self._sample = reply, sample
        self._stage = "start" if reply.marks else "content"
        self._text, self._given = "", 0  # This many characters of the stage's text have gone out.
        self._skips_newlines = False  # Those that follow a mark belong to neither part.
        self.tool_calls: list[dict[str, Any]] = []
        self._template: Any = None
        if reply.calls:
            from transformers.utils.chat_parsing.response_templates import load_response_template

            content = {"repeats": True, "join": "", "content_args": {"strip": False}}
            fields = {"tool_calls": reply.calls.field, "content": content}
            self._template = load_response_template({"start_anchor": "\0", "fields": fields})

    def feed(self, text: str) -> list[Piece]:
        """Returns what has become certain. Text that may start a mark or a call is held back."""
        self._text += text
        return self._advance(is_last=False)

    def close(self) -> list[Piece]:
        return self._advance(is_last=True)

    def _enter(self, stage: str, start: int) -> None:
        self._stage, self._text, self._given = stage, self._text[start:], 0
        self._skips_newlines = bool(start) or stage == "reasoning"

    def _take(self, pattern: Any, is_last: bool) -> tuple[str, Any]:
        """Returns the new text before a pattern, and the pattern's match if that is complete."""
        if self._skips_newlines:
            self._text = self._text.lstrip("\n")
            self._skips_newlines = not self._text
        match = pattern and pattern.search(self._text, self._given, partial=not is_last)
        start, self._given = self._given, match.start() if match else len(self._text)
        return self._text[start : self._given], None if match and match.partial else match

    def _advance(self, is_last: bool) -> list[Piece]:
        marks, pieces = self._reply.marks, []
        if marks and self._stage == "start":
            opening = regex.match(
                rf"\s*{regex.escape(marks.open)}", self._text, partial=not is_last
            )
            if opening and opening.partial:
                return []
            is_thinking = opening or self._reply.is_thinking
            self._enter("reasoning" if is_thinking else "content", opening.end() if opening else 0)
        if marks and self._stage == "reasoning":
            close = regex.compile(rf"\n?(?:{regex.escape(marks.close)}|{marks.other_close})")
            text, closing = self._take(close, is_last)
            pieces.append(Piece("reasoning", text))
            if closing:
                self._enter("content", closing.end())
        if self._stage == "content":
            opener = self._template and self._template.fields["tool_calls"].open_re
            text, opening = self._take(opener, is_last)
            if opening and is_last:
                text += self._read_calls(self._text[self._given :])
            pieces.append(Piece("content", text))
        return [piece for piece in pieces if piece.text]

    def _read_calls(self, text: str) -> str:
        """Returns what is left for the content, which is everything if a call is malformed."""
        from transformers.utils.chat_parsing import ResponseParser

        parser = ResponseParser(self._template, prefix="", tools=list(self._reply.tools))
        try:
            parser.feed(text + "\n")  # The parser waits at a closing mark until more text comes.
            message, last_events = parser.finalize()
            is_cut = any(event["field"] == "tool_calls" for event in last_events)
            if is_cut and self._template.fields["tool_calls"].content != "json":
                return text  # Only JSON shows by itself that it is complete.
            found = message["tool_calls"]
            groups = found if isinstance(found, list) else [found]
            calls = [one for group in groups for one in (group if type(group) is list else [group])]
            self.tool_calls = storable([self._call(*pair) for pair in enumerate(calls)])
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:
            return text
        return str(message.get("content", "")).rstrip()

    def _call(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"] if isinstance(call.get("function"), dict) else call
        name = function["name"]
        arguments = function["arguments" if "arguments" in function else "parameters"]
        if isinstance(arguments, str):  # Some models imitate OpenAI's API, where they are text.
            arguments = json.loads(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError("A call needs a name, and an object of arguments.")
        calls = self._reply.calls
        if calls and calls.syntax and calls.syntax.arguments == "xml":
            tool = next((tool for tool in self._reply.tools if tool["name"] == name), {})
            schemas = (tool.get("parameters") or {}).get("properties", {})
            arguments = {key: xml_value(text, schemas.get(key)) for key, text in arguments.items()}
        seed = f"{self._reply.call_seed} {self._sample} {number}"
        return {
            "id": hashlib.sha256(seed.encode()).hexdigest()[:_ID_DIGITS],
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }


def reply_columns(reply: ReplyFormat, sample: int, text: str, is_complete: bool) -> dict[str, Any]:
    """Returns a row's `reasoning`, `content`, `tool_calls` and `parsed`, where it has them."""
    parser = ReplyParser(reply, sample)
    pieces = parser.feed(text) + parser.close()
    reasoning, content = (
        "".join(piece.text for piece in pieces if piece.kind == kind)
        for kind in ("reasoning", "content")
    )
    row: dict[str, Any] = {"reasoning": reasoning} if reasoning else {}
    if content != text:
        row["content"] = content
    if parser.tool_calls:
        row["tool_calls"] = parser.tool_calls
    elif reply.is_json and is_complete:
        with suppress(ValueError, RecursionError):
            row["parsed"] = storable(json.loads(content))
    return row
