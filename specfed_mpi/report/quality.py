"""Scores against references, with bootstrap intervals that resample whole prompts."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from specfed_mpi.records.generations import read_generations
from specfed_mpi.report.runs import Run

METRICS = ("bleu", "chrf", "exact", "number")
_RESAMPLES = 1000
# A minus sign counts unless it follows a digit or a letter; commas only between groups of three.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
)


def last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("−", "-"))
    return Decimal(re.sub("[$,]", "", found[-1])) if found else None


@dataclass
class _Metric:
    statistics: Callable[[str, list[str]], list[Any]]  # of one sample; they add up over a corpus
    score: Callable[[NDArray[np.float64]], float]
    signature: Callable[[], str]


def _matching(key: Callable[[str], Any], description: str) -> _Metric:
    def statistics(text: str, references: list[str]) -> list[Any]:
        return [key(text) is not None and key(text) in map(key, references), 1]

    return _Metric(statistics, lambda total: float(100 * total[0] / total[1]), lambda: description)


def _sacrebleu(metric: Any) -> _Metric:
    reference_counts = set()

    def statistics(text: str, references: list[str]) -> list[Any]:
        reference_counts.add(len(references))
        return list(metric._extract_corpus_statistics([text], [[r] for r in references])[0])

    def signature() -> str:
        metric.num_refs = min(reference_counts) if len(reference_counts) == 1 else -1
        return str(metric.get_signature())

    return _Metric(
        statistics, lambda t: metric._compute_score_from_stats(t.tolist()).score, signature
    )


def _metric(name: str) -> _Metric:
    if name in ("bleu", "chrf"):
        return _sacrebleu(BLEU() if name == "bleu" else CHRF())
    if name == "exact":
        return _matching(str.strip, "equal but for surrounding white space")
    return _matching(last_number, "the last numbers are equal")


def _scored_rows(run: Run) -> list[tuple[tuple[int, tuple[str, ...]], str]]:
    """((index, references), text). Runs pair on both, so another data set never pairs."""
    rows = []
    for row in read_generations(run.folder):
        if (reference := row.get("reference")) is not None:
            references = (reference,) if isinstance(reference, str) else tuple(reference)
            rows.append(((row["index"], references), row["text"]))
    return rows


def _resampled(metric: _Metric, statistics: list[NDArray[np.float64]]) -> NDArray[np.float64]:
    """The score, then its resamples. Lists of one length get the same draws, which pairs them."""
    table, random = np.array(statistics, np.float64), np.random.default_rng(0)
    size = len(table)
    draws = (
        np.bincount(random.integers(size, size=size), minlength=size) for _ in range(_RESAMPLES)
    )
    return np.array(
        [metric.score(table.sum(0)), *(metric.score(counts @ table) for counts in draws)]
    )


def _estimate(values: NDArray[np.float64], *names: str) -> dict[str, float]:
    return dict(zip(names, [values[0], *np.percentile(values[1:], [2.5, 97.5])], strict=True))


def quality_table(runs: list[Run], metrics: list[str] | None = None) -> pd.DataFrame:
    """Scores from 0 to 100 with 95% intervals, and each run's paired difference from the first."""
    scored = {run.label: rows for run in runs if (rows := _scored_rows(run))}
    if not scored:
        return pd.DataFrame()
    is_gsm8k = all("####" in key[1][0] for rows in scored.values() for key, _ in rows)
    results = []
    for name in metrics or (["number"] if is_gsm8k else ["chrf", "bleu"]):
        baseline: dict[Any, Any] | None = None
        for label, rows in scored.items():
            metric, own = _metric(name), dict[Any, Any]()
            for key, text in rows:
                own[key] = own.get(key, 0) + np.array(metric.statistics(text, list(key[1])), float)
            result: dict[str, Any] = {"run": label, "metric": name, "prompts": len(own)}
            result |= _estimate(_resampled(metric, list(own.values())), "score", "low", "high")
            if baseline and (shared := sorted(own.keys() & baseline.keys())):
                ours, theirs = (
                    _resampled(metric, [side[k] for k in shared]) for side in (own, baseline)
                )
                result |= _estimate(ours - theirs, "minus first", "paired low", "paired high")
                result["paired prompts"] = len(shared)
            baseline = baseline or own
            results.append(result | {"signature": metric.signature()})
    table = pd.DataFrame(results).set_index("run")
    return table[[*table.columns.drop("signature"), "signature"]]
