"""Turns the report's numeric tables into text: plain headings, and one cell for each interval."""

from typing import Any

import pandas as pd

from specfed_mpi.errors import printable
from specfed_mpi.report.intervals import FEWEST_RESAMPLED

_FOR_PROGRAMS = ["signature", "prompts to settle", "is resampled"]
# Each estimate's column, and those of its interval's ends.
_INTERVALS = {
    "score": ["low", "high"],
    "bits/byte": ["low", "high"],
    "gain": ["low", "high"],
    "difference": ["difference low", "difference high"],
}
_HEADINGS = {
    "p": "p-value",
    "bits/byte": "bits per byte",
    "shared prompts": "prompts compared",
    "fitted": "best fixed weights",
    "bits/byte as run": "bits per byte as run",
    "fitted, held out": "with these weights",
    "% of tokens": "% of tokens that it would have drawn alone",
    "empty": "empty outputs",
    "tokens/s": "tokens per second",
    "first token (median s)": "seconds to the first token (median)",
    "acceptance": "share of drafted tokens accepted",
    "tokens/round": "tokens per sample in a round",
    "bytes/token": "bytes from the workers per token",
    "bytes/position": "bytes from a worker per position that it scored",
    "times fewer than dense": "times fewer bytes than whole distributions",
    "bias bound": "upper bound on the bias from compression (mean L1)",
    "compute (s)": "seconds computing",
    "share of the wait as slowest": "share of the waiting that was for this worker",
    "uplink (bytes)": "bytes sent",
    "k": "K",
    "epsilon": "probability cut off (ε)",
    "bias": "bias (Δ, L1)",
    "acceptance_shift": "shift of the acceptance rate, absolute",
    "signed_acceptance_shift": "shift, with its sign",
    "bytes": "bytes per position",
    "violations": "positions that break a bound",
}


def _cell(value: Any, digits: int) -> str:
    if pd.isna(value):
        return "-"
    if isinstance(value, str):
        return printable(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{digits}g}"


def _estimate_cell(value: float, low: float, high: float, style: str) -> str:
    if pd.isna(value):
        return "-"
    return f"{value:{style}}" + ("" if pd.isna(low) else f" ({low:{style}} to {high:{style}})")


def _label(label: str | tuple[str, ...]) -> str:
    """A breakdown's rows are labelled by a value and a run."""
    return printable(label if isinstance(label, str) else " · ".join(label)).replace("\n", " ")


def _without_unreliable_intervals(table: pd.DataFrame) -> pd.DataFrame:
    """Blanks the intervals that come from resampling too few prompts."""
    table = table.copy()
    for count, estimate in [("prompts", "score"), ("shared prompts", "difference")]:
        if count in table and _INTERVALS[estimate][0] in table:
            is_unreliable = (table[count] < FEWEST_RESAMPLED) & table.get("is resampled", True)
            ends = table.columns.intersection(_INTERVALS[estimate])
            table.loc[is_unreliable.to_numpy(), ends] = float("nan")
    return table


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Returns one of the report's tables as the report shows it."""
    table = _without_unreliable_intervals(table)
    table = table.drop(columns=_FOR_PROGRAMS, errors="ignore").dropna(axis=1, how="all")
    is_in_bits = any("bits" in column for column in table.columns)
    ends = {end for name, pair in _INTERVALS.items() if name in table for end in pair}
    columns = {}
    for name in (name for name in table.columns if name not in ends):
        heading = _HEADINGS.get(name, name)
        if name == "difference" and table.index.nlevels == 1:
            heading = f"difference from {_label(table.index[0])}"
        # A table of settings has text under names such as `score`.
        if name in _INTERVALS and pd.api.types.is_numeric_dtype(table[name]):
            style = ("+" if name == "difference" else "") + (".4f" if is_in_bits else ".1f")
            estimates = table.reindex(columns=[name, *_INTERVALS[name]]).to_numpy()
            cells = [_estimate_cell(value, low, high, style) for value, low, high in estimates]
            heading += " (95% interval)" * (_INTERVALS[name][0] in table)
        else:
            cells = [_cell(value, 4 if is_in_bits else 3) for value in table[name]]
        columns[heading] = cells
    return pd.DataFrame(columns, index=list(map(_label, table.index)))
