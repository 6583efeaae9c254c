"""Exact log-probabilities of a chosen token and of the likeliest ones, from a few entries each.

They are taken at temperature 1, before any penalty or filter.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.protocols.sampling import highest, to_host
from specfed_mpi.protocols.types import Candidates, Need

_SPARE = 3  # entries beyond the top that is wanted, which mostly save another ask
_GROWTH = 4


def look_up(logits: torch.Tensor, ids: NDArray[np.int64], needs: list[Need]) -> list[Candidates]:
    """A worker's half: for each row of [positions, V], its top `width` and its named tokens."""
    logs, widest = logits.log_softmax(-1), max(need.width for need in needs)
    rows = [row for row, need in enumerate(needs) for _ in need.tokens]
    columns = np.searchsorted(ids, [token for need in needs for token in need.tokens]).tolist()
    named = iter(to_host(logs[rows, columns][:, None])[:, 0].tolist())
    answers = [Candidates({token: next(named) for token in need.tokens}, 0.0) for need in needs]
    if widest:
        on_device = torch.from_numpy(ids).to(logits.device)
        values, tokens = highest(logs, on_device, min(widest + 1, len(ids)))
        for row, (_, width, _) in enumerate(needs):
            top = dict(zip(tokens[row, :width].tolist(), values[row, :width].tolist(), strict=True))
            bound = float(values[row, width]) if width < len(ids) else -math.inf
            answers[row] = Candidates(top | answers[row].scores, bound)
    return answers


class Likelihoods(NamedTuple):
    logprob: float
    workers: list[float | None]  # None for a worker of weight 0, or a probability of 0
    top: list[tuple[int, float]]


class Inquiry:
    """The server's half, for one position."""

    def __init__(self, weights: tuple[float, ...], token: int, top: int) -> None:
        self._weights, self._token, self._top = weights, token, top
        self._width = 0
        self.answers = {w: Candidates({}, 0.0) for w, weight in enumerate(weights) if weight}

    def hear(self, later: dict[int, Candidates]) -> None:
        for worker, answer in later.items():
            self.answers[worker] = self.answers[worker].joined(answer)

    def _mixed(self, logs: list[float]) -> float:
        if (peak := max(logs)) == -math.inf:
            return peak
        pairs = zip(self.answers, logs, strict=True)
        return peak + math.log(sum(self._weights[w] * math.exp(log - peak) for w, log in pairs))

    def _low(self, token: int) -> float:
        return self._mixed([a.scores.get(token, -math.inf) for a in self.answers.values()])

    def _high(self, token: int) -> float:
        return self._mixed([a.scores.get(token, a.bound) for a in self.answers.values()])

    def _nth(self, values: list[float]) -> float:
        return sorted(values)[-self._top] if len(values) >= self._top else -math.inf

    def advance(self) -> Likelihoods | list[Need]:
        """The result, or what it still takes."""
        answers = self.answers
        if not (seen := {token for answer in answers.values() for token in answer.scores}):
            self._width = self._top and self._top + _SPARE
            return [Need(worker, self._width, (self._token,)) for worker in answers]
        lows = {token: self._low(token) for token in seen}
        if self._top:
            highs, floor = {t: self._high(t) for t in seen}, self._nth(list(lows.values()))
            # Named tokens cannot help once an unseen one could pass the best that they might be.
            is_narrow = self._high(-1) > self._nth(list(highs.values()))
            self._width *= _GROWTH if is_narrow else 1
            contenders = sorted(t for t, high in highs.items() if high >= floor and high > lows[t])
            needs = [
                Need(w, self._width * is_narrow, tuple(t for t in contenders if t not in scores))
                for w, (scores, _) in answers.items()
            ]
            if needs := [need for need in needs if need.width or need.tokens]:
                return needs
        ranked = sorted(lows.items(), key=lambda pair: (-pair[1], pair[0]))[: self._top]
        own = {worker: answer.scores[self._token] for worker, answer in answers.items()}
        return Likelihoods(
            lows[self._token],
            [
                own[w] if own.get(w, -math.inf) > -math.inf else None
                for w in range(len(self._weights))
            ],
            [(token, log) for token, log in ranked if log > -math.inf],
        )
