"""A teacher's output: the ensemble's likeliest tokens along a text, as arrays for a trainer.

A row of generations.jsonl holds them packed, so that a run can be resumed and merged like any
other. teacher.parquet is written from those rows.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specfed_mpi.records.atomic import replacing
from specfed_mpi.records.generations import read_generations

FILE_NAME = "teacher.parquet"
_ENTRY = np.dtype([("id", "<i4"), ("logprob", "<f4")])
_NO_TOKEN = (0, -np.inf)  # This fills a position at which fewer than K tokens are possible.
_ENTRIES_PER_GROUP = 2**19  # A row group of about 4 MB bounds the memory of writer and reader.
Arrays = dict[str, NDArray[Any]]


def packed(
    prompt_ids: list[int], tops: list[list[tuple[int, float]]], top_k: int
) -> dict[str, Any]:
    """`tops` has the likeliest tokens, with their log-probabilities, for each scored position."""
    padding = [_NO_TOKEN] * top_k
    entries = np.array([entry for top in tops for entry in (top + padding)[:top_k]], _ENTRY)
    return {"prompt_ids": prompt_ids, "top": b64encode(entries.tobytes()).decode()}


def arrays(row: dict[str, Any]) -> Arrays:
    """Each array has an entry for each of the L input tokens.

    Entry t is about the token that follows token t, as a model's logits at t are.
    """
    prompt, text = row["teacher"]["prompt_ids"], row["token_ids"]
    top = np.frombuffer(b64decode(row["teacher"]["top"]), _ENTRY).reshape(len(text), -1)
    rest = 1 - np.exp(top["logprob"], dtype=np.float64).sum(-1)

    def in_place(scored: NDArray[Any]) -> NDArray[Any]:
        whole = np.zeros((len(prompt) + len(text), *scored.shape[1:]), scored.dtype)
        whole[len(prompt) - 1 : -1] = scored
        return whole

    return {
        "input_ids": np.array(prompt + text, np.int64),  # [L]
        "mask": in_place(np.ones(len(text), bool)),  # [L]
        "top_ids": in_place(top["id"].astype(np.int64)),  # [L, K]
        "top_logprobs": in_place(top["logprob"]),  # [L, K]
        "rest_mass": in_place(rest.clip(0).astype(np.float32)),  # [L]
    }


def arrow_column(values: list[Any]) -> Any:
    """Makes one Arrow column of arrays that are all [L] or all [L, K]. Any of them may be None."""
    import pyarrow as pa

    whole = np.concatenate([value for value in values if value is not None])
    items = pa.array(whole.ravel())
    if whole.ndim == 2:
        items = pa.FixedSizeListArray.from_arrays(items, whole.shape[1])
    ends = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
    absent = pa.array([value is None for value in values])
    return pa.ListArray.from_arrays(ends, items, mask=absent)


def _row_groups(folder: Path) -> Iterator[list[dict[str, Any]]]:
    group, entries = [], 0
    for row in read_generations(folder):
        if "teacher" in row:  # A row that failed has none.
            group.append({"index": row["index"], "sample": row["sample"], **arrays(row)})
            if (entries := entries + group[-1]["top_ids"].size) >= _ENTRIES_PER_GROUP:
                yield group
                group, entries = [], 0
    if group:
        yield group


def write_teacher_file(folder: Path, top_k: int) -> None:
    """Writes the file from the folder's generations, in their order."""
    import pyarrow as pa  # This import is slow, and few runs need it.
    import pyarrow.parquet as pq

    keys = {"index": pa.int64(), "sample": pa.int64()}
    items = {
        "input_ids": pa.int64(),
        "mask": pa.bool_(),
        "top_ids": pa.list_(pa.int64(), top_k),
        "top_logprobs": pa.list_(pa.float32(), top_k),
        "rest_mass": pa.float32(),
    }
    schema = pa.schema(keys | {name: pa.list_(item) for name, item in items.items()})
    with replacing(folder / FILE_NAME) as out, pq.ParquetWriter(out, schema) as writer:
        for group in _row_groups(folder):
            columns = {name: [row[name] for row in group] for name in schema.names}
            columns |= {name: arrow_column(columns[name]) for name in items}
            writer.write_table(pa.table(columns, schema))
