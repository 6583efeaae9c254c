"""Is the ensemble better than its members? One sentence."""

from typing import Any

import pandas as pd

from specfed_mpi.records.folder import is_finished
from specfed_mpi.report.runs import Run

_FEWEST_RESAMPLED = 10  # prompts, below which a bootstrap's interval is far too narrow


def _is_clear(rival: Any) -> bool:
    if pd.notna(p := rival.get("p")):
        return bool(p < 0.05)
    excludes_zero = rival["paired low"] > 0 or rival["paired high"] < 0
    return bool(excludes_zero and rival["paired prompts"] >= _FEWEST_RESAMPLED)


def verdict(runs: list[Run], quality: pd.DataFrame, likelihood: pd.DataFrame) -> str | None:
    """By the first metric. A first run without members is held against the other runs."""
    first = runs[0]
    if first.label in likelihood.index:
        table, metric, column, sign = likelihood, "bits per byte", "bits/byte", -1
    elif first.label in quality.index:
        metric, column, sign = quality["metric"].iloc[0], "score", 1
        table, metric = quality[quality["metric"] == metric], f"'{metric}' score"
    else:
        return "There is no verdict without references." if first.settings["with_members"] else None
    members = table[table.index.isin(list(first.member_labels.values()))]
    rivals = table.iloc[1:] if members.empty else members
    rivals = rivals[rivals["minus first"].notna()] if "minus first" in rivals else rivals.iloc[:0]
    if rivals.empty or (not members.empty and len(members) < len(first.member_labels)):
        hint = "To compare the ensemble with its members, run it with --with-members."
        return hint if first.member_labels else None
    subject, kind = (first.label, "other run") if members.empty else ("the ensemble", "member")
    leads = sign * rivals["minus first"]
    clear = rivals.apply(_is_clear, axis=1)
    beating = leads[clear & (leads > 0)]
    name = (leads if beating.empty else beating).idxmax()
    figures = (
        f"{metric} {table[column].iloc[0]:.4g} against {rivals[column][name]:.4g} for {name}, on "
        f"{rivals['paired prompts'][name]:.0f} prompts"
    ) + ("" if all(is_finished(run.folder) for run in runs) else " so far")
    if not beating.empty:
        return f"Worse: {subject} loses to {'a' if kind == 'member' else 'an'} {kind} ({figures})."
    if (clear & (leads < 0)).all():
        return f"Better: {subject} beats every {kind} ({figures})."
    return f"Too few prompts to tell whether {subject} beats the best {kind} ({figures})."
