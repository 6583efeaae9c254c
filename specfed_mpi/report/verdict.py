"""Says whether the ensemble is better than its members, and what would settle an open verdict."""

import math
from typing import Any

import pandas as pd

from specfed_mpi.records.folder import is_finished
from specfed_mpi.report.intervals import FEWEST_RESAMPLED
from specfed_mpi.report.runs import Run


def _is_clear(rival: Any) -> bool:
    if pd.notna(p := rival.get("p")):
        return bool(p < 0.05)
    excludes_zero = rival["difference low"] > 0 or rival["difference high"] < 0
    return bool(excludes_zero and rival["shared prompts"] >= FEWEST_RESAMPLED)


def _what_would_settle(undecided: pd.DataFrame, leads: pd.Series) -> str:
    """One rival that is shown to be ahead settles the verdict; otherwise all must be behind."""
    needed = undecided["prompts to settle"]
    count = needed[leads > 0].min() if (leads > 0).any() else needed.max()
    if math.isinf(count):
        return "The scores are level, so there is no telling how many prompts would part them."
    count = math.floor(max(count, undecided["shared prompts"].max() + 1))
    step = 10 ** max(len(str(count)) - 2, 0)  # The estimate is rounded up to two digits.
    return f"If that gap is real, about {-(-count // step) * step:,} prompts in all would show it."


def verdict(runs: list[Run], quality: pd.DataFrame, likelihood: pd.DataFrame) -> str | None:
    """Judges by the first metric. A first run without members is held against the other runs."""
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
    rivals = rivals[rivals["difference"].notna()] if "difference" in rivals else rivals.iloc[:0]
    if rivals.empty or (not members.empty and len(members) < len(first.member_labels)):
        if not first.member_labels:
            return None
        if first.settings["score"]:
            return "There is no verdict, since some worker skipped a text or gave it no chance."
        if first.settings["with_members"]:
            return "There is no verdict until each member has answered some of these prompts."
        return "To compare the ensemble with its members, run it with --with-members."
    subject, kind = (first.label, "other run") if members.empty else ("the ensemble", "member")
    leads = sign * rivals["difference"]
    clear = rivals.apply(_is_clear, axis=1)

    def figures(among: pd.Series) -> str:
        best = leads[among].idxmax()
        return (
            f"{metric} {table[column].iloc[0]:.4g} against {rivals[column][best]:.4g} for {best}, "
            f"on {rivals['shared prompts'][best]:,.0f} prompts"
        ) + ("" if all(is_finished(run.folder) for run in runs) else " so far")

    if (beating := clear & (leads > 0)).any():
        article = "a" if kind == "member" else "an"
        return f"Worse: {subject} loses to {article} {kind} ({figures(beating)})."
    if clear.all():
        return f"Better: {subject} beats every {kind} ({figures(clear)})."
    return (
        f"Too few prompts to tell whether {subject} beats every {kind} ({figures(~clear)}). "
        + _what_would_settle(rivals[~clear], leads[~clear])
    )
