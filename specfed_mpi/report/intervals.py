"""Estimates with 95% intervals. The prompt is the unit, however many samples it has."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Table = NDArray[np.float64]  # [prompts, statistics], which add up over a corpus
Estimate = dict[str, float]
FEWEST_RESAMPLED = 10  # Resampling fewer prompts than this gives far too narrow an interval.
_RESAMPLES = 1000
# A true difference of this many standard errors is found, at the 5% level, four times in five.
_SETTLING_ERRORS = stats.norm.ppf(0.975) + stats.norm.ppf(0.8)


def _prompts_to_settle(difference: float, standard_error: float, prompts: int) -> float:
    """Says how many prompts in all would show a difference of this size to be real."""
    if abs(difference) < 1e-9:
        return math.inf
    return float(prompts * (_SETTLING_ERRORS * standard_error / difference) ** 2)


class Bootstrap:
    """Estimates a score of a whole corpus, by resampling its prompts."""

    def __init__(self, score: Callable[[Table], float]) -> None:
        """`score` takes the statistics' sums over a corpus."""
        self._score = score

    def _resampled(self, table: Table) -> Table:
        """Returns the score, then its resamples. Tables of one length get the same draws."""
        random, size = np.random.default_rng(0), len(table)
        draws = (
            np.bincount(random.integers(size, size=size), minlength=size) for _ in range(_RESAMPLES)
        )
        return np.array([self._score(table.sum(0)), *(self._score(n @ table) for n in draws)])

    def alone(self, table: Table) -> Estimate:
        scores = self._resampled(table)
        low, high = np.percentile(scores[1:], [2.5, 97.5])
        return {"score": scores[0], "low": low, "high": high}

    def paired(self, ours: Table, theirs: Table) -> Estimate:
        differences = self._resampled(ours) - self._resampled(theirs)
        low, high = np.percentile(differences[1:], [2.5, 97.5])
        needed = _prompts_to_settle(differences[0], differences[1:].std(), len(ours))
        return {
            "difference": differences[0],
            "difference low": low,
            "difference high": high,
            "prompts to settle": max(needed, FEWEST_RESAMPLED),
        }


def _wilson(successes: float, trials: int) -> tuple[float, float]:
    """Several samples of a prompt make a part of a success, which is rounded outwards."""
    low, high = (
        stats.binomtest(whole(round(successes, 9)), trials).proportion_ci(method="wilson")
        for whole in (math.floor, math.ceil)
    )
    return 100 * low.low, 100 * high.high


class RightOrWrong:
    """Estimates the share of right answers, from each prompt's (right samples, samples)."""

    def alone(self, table: Table) -> Estimate:
        shares = table[:, 0] / table[:, 1]
        low, high = _wilson(shares.sum(), len(shares))
        return {"score": 100 * shares.mean(), "low": low, "high": high}

    def paired(self, ours: Table, theirs: Table) -> Estimate:
        gains = ours[:, 0] / ours[:, 1] - theirs[:, 0] / theirs[:, 1]
        differing = gains[gains != 0]
        # Both tests below suppose that there is no difference, so the spread is taken around 0.
        standard_error = float(np.linalg.norm(gains)) / len(gains)
        estimate = {
            "difference": 100 * gains.mean(),
            "prompts to settle": _prompts_to_settle(gains.mean(), standard_error, len(gains)),
        }
        if (abs(differing) != 1).any():
            return estimate | {"p": _sign_flip_p(differing)}
        p, leads = 1.0, (-1.0, 1.0)
        if len(differing):  # This is McNemar's exact test.
            test = stats.binomtest(int((differing > 0).sum()), len(differing))
            shares = test.proportion_ci(method="exact")
            p, leads = test.pvalue, (2 * shares.low - 1, 2 * shares.high - 1)
        # The interval is the lead among the differing prompts, times their share of all prompts.
        # It therefore excludes 0 just when p < 0.05.
        corners = np.outer(leads, _wilson(len(differing), len(gains)))
        interval = {"difference low": corners.min(), "difference high": corners.max()}
        return estimate | interval | {"p": p}


def _sign_flip_p(gains: Table) -> float:
    if len(gains) < 2:
        return 1.0
    options = {"permutation_type": "samples", "batch": 256, "rng": 0}
    return float(stats.permutation_test([gains], np.sum, **options).pvalue)


def compared(
    estimator: Bootstrap | RightOrWrong, statistics: dict[str, dict[Any, Any]]
) -> Iterator[tuple[str, Estimate, Estimate]]:
    """Yields each label, its estimate, and its difference from the first on the shared prompts.

    `statistics` is keyed by label, and then by prompt.
    """
    first = next(iter(statistics.values()))
    for label, by_prompt in statistics.items():
        table = np.array(list(by_prompt.values()), float)
        alone, paired = {"prompts": len(table), **estimator.alone(table)}, {}
        if by_prompt is not first and (shared := sorted(by_prompt.keys() & first.keys())):
            ours, theirs = (
                np.array([side[key] for key in shared], float) for side in (by_prompt, first)
            )
            paired = estimator.paired(ours, theirs) | {"shared prompts": len(shared)}
        yield label, alone, paired
