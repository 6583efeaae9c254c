"""Reads and writes the HDF5 tables of metrics.

A running job adds part files that never change, and merges them into one file when it ends.
"""

import io
import json
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from specfed_mpi.errors import InputError, cause_of
from specfed_mpi.records.atomic import replacing
from specfed_mpi.records.manifest import read_manifest
from specfed_mpi.records.schema import TABLES

FILE_NAME, PARTS = "metrics.h5", "metrics.parts"
FLUSH_SECONDS = 10.0
_BLOCK_ROWS = 32_768

Columns = dict[str, NDArray[Any]]


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    with path.open("rb") as raw:  # HDF5 would lock a file that it opened itself.
        try:
            file = h5py.File(raw)
            if not {"rounds", "positions", "sequences"} <= file.keys():
                raise OSError("its tables are missing")
        except OSError as error:
            raise InputError(f"{path} is not a metrics file: {cause_of(error)}") from None
        with file:
            yield file


def read_attributes(path: Path) -> dict[str, Any]:
    with _reading(path) as file:
        attributes = dict(file.attrs)
    return {k: json.loads(v) if isinstance(v, str) else int(v) for k, v in attributes.items()}


def _layout(folder: Path) -> tuple[list[Path], int]:
    """Returns the files that together hold each row once, and the number of the last part."""
    parts = sorted(folder.glob(f"{PARTS}/*.h5"))
    whole = [folder / FILE_NAME] if (folder / FILE_NAME).exists() else []
    merged = read_attributes(whole[0]).get("last_part", 0) if whole else 0
    parts = [part for part in parts if int(part.stem) > merged]
    return whole + parts, int(parts[-1].stem) if parts else merged


def read_blocks(folder: Path, table: str, names: list[str] | None = None) -> Iterator[Columns]:
    """Yields a table in pieces of bounded size, with those columns of `names` that the run has."""
    for path in _layout(folder)[0]:
        with _reading(path) as file:
            stored = dict(file.get(table, {}))
            if "epsilon" in stored and "weights" not in stored:
                # Format version 1 had one set of weights for the whole run.
                weights = (read_manifest(folder) or read_attributes(path))["settings"]["weights"]
                stored["weights"] = np.broadcast_to(np.float32(weights), stored["epsilon"].shape)
            if "entries" in stored and "agrees" not in stored:  # Version 1 lacked this column.
                stored["agrees"] = np.broadcast_to(np.int8(-1), stored["entries"].shape)
            columns = {name: stored[name] for name in names or TABLES[table] if name in stored}
            rows = max(map(len, columns.values()), default=0)
            for start in range(0, rows, _BLOCK_ROWS):
                yield {name: data[start : start + _BLOCK_ROWS] for name, data in columns.items()}


def read_table(folder: Path, table: str, names: list[str] | None = None) -> Columns:
    blocks = list(read_blocks(folder, table, names))
    return {
        name: np.concatenate([b[name] for b in blocks]) for name in (blocks[0] if blocks else ())
    }


def _append(file: Any, table: str, columns: Columns) -> None:
    for name, values in columns.items():
        if name not in file[table]:
            shape, column = values.shape[1:], TABLES[table][name]
            chunk = (min(max(len(values), 256), 4096), *shape)
            created = file[table].create_dataset(
                name, (0, *shape), column.dtype, maxshape=(None, *shape), chunks=chunk
            )
            created.attrs.update(unit=column.unit, description=column.description)
        data = file[table][name]
        data.resize((start := len(data)) + len(values), axis=0)
        data[start:] = values


@contextmanager
def _creating(raw: Any, attributes: dict[str, Any]) -> Iterator[Any]:
    with h5py.File(raw, "w") as file:
        file.attrs.update(
            {k: v if isinstance(v, int) else json.dumps(v) for k, v in attributes.items()}
        )
        for table in TABLES:
            file.create_group(table, track_order=True)
        yield file


class _DeferredErrors(io.RawIOBase):
    """Holds back a write error, such as a full disk, since HDF5 cannot close a file after one."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.error: OSError | None = None
        self.seek, self.tell, self.readinto = raw.seek, raw.tell, raw.readinto  # type: ignore[method-assign]

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        try:
            while view and not self.error:
                view = view[self._raw.write(view) :]
        except OSError as error:
            self.error = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            self._raw.truncate(size)
        except OSError as error:
            self.error = self.error or error
        return size or 0


def _samples_of(block: Columns) -> list[tuple[int, int]]:
    return list(zip(block["index"].tolist(), block["sample"].tolist(), strict=True))


def keep_only(folder: Path, samples: set[tuple[int, int]], attributes: dict[str, Any]) -> None:
    """Drops the rows of samples whose generation is gone, and which will thus be run again."""
    blocks = read_blocks(folder, "sequences", ["index", "sample"])
    if gone := {sample for block in blocks for sample in _samples_of(block)} - samples:
        merge_metrics([(folder, 0)], folder, attributes, gone)


def merge_metrics(
    sources: list[tuple[Path, int]],
    target: Path,
    attributes: dict[str, Any],
    dropped: set[tuple[int, int]] | None = None,
) -> None:
    """Merges the sources' tables into one file in `target`, without the `dropped` samples.

    Each source is a folder, with the number that its first attempt gets in the target.
    """
    attributes = attributes | {"last_part": _layout(target)[1]}
    with replacing(target / FILE_NAME) as out:
        guarded = _DeferredErrors(out.raw)  # type: ignore[attr-defined]
        try:
            with _creating(guarded, attributes) as file:
                for folder, first_attempt in sources:
                    for table in TABLES:
                        for block in read_blocks(folder, table):
                            if "attempt" in block:
                                block["attempt"] += first_attempt
                            elif dropped:
                                kept = [sample not in dropped for sample in _samples_of(block)]
                                block = {name: values[kept] for name, values in block.items()}
                            _append(file, table, block)
        finally:
            if guarded.error:
                raise guarded.error
    shutil.rmtree(target / PARTS, ignore_errors=True)


class MetricsWriter:
    """Flushes from a thread, so that one long round cannot hold earlier rows back."""

    def __init__(self, folder: Path, attributes: dict[str, Any]) -> None:
        self._folder, self._attributes = folder / PARTS, attributes
        self._folder.mkdir(exist_ok=True)
        self._last_part = _layout(folder)[1]
        self._rows: list[tuple[str, list[dict[str, Any]]]] = []
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._error: Exception | None = None
        self.flush_cpu_seconds = 0.0
        self._thread = threading.Thread(target=self._flush_regularly, daemon=True)
        self._thread.start()

    def add(self, *tables: tuple[str, list[dict[str, Any]]]) -> None:
        """Rows that are added together land in the same part."""
        if self._error:
            raise self._error
        with self._lock:
            self._rows += tables

    def _flush_regularly(self) -> None:
        try:
            while not self._closing.wait(FLUSH_SECONDS):
                self._flush()
                self.flush_cpu_seconds = time.thread_time()
        except Exception as error:
            self._error = error

    def _flush(self) -> None:
        with self._lock:
            waiting, self._rows = self._rows, []
        if not waiting:
            return
        image = io.BytesIO()
        with _creating(image, self._attributes) as file:
            for table, columns in TABLES.items():
                if rows := [row for name, added in waiting if name == table for row in added]:
                    names = [name for name in columns if name in rows[0]]
                    _append(
                        file, table, {name: np.array([r[name] for r in rows]) for name in names}
                    )
        self._last_part += 1
        with replacing(self._folder / f"{self._last_part:08d}.h5") as out:
            out.write(image.getbuffer())

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.add()
        self._flush()
