"""Reads a table whose rows are documents, in the formats that prompts may have."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specfed_mpi.documents.faults import Unusable, first_few
from specfed_mpi.documents.readers.plain import HOLDS_NUL, wrong_encoding
from specfed_mpi.errors import InputError
from specfed_mpi.prompts.files import InputFile, is_blank

MAX_ID_LENGTH = 512  # characters; an id leaves the host, and a longer one is probably the text
_REPEATED_COLUMN = "Names a column twice. Rename one of them."
_NO_TEXT_COLUMN = (
    "Has no column `text`. Give that name to the column with the documents' text, in the table's "
    "first line, or rename the file to .txt to read all of it as text."
)


def _without_content(error: InputError, path: Path, encoding: str) -> Unusable:
    """InputFile's messages may quote the file, so only their place and their kind are kept."""
    message = str(error).removeprefix(str(path))
    advice_by_phrase = {
        "holds a NUL character": HOLDS_NUL,
        f"is not {encoding} text": wrong_encoding(encoding),
        "has more cells": "Has a row with more cells than the first line. Quote each cell that "
        "holds the separator, and remove any title above the column names.",
        "broken quotation": "Has a broken quotation. Quote the whole cell, and double each "
        "quotation mark inside it.",
        "names the column": _REPEATED_COLUMN,
        "is not JSON": "Is not valid JSON. A .jsonl file has one object on each line, and a .json "
        "file has one array of objects.",
        "JSON array": "Is not a JSON array of objects. Rename it to .txt to read it as text.",
        "over the limit": "Has a line, or a JSON array, that is too long. Save it as .jsonl with "
        "shorter rows.",
    }
    advice = next(
        (advice for phrase, advice in advice_by_phrase.items() if phrase in message),
        "Is damaged, or is not the table that its ending says. Export it again.",
    )
    place = re.match(r", ((?:line|row|item) \d+)", message)
    return Unusable(advice, place[1] if place else "")


def _cell(row: dict[str, Any], column: str, place: str) -> str:
    value = row.get(column)
    if isinstance(value, (dict, list, bytes)):
        raise Unusable(f"Has a row whose `{column}` is not plain text. Make it a string.", place)
    return "" if is_blank(value) else str(value)


def read_rows(name: str, path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Yields each row's name and text. A row without an `id` is named by its file and line."""
    places_without_text = []
    try:
        for row in InputFile(path, encoding).rows():
            place = row.place.rpartition(", ")[2]
            columns = row.value if isinstance(row.value, dict) else {}
            cells = {column.strip().lower(): value for column, value in columns.items()}
            if len(cells) < len(columns):
                raise Unusable(_REPEATED_COLUMN, place)
            if "text" not in cells:
                raise Unusable(_NO_TEXT_COLUMN, place)
            row_id, text = _cell(cells, "id", place).strip(), _cell(cells, "text", place)
            if len(row_id) > MAX_ID_LENGTH:
                advice = f"Has an `id` of over {MAX_ID_LENGTH} characters. Shorten it."
                raise Unusable(advice, place)
            if text:
                yield row_id or f"{name}, {place}", text
            else:
                places_without_text.append(place)
    except InputError as error:
        raise _without_content(error, path, encoding) from None
    if places_without_text:
        advice = "Has rows whose `text` is empty. Fill them in, or remove them."
        raise Unusable(advice, first_few(places_without_text))
