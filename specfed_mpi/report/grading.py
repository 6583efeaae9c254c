"""Each sample's own score against its references."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from specfed_mpi.records.generations import read_generations
from specfed_mpi.report.answers import numeric_answer
from specfed_mpi.report.runs import Run

# For right-or-wrong metrics: what is taken from a text, given whether it was cut off, and compared.
MATCHES: dict[str, tuple[Callable[[str, bool], Any], str]] = {
    "exact": (lambda text, _: text.strip(), "equal but for surrounding white space"),
    "number": (numeric_answer, "the marked answer, else a whole text's last number"),
}
METRICS = ("bleu", "chrf", *MATCHES)


class Answer(NamedTuple):
    prompt: int
    sample: int
    references: tuple[str, ...]
    text: str
    is_cut: bool

    def extracted(self, metric: str) -> Any:
        return MATCHES[metric][0](self.text, self.is_cut)

    def is_right(self, metric: str) -> bool:
        own, key = self.extracted(metric), MATCHES[metric][0]
        return own is not None and any(own == key(text, False) for text in self.references)


def member_choice(row: dict[str, Any], worker: int) -> str:
    """What one worker alone would have chosen."""
    logprobs = [own[worker] for own in row.get("choice_worker_logprobs", [])]
    scored = [(log, -number) for number, log in enumerate(logprobs) if log is not None]
    return str(row["choices"][-max(scored)[1]]) if scored else ""


def answer_of(row: dict[str, Any], worker: int | None = None) -> Answer:
    references = row.get("reference") or ()
    text = row["text"] if worker is None else member_choice(row, worker)
    return Answer(
        row["index"],
        row["sample"],
        (references,) if isinstance(references, str) else tuple(references),
        "" if row["finish_reason"] == "error" else text,
        row["finish_reason"] == "length",
    )


def answers_of(run: Run, worker: int | None = None) -> list[Answer]:
    """Those that have a reference. A text that --score was given is no answer."""
    rows = () if run.settings["score"] else read_generations(run.folder)
    return [answer for row in rows if (answer := answer_of(row, worker)).references]


def default_metrics(runs: list[Run], answers: list[Answer]) -> list[str]:
    if all(run.settings["choices_field"] for run in runs):
        return ["exact"]
    is_gsm8k = all("####" in answer.references[0] for answer in answers)
    return ["number"] if is_gsm8k else ["chrf", "bleu"]


def sample_scores(run: Run, metrics: list[str] | None = None) -> pd.DataFrame:
    """A row for each sample with a reference, with True or False, or a score from 0 to 100."""
    answers = answers_of(run)
    table = {"index": [a.prompt for a in answers], "sample": [a.sample for a in answers]}
    columns: dict[str, list[Any]] = dict(table)
    for name in metrics or default_metrics([run], answers):
        if name in MATCHES:
            extracted = (answer.extracted(name) for answer in answers)
            columns["answer"] = [None if value is None else str(value) for value in extracted]
            columns[name] = [answer.is_right(name) for answer in answers]
        else:
            metric = BLEU(effective_order=True) if name == "bleu" else CHRF()
            columns[name] = [metric.sentence_score(a.text, a.references).score for a in answers]
    return pd.DataFrame(columns)
