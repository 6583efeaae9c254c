"""batch_output.jsonl: the answers to an OpenAI batch file, in OpenAI's own format."""

import codecs
import json
from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from specfed_mpi.records.atomic import replacing
from specfed_mpi.records.generations import read_generations
from specfed_mpi.records.manifest import Manifest

FILE_NAME = "batch_output.jsonl"
_IMPOSSIBLE = -9999.0  # OpenAI writes this for the logarithm of 0.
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
    return {
        "message": {"role": "assistant", "content": row["text"], "refusal": None},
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
    return {"text": row["text"], "logprobs": logprobs if "logprobs" in row else None}


def _answer(rows: list[Row], manifest: Manifest) -> Row:
    """Returns the answer to one request, whose samples are the rows."""
    request, index = rows[0]["request"], rows[0]["index"]
    answer = {"id": f"batch_req_{index}", "custom_id": request["custom_id"]}
    if errors := [row["error"] for row in rows if "error" in row]:
        return answer | {"response": None, "error": {"code": "not_run", "message": errors[0]}}
    is_chat, written = "chat" in request["url"], sum(len(row["token_ids"]) for row in rows)
    choice = _chat_choice if is_chat else _text_choice
    body = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{index}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(datetime.fromisoformat(manifest["date"]).timestamp()),
        "model": "+".join(worker["name"] for worker in manifest["workers"]),
        "choices": [
            {"index": row["sample"], "finish_reason": row["finish_reason"], **choice(row)}
            for row in rows
        ],
        "usage": {
            "prompt_tokens": request["prompt_tokens"],
            "completion_tokens": written,
            "total_tokens": request["prompt_tokens"] + written,
        },
    }
    response = {"status_code": 200, "request_id": f"req_{index}", "body": body}
    return answer | {"response": response, "error": None}


def write_batch_output(folder: Path, manifest: Manifest) -> None:
    """Writes the file from the folder's generations, which must be in input order."""
    requested = (row for row in read_generations(folder) if "request" in row)
    with replacing(folder / FILE_NAME) as out:
        for _, rows in groupby(requested, lambda row: row["index"]):
            out.write(json.dumps(_answer(list(rows), manifest)).encode() + b"\n")
