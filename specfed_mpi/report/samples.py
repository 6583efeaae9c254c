"""The first prompts' answers, side by side."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from specfed_mpi.records.generations import read_generations
from specfed_mpi.report.grading import MATCHES, answer_of
from specfed_mpi.report.runs import Run

_PROMPTS = 6
Row = dict[str, Any]


def _pieces(row: Row, positions: Any) -> list[tuple[str, str]]:
    """The text, cut up by how each token came about."""
    own = positions[(positions["index"] == row["index"]) & (positions["sample"] == row["sample"])]
    pieces, start = [], 0
    for end, accepted, source in zip(
        own["text_end"], own["from_draft"], own["source"], strict=True
    ):
        kind = "drafted" if accepted else "corrected" if source else ""
        pieces.append((kind, row["text"][start:end]))
        start = end
    return [*pieces, ("", row["text"][start:])]


def _cards(run: Run, row: Row, positions: Any, metric: str | None) -> Iterator[Row]:
    members = run.member_labels if "choices" in row else {}
    for worker, label in [(None, run.label), *members.items()]:
        answer = answer_of(row, worker)
        pieces = _pieces(row, positions) if worker is None else [("", answer.text)]
        card = {
            "label": label,
            "pieces": pieces,
            "error": row.get("error"),
            "is_cut": answer.is_cut,
        }
        if metric in MATCHES and answer.references and not run.settings["score"]:
            card["is_right"] = answer.is_right(metric)
            if metric == "number":
                card["answer"] = "none" if (own := answer.extracted(metric)) is None else str(own)
        yield card | {"logprob": row.get("logprob") if worker is None else None}


def side_by_side(runs: list[Run], metric: str | None) -> list[Row]:
    """Each prompt, with a card for each run's first sample."""
    groups: dict[tuple[int, str], Row] = {}
    for run in runs:
        firsts = (row for row in read_generations(run.folder) if not row["sample"])
        positions = run.table("positions", ["index", "sample", "text_end", "from_draft", "source"])
        for row in islice(firsts, _PROMPTS):
            if not isinstance(prompt := row["prompt"], str):
                prompt = "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
            reference = None if run.settings["score"] else row.get("reference")
            group: Row = {"prompt": prompt, "reference": reference, "cards": []}
            cards = groups.setdefault((row["index"], prompt), group)["cards"]
            cards += _cards(run, row, positions, metric)
    return list(groups.values())
