"""For runs made with --score: how well each model predicts the text, and the best weights."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from specfed_mpi.report.intervals import compared
from specfed_mpi.report.runs import Run
from specfed_mpi.report.scored import (
    BITS_PER_BYTE,
    FOLD_COUNT,
    Floats,
    fit_weights,
    scored_rows,
    scored_tokens,
    weights_flag,
)

Totals = dict[Any, Floats]  # by prompt: nats, bytes, tokens


def _totals(run: Run) -> dict[str, Totals]:
    """Returns the totals by label. A model that gave some text no probability has none."""
    labels = [run.label, *run.member_labels.values()]
    totals: dict[str, Totals] = {label: defaultdict(lambda: np.zeros(3)) for label in labels}
    for row in scored_rows(run):
        logprobs = [row["logprob"], *(row["worker_logprobs"][w] for w in run.member_labels)]
        sizes = [len(row["text"].encode()), len(row["token_ids"])]
        for label, logprob in zip(labels, logprobs, strict=True):
            if logprob is None:
                totals.pop(label, None)
            elif label in totals:
                totals[label][row["index"], str(row["reference"])] += [-logprob, *sizes]
    return {label: by_prompt for label, by_prompt in totals.items() if by_prompt}


def likelihood_table(runs: list[Run]) -> pd.DataFrame:
    """Gives bits per byte with 95% intervals, and each model's difference from the first."""
    totals = {label: by_prompt for run in runs for label, by_prompt in _totals(run).items()}
    if not totals:
        return pd.DataFrame()
    rows = []
    for label, alone, paired in compared(BITS_PER_BYTE, totals):
        nats, _, tokens = np.sum(list(totals[label].values()), 0)
        rows.append({"run": label, **alone, "perplexity": np.exp(nats / tokens), **paired})
    return pd.DataFrame(rows).set_index("run").rename(columns={"score": "bits/byte"})


def _fit(run: Run) -> dict[str, Any] | None:
    scored = scored_tokens(run) if run.member_labels else None
    if scored is None or len(scored.prompts) < 2:
        return None
    if (scored.was_scored_by != scored.was_scored_by[0]).any():
        return None  # Fixed weights cannot be judged on a text that one of the workers skipped.
    held_out = scored.held_out_fixed_weights(np.arange(len(scored.prompts)) % FOLD_COUNT)
    given = np.c_[scored.nats(scored.ensemble_logprobs), scored.byte_counts]
    fitted = np.c_[scored.nats_under(held_out), scored.byte_counts]
    gain, weights = BITS_PER_BYTE.paired(given, fitted), fit_weights(scored.worker_logprobs)
    return {
        "run": run.label,
        "prompts": len(scored.prompts),
        "fitted": weights_flag(weights),
        "bits/byte as run": BITS_PER_BYTE.alone(given)["score"],
        "fitted, held out": BITS_PER_BYTE.alone(fitted)["score"],
        "gain": gain["difference"],
        "low": gain["difference low"],
        "high": gain["difference high"],
    }


def weights_table(runs: list[Run]) -> pd.DataFrame:
    """Gives the best fixed weights for the mean, and their cross-validated gain."""
    rows = list(filter(None, map(_fit, runs)))
    return pd.DataFrame(rows).set_index("run") if rows else pd.DataFrame()
