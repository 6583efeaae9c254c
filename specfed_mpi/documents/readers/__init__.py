"""Turns a file into text. Each kind's module, and so its library, is imported on first use."""

import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from specfed_mpi.documents.faults import Unusable

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_READERS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "plain"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    ".pdf": "pdf",
    ".docx": "word",
    **dict.fromkeys(_TABLE_SUFFIXES, "table"),
}
_DAMAGED = "Is damaged, has a password, or is not what its ending says. Save it again."


def reader_of(name: str) -> str:
    """Returns the name of the module that reads such a file."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix == ".gz" and stem.endswith(_TABLE_SUFFIXES):
        return "table"
    if suffix not in _READERS:
        raise Unusable(f"Is of an unknown kind. Save it as one of {' '.join(_READERS)}.")
    return _READERS[suffix]


def read_texts(name: str, path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Yields a name and a text: one pair for a document, and one for each row of a table."""
    kind = reader_of(name)
    reader = import_module(f"{__name__}.{kind}")
    try:
        if kind == "table":
            yield from reader.read_rows(name, path, encoding)
        else:
            yield name, reader.read_text(path, encoding)
    except Unusable, MemoryError:
        raise
    except Exception:
        # Libraries raise errors of many types for a damaged file, and their messages quote it.
        raise Unusable(_DAMAGED) from None
