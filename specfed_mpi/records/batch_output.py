"""batch_output.jsonl: the answers to an OpenAI batch file, in OpenAI's own format."""

import json
from datetime import datetime
from itertools import groupby
from pathlib import Path

from specfed_mpi.records.atomic import replacing
from specfed_mpi.records.generations import read_generations
from specfed_mpi.records.manifest import Manifest
from specfed_mpi.records.openai_format import Row, completion, heading
from specfed_mpi.records.openai_format import spelled as spelled

FILE_NAME = "batch_output.jsonl"


def _answer(rows: list[Row], manifest: Manifest) -> Row:
    """Returns the answer to one request, whose samples are the rows."""
    request, index = rows[0]["request"], rows[0]["index"]
    answer = {"id": f"batch_req_{index}", "custom_id": request["custom_id"]}
    if errors := [row["error"] for row in rows if "error" in row]:
        return answer | {"response": None, "error": {"code": "not_run", "message": errors[0]}}
    is_chat, created = "chat" in request["url"], datetime.fromisoformat(manifest["date"])
    model = "+".join(worker["name"] for worker in manifest["workers"])
    body = completion(heading(index, created.timestamp(), model, is_chat), rows, is_chat)
    response = {"status_code": 200, "request_id": f"req_{index}", "body": body}
    return answer | {"response": response, "error": None}


def write_batch_output(folder: Path, manifest: Manifest) -> None:
    """Writes the file from the folder's generations, which must be in input order."""
    requested = (row for row in read_generations(folder) if "request" in row)
    with replacing(folder / FILE_NAME) as out:
        for _, rows in groupby(requested, lambda row: row["index"]):
            out.write(json.dumps(_answer(list(rows), manifest)).encode() + b"\n")
