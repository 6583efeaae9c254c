"""Puts a report together: its verdict and tables, with the notes that explain them."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pandas as pd

from specfed_mpi.errors import InputError, printable
from specfed_mpi.report import tables
from specfed_mpi.report.breakdown import breakdown_table, output_table, split_runs
from specfed_mpi.report.grading import default_metrics
from specfed_mpi.report.intervals import FEWEST_RESAMPLED
from specfed_mpi.report.likelihood import likelihood_table, weights_table
from specfed_mpi.report.overview import describe
from specfed_mpi.report.quality import quality_table
from specfed_mpi.report.readable import readable
from specfed_mpi.report.runs import Run
from specfed_mpi.report.shares import agreement_table, share_table
from specfed_mpi.report.verdict import verdict

_DIFFERENCE_NOTE = (
    "A difference is taken on the prompts that both sides have. It is clear where its interval "
    "leaves out 0"
)
_NOTES = {
    "Likelihood": f"Fewer bits mean that the text was better predicted. {_DIFFERENCE_NOTE}.",
    "Best fixed weights": "These weights are for --combine mean. Their gain is in bits per byte, "
    "on prompts that they were not fitted on.",
    "Quality": "Scores run from 0 to 100, and higher is better. Reasoning is not graded. "
    f"{_DIFFERENCE_NOTE}, or its p-value is below 0.05.",
    "Share of the answers": "An answer counts for the worker with the most weight in it.",
    "Agreement": "A worker agrees where it would have drawn the ensemble's token on its own, with "
    "the same random numbers.",
    "Speed": "A round is one exchange with the workers, in which they check drafted tokens.",
    "Audit": "The audit measures what keeping each worker's K likeliest tokens would have done. "
    "Its figures are means over the generated positions.",
}
_WARM_CACHE_NOTE = (
    "No times are given for {}: a member's run that did not start on an empty cache may have "
    "found its prompts already read, and would look too fast."
)
_BREAKDOWN_NOTE = "A difference is from the first row with the same value."
_FEW_PROMPTS_NOTE = f"Most scores need at least {FEWEST_RESAMPLED} prompts to have an interval."


class Section(NamedTuple):
    title: str
    table: pd.DataFrame  # of text
    notes: list[str]


@dataclass(frozen=True)
class Report:
    """The sections are in groups, because the page has figures between them."""

    runs: list[Run]
    verdict: str | None
    overview: list[str]
    quality: pd.DataFrame
    results: list[Section]
    details: list[Section]
    costs: list[Section]

    def text(self) -> str:
        blocks = [printable(self.verdict)] if self.verdict else []
        blocks.append(printable("\n".join(["What was run", *self.overview])))
        for title, table, notes in (*self.results, *self.details, *self.costs):
            blocks.append("\n".join([printable(title), table.to_string(), *map(printable, notes)]))
        return "\n\n".join(blocks)


def _section(title: str, table: pd.DataFrame, *notes: str, is_wide: bool = False) -> list[Section]:
    """An empty table has no section. A wide table is turned, to have a column for each run."""
    if table.empty:
        return []
    shown = readable(table).T if is_wide else readable(table)
    has_few = "prompts" in table and not is_wide and table["prompts"].min() < FEWEST_RESAMPLED
    every_note = [_NOTES.get(title), *notes, _FEW_PROMPTS_NOTE if has_few else None]
    return [Section(title, shown, list(filter(None, every_note)))]


def _breakdown(
    runs: list[Run], column: str, metrics: list[str], input_path: str | None
) -> list[Section]:
    table = partial(breakdown_table, split_runs(runs, column, input_path))
    quality = table(partial(quality_table, metrics=metrics))
    return [
        *_section(f"Likelihood by {column}", table(likelihood_table), _BREAKDOWN_NOTE),
        *_section(f"Quality by {column}", quality, _BREAKDOWN_NOTE),
        *_section(f"Share of the answers by {column}", table(share_table)),
        *_section(f"Outputs by {column}", table(output_table)),
    ]


def build_report(
    runs: list[Run], metrics: list[str] | None, columns: list[str], input_path: str | None
) -> Report:
    """`columns` are those to break the results down by."""
    chosen = list(dict.fromkeys(metrics or default_metrics(runs)))
    quality, likelihood = quality_table(runs, chosen), likelihood_table(runs)
    if metrics and quality.empty:
        raise InputError("--metric needs a run made with --references or --reference-field.")
    signatures = {row["metric"]: row["signature"] for _, row in quality.iterrows()}
    untimed = ", ".join(run.label for run in runs if not run.has_true_times)
    return Report(
        runs,
        verdict(runs, quality, likelihood),
        [describe(run) for run in runs if not run.is_member],
        quality,
        results=[
            *_section("Likelihood", likelihood),
            *_section("Best fixed weights", weights_table(runs)),
            *_section("Quality", quality, *(f"{m}: {text}" for m, text in signatures.items())),
        ],
        details=[
            *_section("Share of the answers", share_table(runs)),
            *(part for column in columns for part in _breakdown(runs, column, chosen, input_path)),
            *_section("Agreement", agreement_table(runs)),
            *_section("Settings that differ", tables.settings_table(runs), is_wide=True),
            *_section(
                "Speed",
                tables.speed_table(runs),
                untimed and _WARM_CACHE_NOTE.format(untimed),
                is_wide=True,
            ),
        ],
        costs=[
            *_section("Workers", tables.worker_table(runs)),
            *_section("Audit", tables.audit_table(runs)),
        ],
    )
