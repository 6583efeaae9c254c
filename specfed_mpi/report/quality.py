"""Scores against references."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from specfed_mpi.records.generations import read_generations
from specfed_mpi.report.answers import numeric_answer
from specfed_mpi.report.intervals import Bootstrap, RightOrWrong
from specfed_mpi.report.runs import Run

METRICS = ("bleu", "chrf", "exact", "number")


class _Sample(NamedTuple):
    prompt: int
    references: tuple[str, ...]
    text: str
    is_cut: bool


@dataclass
class _Metric:
    statistics: Callable[[_Sample], list[Any]]  # they add up over a corpus
    estimator: Bootstrap | RightOrWrong
    signature: Callable[[], str]


def _matching(key: Callable[[str, bool], Any], description: str) -> _Metric:
    def statistics(sample: _Sample) -> list[Any]:
        answer = key(sample.text, sample.is_cut)
        return [answer is not None and any(answer == key(r, False) for r in sample.references), 1]

    return _Metric(statistics, RightOrWrong(), lambda: description)


def _sacrebleu(metric: Any) -> _Metric:
    reference_counts = set()

    def statistics(sample: _Sample) -> list[Any]:
        reference_counts.add(len(sample.references))
        streams = [[reference] for reference in sample.references]
        return list(metric._extract_corpus_statistics([sample.text], streams)[0])

    def signature() -> str:
        metric.num_refs = min(reference_counts) if len(reference_counts) == 1 else -1
        return str(metric.get_signature())

    estimator = Bootstrap(lambda total: metric._compute_score_from_stats(total.tolist()).score)
    return _Metric(statistics, estimator, signature)


def _metric(name: str) -> _Metric:
    if name in ("bleu", "chrf"):
        return _sacrebleu(BLEU() if name == "bleu" else CHRF())
    if name == "exact":
        return _matching(lambda text, _: text.strip(), "equal but for surrounding white space")
    return _matching(numeric_answer, "the marked answer, else a whole text's last number")


def _samples(run: Run) -> list[_Sample]:
    samples = []
    for row in read_generations(run.folder):
        if (reference := row.get("reference")) is not None:
            references = (reference,) if isinstance(reference, str) else tuple(reference)
            text = "" if row["finish_reason"] == "error" else row["text"]
            samples.append(
                _Sample(row["index"], references, text, row["finish_reason"] == "length")
            )
    return samples


def quality_table(runs: list[Run], metrics: list[str] | None = None) -> pd.DataFrame:
    """Scores from 0 to 100 with 95% intervals, and each run's paired difference from the first."""
    scored = {run.label: samples for run in runs if (samples := _samples(run))}
    if not scored:
        return pd.DataFrame()
    is_gsm8k = all("####" in s.references[0] for samples in scored.values() for s in samples)
    results = []
    for name in metrics or (["number"] if is_gsm8k else ["chrf", "bleu"]):
        baseline: dict[Any, Any] | None = None
        for label, samples in scored.items():
            metric, own = _metric(name), dict[Any, Any]()
            for sample in samples:
                key = sample.prompt, sample.references  # so that another data set never pairs
                own[key] = own.get(key, 0) + np.array(metric.statistics(sample), float)
            result: dict[str, Any] = {"run": label, "metric": name, "prompts": len(own)}
            result |= metric.estimator.alone(np.array(list(own.values())))
            result["% cut by length"] = 100 * np.mean([sample.is_cut for sample in samples])
            if baseline and (shared := sorted(own.keys() & baseline.keys())):
                ours, theirs = (np.array([side[k] for k in shared]) for side in (own, baseline))
                result |= metric.estimator.paired(ours, theirs) | {"paired prompts": len(shared)}
            baseline = baseline or own
            results.append(result | {"signature": metric.signature()})
    table = pd.DataFrame(results).set_index("run")
    return table[[*table.columns.drop("signature"), "signature"]]
