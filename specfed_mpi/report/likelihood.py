"""For runs made with --score: how well each model predicts the text, and the best weights."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from specfed_mpi.records.generations import read_generations
from specfed_mpi.report.intervals import Bootstrap, compared
from specfed_mpi.report.runs import Run

_FOLDS = 5
_MOST_STEPS = 1000
_BITS_PER_BYTE = Bootstrap(lambda total: float(total[0] / total[1] / math.log(2)))

Totals = dict[Any, NDArray[np.float64]]  # by prompt: nats, bytes, tokens


def _scored_rows(run: Run) -> Iterator[dict[str, Any]]:
    rows = read_generations(run.folder) if run.settings["score"] else ()
    return (row for row in rows if row["finish_reason"] != "error" and row["text"])


def _totals(run: Run) -> dict[str, Totals]:
    """By label. A model that gave some text no probability has no figure."""
    labels = [run.label, *run.member_labels.values()]
    totals: dict[str, Totals] = {label: defaultdict(lambda: np.zeros(3)) for label in labels}
    for row in _scored_rows(run):
        logprobs = [row["logprob"], *(row["worker_logprobs"][w] for w in run.member_labels)]
        sizes, key = (
            [len(row["text"].encode()), len(row["token_ids"])],
            (row["index"], str(row["reference"])),
        )
        for label, logprob in zip(labels, logprobs, strict=True):
            if logprob is None:
                totals.pop(label, None)
            elif label in totals:
                totals[label][key] += [-logprob, *sizes]
    return {label: own for label, own in totals.items() if own}


def likelihood_table(runs: list[Run]) -> pd.DataFrame:
    """Bits per byte with 95% intervals, and each one's paired difference from the first."""
    if not (totals := {label: own for run in runs for label, own in _totals(run).items()}):
        return pd.DataFrame()
    rows = []
    for label, alone, paired in compared(_BITS_PER_BYTE, totals):
        nats, _, tokens = np.sum(list(totals[label].values()), 0)
        rows.append({"run": label, **alone, "perplexity": np.exp(nats / tokens), **paired})
    return pd.DataFrame(rows).set_index("run").rename(columns={"score": "bits/byte"})


def fit_weights(logprobs: NDArray[np.float64]) -> NDArray[np.float64]:
    """[tokens, workers] -> the mean's likeliest weights, by expectation-maximisation."""
    shares = np.exp(logprobs - logprobs.max(1, keepdims=True))
    weights = np.full(shares.shape[1], 1 / shares.shape[1])
    for _ in range(_MOST_STEPS):
        earlier, weights = weights, weights * ((1 / (shares @ weights)) @ shares) / len(shares)
        if abs(weights - earlier).max() < 1e-6:
            break
    return weights


def _fit(run: Run) -> dict[str, Any] | None:
    sizes = {(row["index"], row["sample"]): len(row["text"].encode()) for row in _scored_rows(run)}
    table = run.logprobs if sizes else pd.DataFrame({"index": []})
    prompts, numbers = np.unique(table["index"], return_inverse=True)
    if len(prompts) < 2 or len(run.member_labels) < 2:
        return None
    logprobs = table.filter(like="worker_logprobs").fillna(-np.inf).to_numpy(np.float64)
    held_out, folds = np.empty(len(table)), numbers % _FOLDS
    for fold in np.unique(folds):
        with np.errstate(divide="ignore"):
            logs = np.log(fit_weights(logprobs[folds != fold]))
        held_out[folds == fold] = np.logaddexp.reduce(logprobs[folds == fold] + logs, 1)
    is_first = (table["position"] == 0).to_numpy()
    keys = zip(table["index"][is_first], table["sample"][is_first], strict=True)
    size = np.bincount(numbers[is_first], [sizes.get(key, 0) for key in keys])
    given, fitted = (
        np.c_[np.bincount(numbers, -own), size] for own in (table["logprob"], held_out)
    )
    gain = _BITS_PER_BYTE.paired(given, fitted).values()
    return {
        "run": run.label,
        "fitted": "--weights " + " ".join(f"{weight:.3f}" for weight in fit_weights(logprobs)),
        "bits/byte as run": _BITS_PER_BYTE.alone(given)["score"],
        "fitted, held out": _BITS_PER_BYTE.alone(fitted)["score"],
        **dict(zip(["gain", "low", "high"], gain, strict=True)),
    }


def weights_table(runs: list[Run]) -> pd.DataFrame:
    """The best weights for the mean. Their gain is cross-validated over five folds of prompts."""
    rows = list(filter(None, map(_fit, runs)))
    return pd.DataFrame(rows).set_index("run") if rows else pd.DataFrame()
