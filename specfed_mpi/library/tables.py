"""Joins a call's results to its input's columns, as a data frame or a `Dataset`.

In each function, `positions` says which of the input's `rows` each result came from.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa

from specfed_mpi.library.sources import is_data_frame, is_data_set
from specfed_mpi.records.teacher import arrow_column

Columns = dict[str, list[Any]]
_PREFIX = "input_"


def _input_columns(rows: Any, positions: list[int]) -> Columns:
    """A row that is only a text, a pair or a conversation has no columns."""
    if rows is None:
        return {}
    if is_data_frame(rows):
        rows = rows.to_dict("records")
    chosen: list[Any] = [row if hasattr(row := rows[at], "keys") else {} for at in positions]
    names = dict.fromkeys(name for row in chosen for name in row)
    return {name: [row.get(name) for row in chosen] for name in names}


def _new_names(
    names: Iterable[Any], values_of: Callable[[Any], Iterable[Any]], results: Columns
) -> dict[Any, str]:
    """Names the input's columns in the table. A result's column always keeps its name.

    An input column that the results only repeat, such as `id`, is left out.
    """
    new_names, taken = {}, {*names, *results}
    for name in names:
        new_name = name
        if name in results:
            if _as_json(values_of(name)) == _as_json(results[name]):
                continue
            while new_name in taken:
                new_name = _PREFIX + new_name
            taken.add(new_name)
        new_names[name] = new_name
    return new_names


def _as_json(values: Iterable[Any]) -> list[str | None]:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return [None if v is None else json.dumps(v, ensure_ascii=False, default=plain) for v in values]


def _pandas(values: list[Any]) -> Any:
    """pandas would turn integers with a gap into floats, which rounds a large id."""
    has_gap = any(value is None for value in values)
    is_whole = all(type(value) is int for value in values if value is not None)
    return pd.Series(values, dtype=object if has_gap and is_whole else None).array


def data_frame(rows: Any, positions: list[int], results: Columns) -> Any:
    """A frame that was the input keeps its index and its columns' types."""
    if is_data_frame(rows):
        inputs = rows.iloc[positions]
    else:
        columns = {name: _pandas(v) for name, v in _input_columns(rows, positions).items()}
        inputs = pd.DataFrame(columns, index=range(len(positions)))
    names = _new_names(list(inputs.columns), inputs.__getitem__, results)
    added = {name: _pandas(values) for name, values in results.items()}
    return inputs[list(names)].rename(columns=names).assign(**added)


def _arrow(values: list[Any]) -> Any:
    """Values that share no type, such as texts and conversations, become JSON text."""
    try:
        if any(isinstance(value, np.ndarray) and value.ndim == 2 for value in values):
            return arrow_column(values)
        # `datasets` has no type for a UUID.
        return pa.array([str(v) if isinstance(v, UUID) else v for v in values], from_pandas=True)
    except pa.ArrowException, OverflowError:
        return pa.array(_as_json(values))


def data_set(rows: Any, positions: list[int], results: Columns) -> Any:
    """A `Dataset` that was the input keeps its features, such as the names of its labels."""
    import datasets

    def of_columns(columns: Columns) -> Any:
        arrays = {str(name): _arrow(values) for name, values in columns.items()}
        return datasets.Dataset(pa.table(arrays))

    if is_data_set(rows):
        inputs = rows.with_format(None).select(positions).flatten_indices(keep_in_memory=True)
    else:
        inputs = of_columns(_input_columns(rows, positions))
    if not (names := _new_names(inputs.column_names, inputs.__getitem__, results)):
        return of_columns(results)
    renamed = {name: new for name, new in names.items() if new != name}
    inputs = inputs.select_columns(list(names)).rename_columns(renamed)
    return (
        datasets.concatenate_datasets([inputs, of_columns(results)], axis=1) if results else inputs
    )
