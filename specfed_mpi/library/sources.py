"""Remembers a call's input, so that its columns can join the results."""

import os
from pathlib import Path
from typing import Any

from specfed_mpi.command_line import settings_from
from specfed_mpi.errors import InputError


def is_data_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and value.ndim == 2


def is_series(value: Any) -> bool:
    return hasattr(value, "iloc") and value.ndim == 1


def as_data_frame(value: Any) -> Any:
    """Gives a table of pandas, Arrow or polars as pandas' frame, and None for any other value."""
    if is_data_frame(value):
        return value
    if not (hasattr(value, "columns") and hasattr(value, "__arrow_c_stream__")):
        return None
    import pandas as pd
    import pyarrow as pa

    # pandas' own types would turn a column of integers with a gap into floats.
    return pa.table(value).to_pandas(types_mapper=pd.ArrowDtype)


def is_data_set(value: Any) -> bool:
    return hasattr(value, "select") and hasattr(value, "features")


def _version_of(path: str | None) -> tuple[int, int] | None:
    """Gives a regular file's size and time of change."""
    status = os.stat(path) if path and Path(path).is_file() else None
    return (status.st_size, status.st_mtime_ns) if status else None


class Source:
    def __init__(self, rows: Any = None, given: dict[str, Any] | None = None) -> None:
        """`rows` is a list, a data frame or a `Dataset`. Or else `given` names where they are."""
        # The caller may go on to sort or change a frame in place.
        self._rows = rows.copy() if is_data_frame(rows) else rows
        self._given = given or {}
        self._version = _version_of(self._given.get("prompts"))

    def read(self) -> Any:
        """Returns the rows. A file is read again only now, since few callers want its columns."""
        if not self._given:
            return self._rows
        from specfed_mpi.prompts.files import with_numbers
        from specfed_mpi.prompts.selection import input_rows

        path = self._given.get("prompts")
        if path and (not self._version or _version_of(path) != self._version):
            raise InputError(
                f"{path} has changed or is a pipe, so its columns cannot be read again."
            )
        return with_numbers(list(input_rows(settings_from(self._given))))
