"""Pairs a file of references with the prompts, whatever blank lines either has."""

from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.columns import MISSING, look_up, no_column
from specfed_mpi.prompts.files import InputFile, Row


def _occupancy(rows: Iterable[Row]) -> bytes:
    """Returns a byte for each line, which is 0 if the line is blank and otherwise 1."""
    return bytes(row.value is not None for row in rows)


def _value(row: Row, field: str | None) -> Any:
    if not isinstance(row.value, dict):
        return row.value
    if not field:
        raise no_column(row, "name the references' column with --reference-field")
    return None if (value := look_up(row.value, field)) is MISSING else value


def aligned_references(prompts: Iterable[Row], file: InputFile, field: str | None) -> Iterator[Any]:
    """Returns one reference, or None, for each prompt that is not blank."""
    asked, given = _occupancy(prompts).rstrip(b"\0"), _occupancy(file.all_rows())
    prompt_count, reference_count = asked.count(1), given.count(1)
    same_lines = len(given.rstrip(b"\0")) <= len(asked) <= len(given)
    rows: Iterable[Row]
    if prompt_count == reference_count:
        if same_lines and asked != given[: len(asked)] and given[len(asked) - 1]:
            line = next(n for n, (a, b) in enumerate(zip(asked, given, strict=False), 1) if a != b)
            raise InputError(
                f"Line {line} is blank in only one of the prompts and {file.path}, so they could "
                "pair by line or in order. Remove the blank lines that are not meant as gaps."
            )
        rows = file.rows()
    elif same_lines:
        rows = compress(file.all_rows(), asked)
    else:
        raise InputError(
            f"There are {prompt_count} prompts, but {file.path} has {reference_count} references."
        )
    return (_value(row, field) for row in rows)
