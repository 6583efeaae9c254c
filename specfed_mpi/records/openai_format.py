"""Writes rows of generations.jsonl in OpenAI's formats, for batch files and the server alike."""

import codecs
import json
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

_IMPOSSIBLE = -9999.0  # OpenAI writes this for the logarithm of 0.
# A choice has these keys of its row beside OpenAI's.
_EXTRA_KEYS = ("weights", "sources", "unsupported", "took_part", "choice_probabilities")
# OpenAI has no field for reasoning, and other servers' clients look for it under either name.
TEXT_FIELDS = {"content": ("content",), "reasoning": ("reasoning", "reasoning_content")}
Row = dict[str, Any]


def spelled(data: bytes) -> Row:
    """Returns a log-probability entry's `token` and `bytes`. Part of a character reads as \\xNN."""
    return {"token": data.decode(errors="backslashreplace"), "bytes": list(data)}


def _character_of_each_byte(data: bytes) -> Iterator[int]:
    decoder, characters = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for byte in data:
        characters += len(decoder.decode(bytes([byte])))
        yield characters if decoder.getstate()[0] else characters - 1


def _entries_in_text(row: Row) -> list[Row]:
    """Returns the entries that spell a row's text, each with the `offset` of its first character.

    Like the text, they leave out the end token and the stop string.
    """
    entries, length = row.get("logprobs", []), len(row["text"])
    if not all("bytes" in entry for entry in entries):  # Earlier releases stored only `token`.
        offsets = accumulate((len(entry["token"]) for entry in entries), initial=0)
        return [e | {"offset": min(at, length)} for e, at in zip(entries, offsets, strict=False)]
    data = bytes(byte for entry in entries for byte in entry["bytes"])
    characters = list(_character_of_each_byte(data))
    end, start, kept = bisect_left(characters, length), 0, []
    for entry in entries:
        if start < end:
            inside = bytes(entry["bytes"][: end - start])
            kept.append(entry | spelled(inside) | {"offset": characters[start]})
        start += len(entry["bytes"])
    return kept


def _logprob(entry: Row) -> float:
    return _IMPOSSIBLE if entry["logprob"] is None else float(entry["logprob"])


def _tool_call(call: Row) -> Row:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _message(row: Row) -> Row:
    message = {"role": "assistant", "content": row.get("content", row["text"]), "refusal": None}
    if "reasoning" in row:
        message |= dict.fromkeys(TEXT_FIELDS["reasoning"], row["reasoning"])
    if calls := row.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = list(map(_tool_call, calls))
    return message


def _chat_choice(row: Row) -> Row:
    def token(entry: Row) -> Row:
        spelling = None if "\ufffd" in entry["token"] else list(entry["token"].encode())
        return {
            "token": entry["token"],
            "logprob": _logprob(entry),
            "bytes": entry.get("bytes", spelling),
        }

    content = [
        token(entry) | {"top_logprobs": list(map(token, entry["top"]))}
        for entry in _entries_in_text(row)
    ]
    awaits_tools = row["finish_reason"] == "stop" and row.get("tool_calls")
    return {
        "finish_reason": "tool_calls" if awaits_tools else row["finish_reason"],
        "message": _message(row),
        "logprobs": {"content": content, "refusal": None} if "logprobs" in row else None,
    }


def _alternatives(entry: Row) -> dict[str, float]:
    """Returns the likeliest tokens by their text, or by their id where the text is taken."""
    alternatives = {}
    for other in entry["top"]:
        if other["token_id"] == entry["token_id"]:
            name = entry["token"]
        elif (name := other["token"]) == entry["token"] or name in alternatives:
            name = f"token_id:{other['token_id']}"
        alternatives[name] = _logprob(other)
    return alternatives


def _text_choice(row: Row) -> Row:
    entries = _entries_in_text(row)
    logprobs = {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": list(map(_logprob, entries)),
        "top_logprobs": list(map(_alternatives, entries)),
        "text_offset": [entry["offset"] for entry in entries],
    }
    return {
        "finish_reason": row["finish_reason"],
        "text": row["text"],
        "logprobs": logprobs if "logprobs" in row else None,
    }


def choice(row: Row, index: int, is_chat: bool) -> Row:
    extras = {key: row[key] for key in _EXTRA_KEYS if key in row}
    content = _chat_choice(row) if is_chat else _text_choice(row)
    return {"index": index, **content, **extras}


def usage(rows: list[Row]) -> Row:
    """A prompt counts once, however many samples it has."""
    read = sum({row["index"]: row["request"]["prompt_tokens"] for row in rows}.values())
    written = sum(len(row["token_ids"]) for row in rows)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def heading(key: object, created: float, model: str, is_chat: bool) -> Row:
    """Gives the fields that name a completion. Its id ends with `key`."""
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{key}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(created),
        "model": model,
    }


def completion(head: Row, rows: list[Row], is_chat: bool) -> Row:
    """`head` is the completion's `heading`, and `rows` are its samples in order."""
    choices = [choice(row, index, is_chat) for index, row in enumerate(rows)]
    return head | {"choices": choices, "usage": usage(rows)}
