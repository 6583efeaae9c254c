"""Scores against references, for whole runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from specfed_mpi.report.grading import MATCHES, Answer, answers_of, default_metrics
from specfed_mpi.report.intervals import Bootstrap, RightOrWrong, compared
from specfed_mpi.report.runs import Run


class _Metric(NamedTuple):
    name: str
    statistics: Callable[[list[Answer]], Any]  # of one prompt's samples; they add up over a corpus
    estimator: Bootstrap | RightOrWrong
    signature: str


def _pass_at(k: int, metric: str, answers: list[Answer]) -> list[float]:
    """The chance that k of these samples, drawn without replacement, hold a right one."""
    wrong, k = sum(not answer.is_right(metric) for answer in answers), min(k, len(answers))
    return [1 - math.comb(wrong, k) / math.comb(len(answers), k), 1]


def _majority(metric: str, answers: list[Answer]) -> list[float]:
    """The commonest answer, and the earliest of those that tie."""
    votes = [answer.extracted(metric) for answer in answers]
    commonest = Counter(vote for vote in votes if vote not in (None, "")).most_common(1)
    return [bool(commonest) and answers[votes.index(commonest[0][0])].is_right(metric), 1]


def _matching(name: str, samples: int) -> Iterator[_Metric]:
    yield _Metric(name, partial(_pass_at, 1, name), RightOrWrong(), MATCHES[name][1])
    if samples > 1:
        signature = "the commonest answer among a prompt's samples"
        yield _Metric(f"{name} majority", partial(_majority, name), RightOrWrong(), signature)
        for k in sorted({*(4**n for n in range(1, 7) if 4**n < samples), samples}):
            signature = "any of k samples is right"
            yield _Metric(f"{name} pass@{k}", partial(_pass_at, k, name), RightOrWrong(), signature)


def _sacrebleu(name: str, reference_counts: set[int]) -> _Metric:
    metric: Any = BLEU() if name == "bleu" else CHRF()
    metric.num_refs = min(reference_counts) if len(reference_counts) == 1 else -1
    signature = str(metric.get_signature())

    def statistics(answers: list[Answer]) -> Any:
        streams = [[reference] * len(answers) for reference in answers[0].references]
        return np.sum(metric._extract_corpus_statistics([a.text for a in answers], streams), 0)

    estimator = Bootstrap(lambda total: metric._compute_score_from_stats(total.tolist()).score)
    return _Metric(name, statistics, estimator, signature)


def _entrants(runs: list[Run]) -> Iterator[tuple[str, list[Answer]]]:
    """A run of choices has its members' answers in its own rows."""
    for run in runs:
        yield run.label, answers_of(run)
        if run.settings["choices_field"]:
            yield from ((label, answers_of(run, w)) for w, label in run.member_labels.items())


def quality_table(runs: list[Run], metrics: list[str] | None = None) -> pd.DataFrame:
    """Scores from 0 to 100 with 95% intervals, and each run's paired difference from the first."""
    if not (entrants := {label: answers for label, answers in _entrants(runs) if answers}):
        return pd.DataFrame()
    by_prompt: dict[str, dict[Any, list[Answer]]] = {label: defaultdict(list) for label in entrants}
    everything = [answer for answers in entrants.values() for answer in answers]
    for label, answers in entrants.items():
        for answer in answers:  # with the references, so that another data set never pairs
            by_prompt[label][answer.prompt, answer.references].append(answer)
    samples = min(max(map(len, prompts.values())) for prompts in by_prompt.values())
    counts, rows = {len(answer.references) for answer in everything}, []
    for name in metrics or default_metrics(runs, everything):
        for metric in _matching(name, samples) if name in MATCHES else [_sacrebleu(name, counts)]:
            statistics = {
                label: {key: metric.statistics(answers) for key, answers in prompts.items()}
                for label, prompts in by_prompt.items()
            }
            for label, alone, paired in compared(metric.estimator, statistics):
                cut = {"% cut by length": 100 * np.mean([a.is_cut for a in entrants[label]])}
                own = {"run": label, "metric": metric.name, **alone, **cut, **paired}
                rows.append(own | {"signature": metric.signature})
    table = pd.DataFrame(rows).set_index("run")
    return table[[*table.columns.drop("signature"), "signature"]]
