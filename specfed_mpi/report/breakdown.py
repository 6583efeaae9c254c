"""Splits runs by the value of a column, and gives the report's main tables for each part."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from specfed_mpi.prompts.columns import MISSING, as_text, look_up
from specfed_mpi.report.inputs import input_column
from specfed_mpi.report.runs import Row, Run

_MOST_VALUES = 50
_NO_VALUE = "(none)"


def _values(runs: list[Run], column: str, input_path: str | None) -> list[list[str]]:
    """Returns the column's text for each row of each run. The output's column comes first."""
    values: list[list[Any]] = [[look_up(row, column) for row in run.rows()] for run in runs]
    if all(value is MISSING for of_run in values for value in of_run):
        values = []
        for run in runs:
            if not (run.is_member and values):  # A member follows its ensemble, on the same input.
                by_index = input_column(run, column, input_path)
            values.append([by_index.get(row["index"]) for row in run.rows()])
    return [
        [_NO_VALUE if value is MISSING else as_text(value) or _NO_VALUE for value in of_run]
        for of_run in values
    ]


def _sorting_key(value: str) -> tuple[bool, float, str]:
    """Numbers come first, in their order as numbers."""
    is_number = value.removeprefix("-").replace(".", "", 1).isdecimal()
    return not is_number, float(value) if is_number else 0, value


def split_runs(runs: list[Run], column: str, input_path: str | None = None) -> dict[str, list[Run]]:
    """Returns, for each value of the column, the runs with only the rows that have that value.

    The column is a key of the output rows, or else a column of the input. Where there are too many
    values to read, the rarest are pooled.
    """
    values = _values(runs, column, input_path)
    counts = Counter(value for of_run in values for value in of_run)
    shown = sorted((value for value, _ in counts.most_common(_MOST_VALUES)), key=_sorting_key)
    pooled = f"({len(counts) - len(shown):,} rarer values)"
    parts: dict[str, list[Run]] = {value: [] for value in shown}
    for run, of_run in zip(runs, values, strict=True):
        rows: dict[str, list[Row]] = defaultdict(list)
        for row, value in zip(run.rows(), of_run, strict=False):  # A running job adds rows.
            rows[value if value in parts else pooled].append(row)
        for value, selected in rows.items():
            parts.setdefault(value, []).append(run.with_rows(selected))
    return parts


def breakdown_table(
    parts: dict[str, list[Run]], table_of: Callable[[list[Run]], pd.DataFrame]
) -> pd.DataFrame:
    """Joins one table's rows for all the parts, under an index of (value, run)."""
    tables = {value: table for value, runs in parts.items() if not (table := table_of(runs)).empty}
    return pd.concat(tables) if tables else pd.DataFrame()


def output_table(runs: list[Run]) -> pd.DataFrame:
    """Counts each run's samples, and how they ended."""
    table = {}
    for run in runs:
        reasons = Counter(row["finish_reason"] for row in run.rows())
        table[run.label] = {
            "samples": reasons.total(),
            "cut by length": reasons["length"],
            "errors": reasons["error"],
            "mean tokens": np.mean([len(row["token_ids"]) for row in run.rows()]),
        }
    return pd.DataFrame.from_dict(table, orient="index")
