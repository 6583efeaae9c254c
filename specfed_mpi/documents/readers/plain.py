"""Reads text and Markdown files."""

from pathlib import Path

from specfed_mpi.documents.faults import Unusable


def wrong_encoding(encoding: str) -> str:
    return f"Is not {encoding} text. Save it as {encoding}, or name its encoding with --encoding."


def read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding)
    except UnicodeError:
        raise Unusable(wrong_encoding(encoding)) from None
    if "\0" in text:  # UTF-16 and binary files often decode without an error.
        raise Unusable(wrong_encoding(encoding))
    return text.replace("\ufeff", "")  # Files that were joined have several byte order marks.
