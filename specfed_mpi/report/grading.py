"""Scores each sample against its references."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from specfed_mpi.report import words
from specfed_mpi.report.answers import numeric_answer
from specfed_mpi.report.reasoning import final_answer, without_reasoning
from specfed_mpi.report.runs import Row, Run


class Matcher(NamedTuple):
    """A metric under which a sample is right or wrong."""

    description: str
    # It takes a text and whether that was cut off, and gives what is compared and voted on.
    extract: Callable[[str, bool], Any] = lambda text, _: text.strip()
    matches: Callable[[Any, Any], bool] = lambda answer, reference: bool(answer == reference)


MATCHERS = {
    "exact": Matcher("the answer equals a reference, but for surrounding white space"),
    "number": Matcher(
        "the marked answer, or else a whole text's last number, equals a reference's",
        extract=numeric_answer,
    ),
    "contains": Matcher(
        "the answer holds a reference's words, but for case, punctuation and English articles",
        matches=partial(words.contains, words.ENGLISH_ARTICLES),
    ),
    "contains-de": Matcher(
        "the answer holds a reference's words, but for case, punctuation and German articles",
        matches=partial(words.contains, words.GERMAN_ARTICLES),
    ),
}
F1_ARTICLES = {"f1": words.ENGLISH_ARTICLES, "f1-de": words.GERMAN_ARTICLES}
METRICS = ("bleu", "chrf", *F1_ARTICLES, *MATCHERS)


class Answer(NamedTuple):
    prompt: int
    sample: int
    references: tuple[str, ...]
    text: str  # without any reasoning
    is_cut: bool

    def extracted(self, metric: str) -> Any:
        return MATCHERS[metric].extract(self.text, self.is_cut)

    def is_right(self, metric: str) -> bool:
        answer, matcher = self.extracted(metric), MATCHERS[metric]
        wanted = (matcher.extract(reference, False) for reference in self.references)
        return answer is not None and any(matcher.matches(answer, one) for one in wanted)

    def f1(self, metric: str) -> float:
        """Returns the F1 against the closest reference, from 0 to 100."""
        return 100 * max(words.f1(F1_ARTICLES[metric], self.text, one) for one in self.references)


def member_choice(row: Row, worker: int) -> str:
    """Returns the choice that one worker alone would have made."""
    logprobs = [by_worker[worker] for by_worker in row.get("choice_worker_logprobs", [])]
    scored = [(log, -number) for number, log in enumerate(logprobs) if log is not None]
    return str(row["choices"][-max(scored)[1]]) if scored else ""


def answer_of(run: Run, row: Row, worker: int | None = None) -> Answer:
    """Returns the ensemble's answer in a row or, in a run of choices, one worker's."""
    given = row.get("reference") or ()
    references = (given,) if isinstance(given, str) else tuple(given)
    if row["finish_reason"] == "error":
        text = ""
    elif "choices" in row:
        text = row["text"] if worker is None else member_choice(row, worker)
    else:
        text = final_answer(row, run.template_opens_reasoning)
        references = tuple(without_reasoning(one) or one for one in references)
    return Answer(row["index"], row["sample"], references, text, row["finish_reason"] == "length")


def answers_of(run: Run, worker: int | None = None) -> list[Answer]:
    """Returns the answers that have a reference. A text that --score was given is no answer."""
    rows = () if run.settings["score"] else run.rows()
    return [answer_of(run, row, worker) for row in rows if row.get("reference")]


def default_metrics(runs: list[Run]) -> list[str]:
    if all(run.settings["choices_field"] for run in runs):
        return ["exact"]
    if all("####" in answer.references[0] for run in runs for answer in answers_of(run)):
        return ["number"]
    has_documents = any("sources" in row for run in runs for row in run.rows())
    return ["contains", "f1"] if has_documents else ["chrf", "bleu"]


def sample_scores(run: Run, metrics: list[str] | None = None) -> pd.DataFrame:
    """Returns a row for each sample with a reference: True or False, or a score from 0 to 100."""
    answers = answers_of(run)
    columns: dict[str, list[Any]] = {
        "index": [answer.prompt for answer in answers],
        "sample": [answer.sample for answer in answers],
    }
    for name in metrics or default_metrics([run]):
        if name in MATCHERS:
            extracted = (answer.extracted(name) for answer in answers)
            columns["answer"] = [None if value is None else str(value) for value in extracted]
            columns[name] = [answer.is_right(name) for answer in answers]
        elif name in F1_ARTICLES:
            columns[name] = [answer.f1(name) for answer in answers]
        else:
            metric = BLEU(effective_order=True) if name == "bleu" else CHRF()
            columns[name] = [metric.sentence_score(a.text, a.references).score for a in answers]
    return pd.DataFrame(columns)
