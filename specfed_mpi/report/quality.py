"""Scores whole runs against their references."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from specfed_mpi.report.grading import F1_ARTICLES, MATCHERS, Answer, answers_of, default_metrics
from specfed_mpi.report.intervals import Bootstrap, RightOrWrong, compared
from specfed_mpi.report.runs import Run


class _Metric(NamedTuple):
    name: str
    statistics: Callable[[list[Answer]], Any]  # of one prompt's samples; they add up over a corpus
    estimator: Bootstrap | RightOrWrong
    signature: str


def _pass_at(k: int, metric: str, answers: list[Answer]) -> list[float]:
    """Gives the chance that k of these samples, drawn without replacement, hold a right one."""
    wrong, k = sum(not answer.is_right(metric) for answer in answers), min(k, len(answers))
    return [1 - math.comb(wrong, k) / math.comb(len(answers), k), 1]


def _majority(metric: str, answers: list[Answer]) -> list[float]:
    """Grades the commonest answer, or the earliest of those that tie."""
    votes = [answer.extracted(metric) for answer in answers]
    commonest = Counter(vote for vote in votes if vote not in (None, "")).most_common(1)
    return [bool(commonest) and answers[votes.index(commonest[0][0])].is_right(metric), 1]


def _matching(name: str, samples: int) -> Iterator[_Metric]:
    yield _Metric(name, partial(_pass_at, 1, name), RightOrWrong(), MATCHERS[name].description)
    if samples > 1:
        signature = "the commonest answer among a prompt's samples is right"
        yield _Metric(f"{name} majority", partial(_majority, name), RightOrWrong(), signature)
        for k in sorted({*(4**n for n in range(1, 7) if 4**n < samples), samples}):
            signature = f"any of {k} samples is right"
            yield _Metric(f"{name} pass@{k}", partial(_pass_at, k, name), RightOrWrong(), signature)


def _f1(name: str) -> _Metric:
    def statistics(answers: list[Answer]) -> Any:
        return [np.mean([answer.f1(name) for answer in answers]), 1]

    signature = "the words that the answer shares with a reference, as in SQuAD's F1"
    return _Metric(name, statistics, Bootstrap(lambda total: total[0] / total[1]), signature)


def _sacrebleu(name: str, reference_counts: set[int]) -> _Metric:
    metric: Any = BLEU() if name == "bleu" else CHRF()
    metric.num_refs = min(reference_counts) if len(reference_counts) == 1 else -1
    signature = str(metric.get_signature())

    def statistics(answers: list[Answer]) -> Any:
        streams = [[reference] * len(answers) for reference in answers[0].references]
        return np.sum(metric._extract_corpus_statistics([a.text for a in answers], streams), 0)

    estimator = Bootstrap(lambda total: metric._compute_score_from_stats(total.tolist()).score)
    return _Metric(name, statistics, estimator, signature)


def _metrics(names: list[str], samples: int, reference_counts: set[int]) -> Iterator[_Metric]:
    for name in names:
        if name in MATCHERS:
            yield from _matching(name, samples)
        else:
            yield _f1(name) if name in F1_ARTICLES else _sacrebleu(name, reference_counts)


def _entrants(runs: list[Run]) -> Iterator[tuple[str, list[Answer]]]:
    """A run of choices has its members' answers in its own rows."""
    for run in runs:
        yield run.label, answers_of(run)
        if run.settings["choices_field"]:
            yield from ((label, answers_of(run, w)) for w, label in run.member_labels.items())


def quality_table(runs: list[Run], metrics: list[str] | None = None) -> pd.DataFrame:
    """Gives scores from 0 to 100 with 95% intervals, and each run's difference from the first."""
    if not (entrants := {label: answers for label, answers in _entrants(runs) if answers}):
        return pd.DataFrame()
    by_prompt: dict[str, dict[Any, list[Answer]]] = {label: defaultdict(list) for label in entrants}
    everything = [answer for answers in entrants.values() for answer in answers]
    for label, answers in entrants.items():
        for answer in answers:  # With the references in the key, another data set never pairs.
            by_prompt[label][answer.prompt, answer.references].append(answer)
    samples = min(max(map(len, prompts.values())) for prompts in by_prompt.values())
    counts, rows = {len(answer.references) for answer in everything}, []
    for metric in _metrics(metrics or default_metrics(runs), samples, counts):
        statistics = {
            label: {key: metric.statistics(answers) for key, answers in prompts.items()}
            for label, prompts in by_prompt.items()
        }
        is_resampled = isinstance(metric.estimator, Bootstrap)
        for label, alone, paired in compared(metric.estimator, statistics):
            cut = 100 * np.mean([answer.is_cut for answer in entrants[label]])
            rows.append(
                {"run": label, "metric": metric.name, **alone, "% cut by length": cut, **paired}
                | {"is resampled": is_resampled, "signature": metric.signature}
            )
    table, last = pd.DataFrame(rows).set_index("run"), ["is resampled", "signature"]
    return table[[*table.columns.drop(last), *last]]
