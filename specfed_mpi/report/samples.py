"""The first prompts' answers, side by side."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import pandas as pd

from specfed_mpi.report.grading import MATCHERS, Answer, answer_of
from specfed_mpi.report.runs import Row, Run
from specfed_mpi.report.shares import drivers

_PROMPTS = 6
_POSITION_COLUMNS = ["index", "sample", "text_end", "from_draft", "source", "agrees"]


class ColouredText(NamedTuple):
    """A stretch of an answer whose tokens all came about in the same way."""

    text: str
    drafting: str = ""  # "drafted", "corrected", or empty if nothing was drafted
    driver: str | None = None  # the name of the worker that drove it


def _pieces(run: Run, row: Row, positions: pd.DataFrame) -> list[ColouredText]:
    tokens = positions[(positions["index"] == row["index"]) & (positions["sample"] == 0)]
    workers = drivers(tokens.filter(like="agrees").to_numpy(), run.weights_of(row))
    names = dict(enumerate(run.worker_names)) if run.member_labels else {}
    pieces: list[ColouredText] = []
    start = 0
    for token, worker in zip(tokens.itertuples(), workers, strict=True):
        drafting = "drafted" if token.from_draft else "corrected" if token.source else ""
        text, start = row["text"][start : token.text_end], token.text_end
        if pieces and (pieces[-1].drafting, pieces[-1].driver) == (drafting, names.get(worker)):
            text = pieces.pop().text + text
        if text:
            pieces.append(ColouredText(text, drafting, names.get(worker)))
    return [*pieces, ColouredText(row["text"][start:])]


def _provenance(run: Run, row: Row) -> list[str]:
    """Names the workers that had a weight in a row's answer, and the passages that they read."""
    if "weights" not in row and "sources" not in row:
        return []
    weights, lines = run.weights_of(row), []
    for worker in sorted(range(len(weights)), key=lambda worker: -weights[worker]):
        names = [str(one["name"]) for one in row.get("sources", []) if one["worker"] == worker]
        if weights[worker]:
            passages = f", read {', '.join(names)}" if names else ""
            lines.append(f"{run.worker_names[worker]}: weight {weights[worker]:.2f}{passages}")
    return lines + ["No worker's passage helped."] * bool(row.get("unsupported"))


def _grade(answer: Answer, metric: str | None) -> dict[str, Any]:
    if metric not in MATCHERS or not answer.references:
        return {}
    grade: dict[str, Any] = {"is_right": answer.is_right(metric)}
    if metric == "number":
        grade["answer"] = "none" if (number := answer.extracted(metric)) is None else str(number)
    return grade


def _cards(run: Run, row: Row, positions: pd.DataFrame, metric: str | None) -> Iterator[Row]:
    """A run of choices holds each member's answer in the ensemble's row."""
    answer, metric = answer_of(run, row), None if run.settings["score"] else metric
    yield _grade(answer, metric) | {
        "label": run.label,
        "pieces": _pieces(run, row, positions),
        "provenance": _provenance(run, row),
        "error": row.get("error"),
        "is_cut": answer.is_cut,
        "logprob": row.get("logprob"),
    }
    for worker, label in run.member_labels.items() if "choices" in row else ():
        answer = answer_of(run, row, worker)
        yield _grade(answer, metric) | {"label": label, "pieces": [ColouredText(answer.text)]}


def side_by_side(runs: list[Run], metric: str | None) -> list[Row]:
    """Returns each of the first prompts, with a card for each run's first sample."""
    groups: dict[tuple[int, str], Row] = {}
    for run in runs:
        positions = run.table("positions", _POSITION_COLUMNS)
        for row in islice((row for row in run.rows() if not row["sample"]), _PROMPTS):
            if not isinstance(prompt := row["prompt"], str):
                prompt = "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
            given = [] if run.settings["score"] else row.get("reference") or []
            references = [given] if isinstance(given, str) else given
            group: Row = {"prompt": prompt, "references": references, "cards": []}
            cards = groups.setdefault((row["index"], prompt), group)["cards"]
            cards += _cards(run, row, positions, metric)
    return list(groups.values())
