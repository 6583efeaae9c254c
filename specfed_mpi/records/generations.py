"""Reads and writes generations.jsonl, which gets one durable line for each finished sample."""

import json
import os
import shutil
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from specfed_mpi.errors import InputError
from specfed_mpi.records.atomic import replacing, sync_folder

FILE_NAME = "generations.jsonl"
# JSON allows these characters in a string, but str.splitlines and some editors break lines at them.
_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _scan(folder: Path) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Yields each line's start, end and row. A last line with no newline is unfinished."""
    path, offset = folder / FILE_NAME, 0
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            try:
                row = json.loads(line)
                row["index"], row["sample"], row["text"]
            except ValueError, KeyError, TypeError:
                raise InputError(
                    f"{path}, line {number} is damaged. Delete that line to generate it again."
                ) from None
            yield offset, (offset := offset + len(line)), row


def read_generations(folder: Path) -> Iterator[dict[str, Any]]:
    return (row for _, _, row in _scan(folder))


class GenerationLog:
    def __init__(self, folder: Path) -> None:
        # Earlier attempts finished these (index, sample) pairs.
        self.earlier: set[tuple[int, int]] = set()
        self._path, self._size = folder / FILE_NAME, 0
        for _, end, row in _scan(folder):
            self.earlier.add((row["index"], row["sample"]))
            self._size = end

    def open(self) -> None:
        with self._path.open("ab") as file:
            file.truncate(self._size)
        sync_folder(self._path.parent)

    def append(self, rows: list[dict[str, Any]]) -> None:
        lines = (json.dumps(row, ensure_ascii=False).translate(_ESCAPES) + "\n" for row in rows)
        with self._path.open("ab") as file:
            file.write("".join(lines).encode())
            file.flush()
            os.fsync(file.fileno())


def write_in_order(sources: list[Path], target: Path) -> None:
    """Copies the sources' lines to the target folder in input order, holding only their offsets."""
    offsets = array("q")
    with replacing(target / FILE_NAME) as out, tempfile.TemporaryFile(dir=target) as joined:
        # The files are joined first, since there can be more of them than may be open at once.
        for folder in sources:
            offsets.extend(
                number
                for start, _, row in _scan(folder)
                for number in (row["index"], row["sample"], joined.tell() + start)
            )
            with (folder / FILE_NAME).open("rb") as file:
                shutil.copyfileobj(file, joined)
        table = np.frombuffer(offsets, np.int64).reshape(-1, 3)
        for start in table[np.lexsort((table[:, 1], table[:, 0])), 2]:
            joined.seek(start)
            out.write(joined.readline())
