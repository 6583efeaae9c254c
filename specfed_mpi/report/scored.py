"""The per-token numbers that a scoring run stored, to which weights and routers are fitted."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from specfed_mpi.report.intervals import Bootstrap
from specfed_mpi.report.runs import Row, Run

Floats = NDArray[np.float64]
FOLD_COUNT = 5
# Its tables start with a column of nats and a column of bytes.
BITS_PER_BYTE = Bootstrap(lambda total: float(total[0] / total[1] / math.log(2)))
_MOST_STEPS = 1000


@dataclass(frozen=True)
class ScoredTokens:
    """The tokens of a scoring run's texts or, for a run on bytes, their bytes."""

    prompts: list[Any]  # each row's `prompt`: text, or messages
    byte_counts: Floats  # [prompts], of the scored texts
    prompt_numbers: NDArray[np.intp]  # [tokens], places in `prompts`
    ensemble_logprobs: Floats  # [tokens]
    worker_logprobs: Floats  # [tokens, workers]
    was_scored_by: NDArray[np.bool_]  # [prompts, workers]; a worker of weight 0 scores nothing

    def nats(self, logprobs: Floats) -> Floats:
        """Sums [tokens] log-probabilities into each prompt's loss."""
        return np.bincount(self.prompt_numbers, -logprobs).astype(np.float64)

    def nats_under(self, weights: Floats) -> Floats:
        """Returns each prompt's loss under the mean with these [prompts, workers] weights."""
        with np.errstate(divide="ignore"):
            weighted = self.worker_logprobs + np.log(weights)[self.prompt_numbers]
        return self.nats(np.logaddexp.reduce(weighted, 1))

    def held_out_fixed_weights(self, folds: NDArray[np.intp]) -> Floats:
        """Gives each prompt the fixed weights that best fit the folds other than its own."""
        weights = np.empty(self.was_scored_by.shape)
        for fold in np.unique(folds):
            is_training = (folds != fold)[self.prompt_numbers]
            weights[folds == fold] = fit_weights(self.worker_logprobs[is_training])
        return weights


def scored_rows(run: Run) -> Iterator[Row]:
    rows = run.rows() if run.settings["score"] else ()
    return (row for row in rows if row["finish_reason"] != "error" and row["text"])


def scored_tokens(run: Run) -> ScoredTokens | None:
    """Leaves out a text whose numbers a running or killed job has not written."""
    texts = pd.DataFrame(
        [
            (row["index"], row["sample"], len(row["text"].encode()), row["prompt"])
            for row in scored_rows(run)
        ],
        columns=["index", "sample", "bytes", "prompt"],
    )
    if texts.empty or (tokens := run.logprobs.merge(texts[["index", "sample"]])).empty:
        return None
    prompts = (
        texts.merge(tokens[["index", "sample"]].drop_duplicates())
        .groupby("index")
        .agg({"bytes": "sum", "prompt": "first"})
    )
    by_worker = tokens.filter(like="worker_logprobs")
    return ScoredTokens(
        prompts=prompts["prompt"].tolist(),
        byte_counts=prompts["bytes"].to_numpy(np.float64),
        prompt_numbers=prompts.index.get_indexer(tokens["index"]),
        ensemble_logprobs=tokens["logprob"].to_numpy(np.float64),
        worker_logprobs=by_worker.fillna(-np.inf).to_numpy(np.float64),
        was_scored_by=by_worker.notna().groupby(tokens["index"]).any().to_numpy(),
    )


def relative_probabilities(logprobs: Floats) -> Floats:
    """Scales each token's [tokens, workers] probabilities to a largest of 1, against underflow.

    A token that no worker gave any probability favours none of them, and gets a row of ones.
    """
    finite = logprobs.clip(np.finfo(np.float32).min)
    probabilities: Floats = np.exp(finite - finite.max(1, keepdims=True))
    return probabilities


def fit_weights(logprobs: Floats) -> Floats:
    """Fits the mean's weights to [tokens, workers] log-probabilities, by the EM algorithm."""
    shares = relative_probabilities(logprobs)
    weights = np.full(shares.shape[1], 1 / shares.shape[1])
    for _ in range(_MOST_STEPS):
        earlier, weights = weights, weights * ((1 / (shares @ weights)) @ shares) / len(shares)
        if abs(weights - earlier).max() < 1e-6:
            break
    return weights


def weights_flag(weights: Floats) -> str:
    return "--weights " + " ".join(f"{weight:.3f}" for weight in weights)
