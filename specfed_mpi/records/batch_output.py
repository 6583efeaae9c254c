"""batch_output.jsonl: the answers to an OpenAI batch file, in OpenAI's own format."""

import json
from datetime import datetime
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from specfed_mpi.records.atomic import replacing
from specfed_mpi.records.generations import read_generations
from specfed_mpi.records.manifest import Manifest

FILE_NAME = "batch_output.jsonl"
Row = dict[str, Any]


def _chat_choice(row: Row) -> Row:
    def token(entry: Row) -> Row:
        is_whole = "\ufffd" not in entry["token"]
        spelling = list(entry["token"].encode()) if is_whole else None
        return {
            "token": entry["token"],
            "logprob": entry["logprob"],
            "bytes": entry.get("bytes", spelling),
        }

    content = [
        token(e) | {"top_logprobs": list(map(token, e["top"]))} for e in row.get("logprobs", [])
    ]
    return {
        "message": {"role": "assistant", "content": row["text"], "refusal": None},
        "logprobs": {"content": content, "refusal": None} if "logprobs" in row else None,
    }


def _text_choice(row: Row) -> Row:
    entries = row.get("logprobs", [])
    logprobs = {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{t["token"]: t["logprob"] for t in e["top"][::-1]} for e in entries],
        "text_offset": list(accumulate((len(e["token"]) for e in entries), initial=0))[:-1],
    }
    return {"text": row["text"], "logprobs": logprobs if "logprobs" in row else None}


def _answer(rows: list[Row], manifest: Manifest) -> Row:
    """rows: the samples of one request."""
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
    """From generations that are in order."""
    requested = (row for row in read_generations(folder) if "request" in row)
    with replacing(folder / FILE_NAME) as out:
        for _, rows in groupby(requested, lambda row: row["index"]):
            out.write(json.dumps(_answer(list(rows), manifest)).encode() + b"\n")
