"""Estimates with 95% intervals. The prompt is the unit, whatever its samples."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Table = NDArray[np.float64]  # [prompts, statistics], which add up over a corpus
Estimate = dict[str, float]
_RESAMPLES = 1000


class Bootstrap:
    """For scores of a whole corpus."""

    def __init__(self, score: Callable[[Table], float]) -> None:
        self._score = score

    def _resampled(self, table: Table) -> Table:
        """The score, then its resamples. Tables of one length get the same draws, and so pair."""
        random, size = np.random.default_rng(0), len(table)
        draws = (
            np.bincount(random.integers(size, size=size), minlength=size) for _ in range(_RESAMPLES)
        )
        return np.array([self._score(table.sum(0)), *(self._score(n @ table) for n in draws)])

    @staticmethod
    def _estimate(values: Table, *names: str) -> Estimate:
        return dict(zip(names, [values[0], *np.percentile(values[1:], [2.5, 97.5])], strict=True))

    def alone(self, table: Table) -> Estimate:
        return self._estimate(self._resampled(table), "score", "low", "high")

    def paired(self, ours: Table, theirs: Table) -> Estimate:
        differences = self._resampled(ours) - self._resampled(theirs)
        return self._estimate(differences, "minus first", "paired low", "paired high")


def _wilson(successes: float, trials: int) -> tuple[float, float]:
    """Several samples of a prompt make a part of a success, which is rounded outwards."""
    low, high = (
        stats.binomtest(whole(round(successes, 9)), trials).proportion_ci(method="wilson")
        for whole in (math.floor, math.ceil)
    )
    return 100 * low.low, 100 * high.high


class RightOrWrong:
    """For tables of (right samples, samples)."""

    def alone(self, table: Table) -> Estimate:
        shares = table[:, 0] / table[:, 1]
        low, high = _wilson(shares.sum(), len(shares))
        return {"score": 100 * shares.mean(), "low": low, "high": high}

    def paired(self, ours: Table, theirs: Table) -> Estimate:
        gains = ours[:, 0] / ours[:, 1] - theirs[:, 0] / theirs[:, 1]
        differing = gains[gains != 0]
        estimate = {"minus first": 100 * gains.mean()}
        if (abs(differing) != 1).any():
            return estimate | {"p": _sign_flip_p(differing)}
        p, leads = 1.0, (-1.0, 1.0)
        if len(differing):  # McNemar's exact test
            test = stats.binomtest(int((differing > 0).sum()), len(differing))
            shares = test.proportion_ci(method="exact")
            p, leads = test.pvalue, (2 * shares.low - 1, 2 * shares.high - 1)
        # The lead among differing prompts times their share: it excludes 0 just when p < 0.05.
        corners = np.outer(leads, _wilson(len(differing), len(gains)))
        return estimate | {"paired low": corners.min(), "paired high": corners.max(), "p": p}


def _sign_flip_p(gains: Table) -> float:
    if len(gains) < 2:
        return 1.0
    options = {"permutation_type": "samples", "batch": 256, "rng": 0}
    return float(stats.permutation_test([gains], np.sum, **options).pvalue)


def compared(
    estimator: Bootstrap | RightOrWrong, statistics: dict[str, dict[Any, Any]]
) -> Iterator[tuple[str, Estimate, Estimate]]:
    """statistics: by label, then by prompt. Yields each estimate, alone and less the first."""
    first = next(iter(statistics.values()))
    for label, own in statistics.items():
        alone = {"prompts": len(own), **estimator.alone(np.array(list(own.values()), float))}
        paired = {}
        if own is not first and (shared := sorted(own.keys() & first.keys())):
            ours, theirs = (np.array([side[key] for key in shared], float) for side in (own, first))
            paired = estimator.paired(ours, theirs) | {"paired prompts": len(shared)}
        yield label, alone, paired
