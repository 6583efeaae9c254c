"""How much each worker contributed: to the answers, and to their tokens."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from specfed_mpi.report.runs import Run

NO_WORKER = -1
_UNSUPPORTED = "no worker's passage helped"


def share_table(runs: list[Run]) -> pd.DataFrame:
    """Gives each worker's share of the answers, for runs whose weights vary by prompt.

    An answer counts for its heaviest worker, and workers that tie share it. An answer that no
    passage supports counts for none of them.
    """
    table = {}
    for run in (run for run in runs if run.member_labels and run.records_weights):
        answers = [
            (run.weights_of(row), bool(row.get("unsupported")))
            for row in run.rows()
            if row["finish_reason"] != "error"
        ]
        if not answers:
            continue
        weights, is_unsupported = map(np.array, zip(*answers, strict=True))
        is_heaviest = weights == weights.max(1, keepdims=True)  # [answers, workers]
        counts = (is_heaviest / is_heaviest.sum(1, keepdims=True))[~is_unsupported].sum(0)
        for worker, label in run.member_labels.items():
            table[label] = {
                "answers": counts[worker],
                "% of answers": 100 * counts[worker] / len(answers),
                "mean weight": weights[:, worker].mean(),
            }
        if count := is_unsupported.sum():
            label = run.label_prefix + _UNSUPPORTED
            table[label] = {"answers": count, "% of answers": 100 * count / len(answers)}
    return pd.DataFrame.from_dict(table, orient="index")


def agreement_table(runs: list[Run]) -> pd.DataFrame:
    """Says how often the token that a worker would have drawn alone was the ensemble's."""
    table = {}
    for run in (run for run in runs if run.member_labels):
        agreement = run.table("positions", ["agrees"])
        for worker, label in run.member_labels.items():
            codes = agreement[f"agrees_{worker + 1}"]
            if (known := codes[codes >= 0]).size:
                table[label] = {"% of tokens": 100 * known.mean(), "tokens": known.size}
    return pd.DataFrame.from_dict(table, orient="index")


def drivers(agrees: NDArray[np.int8], weights: list[float]) -> NDArray[np.intp]:
    """Returns the worker that drove each token, from the [tokens, workers] agreement codes.

    That is the heaviest of the workers that would have drawn the token alone. There is none where
    no worker would have, or where the heaviest tie.
    """
    is_only_worker = np.count_nonzero(weights) == 1
    say = np.where((agrees == 1) | is_only_worker, weights, 0)
    is_heaviest = (say > 0) & (say == say.max(1, keepdims=True))
    return np.where(is_heaviest.sum(1) == 1, is_heaviest.argmax(1), NO_WORKER)
