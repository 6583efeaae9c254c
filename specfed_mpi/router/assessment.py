"""Says what a router gains over fixed weights, on prompts that neither was fitted on."""

import numpy as np
import pandas as pd

from specfed_mpi.report.intervals import compared
from specfed_mpi.report.readable import readable
from specfed_mpi.report.scored import BITS_PER_BYTE, ScoredTokens, fit_weights, weights_flag
from specfed_mpi.router.fitting import FittedRouter

_FIXED, _ROUTER = "best fixed weights", "router"


def held_out_table(scored: ScoredTokens, fitted: FittedRouter, names: list[str]) -> pd.DataFrame:
    """Gives bits per byte under each rule for weights, and the difference from fixed weights."""
    shape = fitted.held_out_weights.shape
    rules = {
        _FIXED: scored.held_out_fixed_weights(fitted.folds),
        _ROUTER: fitted.held_out_weights,
        "equal weights": np.full(shape, 1 / len(names)),
    }
    for name, alone in zip(names, np.eye(len(names)), strict=True):
        rules[f"{name} alone"] = np.broadcast_to(alone, shape)
    totals = {
        label: dict(enumerate(np.c_[scored.nats_under(weights), scored.byte_counts]))
        for label, weights in rules.items()
    }
    rows = {label: alone | paired for label, alone, paired in compared(BITS_PER_BYTE, totals)}
    table = pd.DataFrame.from_dict(rows, orient="index").rename(columns={"score": "bits/byte"})
    return table.drop(columns=["prompts", "shared prompts"])


def assessment(scored: ScoredTokens, fitted: FittedRouter, names: list[str]) -> str:
    """Returns the verdict, and then the figures behind it. `names` are the workers' labels."""
    table = held_out_table(scored, fitted, names)
    router = table.loc[_ROUTER]
    if router["difference high"] < 0:
        saving = -router["difference"] / table["bits/byte"][_FIXED]
        verdict = f"Better: the router needs {saving:.1%} fewer bits than the best fixed weights."
    else:
        fixed = weights_flag(fit_weights(scored.worker_logprobs))
        verdict = (
            f"The router shows no clear gain over the best fixed weights, which are {fixed}. "
            "Use those, or score more prompts."
        )
    active = np.count_nonzero(fitted.held_out_weights, axis=1).mean()
    return (
        f"{verdict}\n\n{readable(table).to_string()}\n"
        f"Each of the {len(scored.prompts):,} prompts was judged by weights that were fitted "
        f"without it. Fewer bits are better.\n"
        f"The router gives a prompt to {active:.1f} of the {len(names)} workers, on average.\n"
        f"Cross-validation chose a regularisation strength of {fitted.strength:g}."
    )
