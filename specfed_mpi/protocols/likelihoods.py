"""Finds the exact log-probabilities of a chosen token and of the likeliest tokens.

For a mean, each worker sends only a few entries. The values are taken at temperature 1, before
any penalty or filter.
"""

import math
from abc import ABC, abstractmethod
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.protocols.product import weighted_logs
from specfed_mpi.protocols.sampling import highest, to_host
from specfed_mpi.protocols.types import WHOLE, Answers, Candidates, Need, SamplingParams

_SPARE = 3  # Asking for this many extra entries usually saves a second ask.
_GROWTH = 4  # An ask that was too narrow is repeated this many times as wide.


def tempered(logits: torch.Tensor, temperatures: list[float]) -> torch.Tensor:
    """Divides each row of `logits` [positions, V] by its temperature."""
    if set(temperatures) == {1.0}:
        return logits
    return logits / logits.new_tensor(temperatures)[:, None]


def first_width(params: SamplingParams, top: int) -> int:
    """How many entries a worker first sends for each position of a given text.

    Some position of a text nearly always needs more than a few spare entries, and would cost the
    whole text an exchange. With no `top`, the likeliest symbol mostly settles `is_greedy`.
    """
    return 2 * top + _SPARE if top and not params.sampling.is_product else 1


def look_up(logits: torch.Tensor, ids: NDArray[np.int64], needs: list[Need]) -> list[Candidates]:
    """Runs on a worker, and answers one need for each row of `logits` [positions, V].

    An answer holds the log-probabilities of the `width` likeliest tokens and of the named ones.
    """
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
    workers: list[float | None]  # An entry is None if the worker's weight or probability is 0.
    top: list[tuple[int, float]]


def whole_logs(logits: torch.Tensor) -> NDArray[np.float32]:
    return to_host(logits.log_softmax(-1)).numpy()


class Inquiry(ABC):
    """Runs on the server, and asks the workers until one position's likelihoods are known."""

    def __init__(self, weights: tuple[float, ...], token: int, top: int) -> None:
        self._weights, self._token, self.top = weights, token, top
        self._answers = {w: Candidates({}, 0.0) for w, weight in enumerate(weights) if weight}

    def hear(self, later: Answers) -> None:
        for worker, answer in later.items():
            self._answers[worker] = self._answers[worker].joined(answer)

    def is_surely_beaten(self) -> bool:
        """Says whether the answers so far show that another token is likelier."""
        return False

    @abstractmethod
    def advance(self) -> Likelihoods | list[Need]:
        """Returns the likelihoods, or the asks that are still needed to find them."""

    def _result(self, by_worker: dict[int, float], mixed: dict[int, float]) -> Likelihoods:
        """Builds the result from log-probabilities.

        `by_worker` holds each worker's for the chosen token, and `mixed` the ensemble's by token.
        """
        ranked = sorted(mixed.items(), key=lambda pair: (-pair[1], pair[0]))[: self.top]
        each = (by_worker.get(worker, -math.inf) for worker in range(len(self._weights)))
        return Likelihoods(
            mixed[self._token],
            [log if log > -math.inf else None for log in each],
            [(token, log) for token, log in ranked if log > -math.inf],
        )


class _Bounds(NamedTuple):
    """What the answers so far prove about the ensemble's log-probabilities of N tokens."""

    tokens: NDArray[np.int64]  # [N]: some worker has sent each of these.
    is_unsent: NDArray[np.bool_]  # [workers, N]
    lows: NDArray[np.float64]  # [N]
    highs: NDArray[np.float64]  # [N]
    others: float  # No other token has more than this.


class MeanInquiry(Inquiry):
    def __init__(self, weights: tuple[float, ...], token: int, top: int) -> None:
        super().__init__(weights, token, top)
        self._width = top and top + _SPARE

    def _of_chosen_token(self) -> tuple[dict[int, float], float]:
        """Gives each worker's log-probability, and the ensemble's."""
        logs = {worker: answer.scores[self._token] for worker, answer in self._answers.items()}
        if (peak := max(logs.values())) == -math.inf:
            return logs, peak
        total = sum(self._weights[w] * math.exp(log - peak) for w, log in logs.items())
        return logs, peak + math.log(total)

    def _bounds(self) -> _Bounds:
        answers = self._answers.values()
        tokens = sorted(set[int]().union(*(answer.scores for answer in answers)))
        # The last column stands for any token that nobody has sent.
        logs = np.array([[*map(a.scores.get, tokens, repeat(math.inf)), math.inf] for a in answers])
        is_unsent, bounds = logs == math.inf, [[answer.bound] for answer in answers]
        log_weights = np.array([[math.log(self._weights[w])] for w in self._answers])
        lows = np.logaddexp.reduce(np.where(is_unsent, -math.inf, logs) + log_weights)
        highs = np.logaddexp.reduce(np.where(is_unsent, bounds, logs) + log_weights)
        return _Bounds(np.array(tokens), is_unsent[:, :-1], lows[:-1], highs[:-1], highs[-1])

    def _nth(self, values: NDArray[np.float64]) -> float:
        return float(np.sort(values)[-self.top]) if self.top <= len(values) else -math.inf

    def is_surely_beaten(self) -> bool:
        bounds = self._bounds()
        return bool(bounds.lows.max() > bounds.lows[bounds.tokens.searchsorted(self._token)])

    def advance(self) -> Likelihoods | list[Need]:
        if not any(answer.scores for answer in self._answers.values()):
            return [Need(worker, self._width, (self._token,)) for worker in self._answers]
        likeliest = {}
        if self.top:
            tokens, is_unsent, lows, highs, others = self._bounds()
            floor = self._nth(lows)
            # If a token that nobody sent could be in the top, only a wider ask can tell.
            if is_narrow := bool(others > self._nth(highs)):
                self._width = max(self._width * _GROWTH, self.top + _SPARE)
            is_wanted = is_unsent & (highs >= floor) & (highs > lows)
            if is_narrow or is_wanted.any():
                needs = (
                    Need(worker, self._width * is_narrow, tuple(tokens[wanted].tolist()))
                    for worker, wanted in zip(self._answers, is_wanted, strict=True)
                )
                return [need for need in needs if need.width or need.tokens]
            best = lows >= floor
            likeliest = dict(zip(tokens[best].tolist(), lows[best].tolist(), strict=True))
        by_worker, mixed = self._of_chosen_token()
        return self._result(by_worker, likeliest | {self._token: mixed})


class ProductInquiry(Inquiry):
    """Asks for whole distributions, because a product is normalised over every token."""

    def __init__(self, weights: tuple[float, ...], token: int, top: int, ids: NDArray[np.int64]):
        super().__init__(weights, token, top)
        self._ids = ids

    def advance(self) -> Likelihoods | list[Need]:
        answers = self._answers
        wholes = {w: answer.whole for w, answer in answers.items() if answer.whole is not None}
        if not wholes:
            return [Need(worker, WHOLE) for worker in answers]
        self._answers = {}  # Whole distributions are large, and a round has many inquiries.
        logs = torch.from_numpy(weighted_logs(self._weights, answers)).log_softmax(-1)
        column = int(np.searchsorted(self._ids, self._token))
        columns = [column, *logs.topk(min(self.top, len(logs))).indices.tolist()]
        mixed = dict(zip(self._ids[columns].tolist(), logs[columns].tolist(), strict=True))
        return self._result({w: float(whole[column]) for w, whole in wholes.items()}, mixed)


def inquiry_for(params: SamplingParams, token: int, top: int, ids: NDArray[np.int64]) -> Inquiry:
    if params.sampling.is_product:
        return ProductInquiry(params.weights, token, top, ids)
    return MeanInquiry(params.weights, token, top)
