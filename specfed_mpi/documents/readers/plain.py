"""Reads text and Markdown files."""

from pathlib import Path

from specfed_mpi.documents.faults import Unusable

HOLDS_NUL = (
    "Holds a NUL character, as UTF-16 and binary files do. Save it as plain text without NULs, or "
    "name its encoding with --encoding."
)


def wrong_encoding(encoding: str) -> str:
    return f"Is not {encoding} text. Save it as {encoding}, or name its encoding with --encoding."


def read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding)
    except UnicodeError:
        raise Unusable(wrong_encoding(encoding)) from None
    if "\0" in text:  # UTF-16 and binary files often decode without an error.
        raise Unusable(HOLDS_NUL)
    return text.replace("\ufeff", "")  # Files that were joined have several byte order marks.
