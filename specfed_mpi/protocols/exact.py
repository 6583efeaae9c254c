"""The `exact` protocol: the token is argmax p / E^T, found from each worker's few best scores."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.protocols.noise import Stream, exponential
from specfed_mpi.protocols.sampling import Sampling, to_host
from specfed_mpi.protocols.types import Candidates, Place

ASKS = 4
_GROWTH = 8


def highest(
    scores: torch.Tensor, ids: torch.Tensor, count: int
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Each row's best scores and their tokens, in one copy to the host."""
    top = scores.topk(count)
    both = to_host(torch.cat([top.values, ids[top.indices].int().view(torch.float32)], 1)).numpy()
    return both[:, :count], both[:, count:].view(np.int32)


@dataclass(frozen=True)
class Race:
    sampling: Sampling
    weights: list[float]
    reach: float
    cap: int
    uses_triton: bool = False  # on a GPU

    @property
    def _exponent(self) -> float:
        temperature = self.sampling.temperature
        return 1.0 if temperature and self.sampling.on_models else temperature

    @property
    def _root(self) -> float:
        """Above T = 1, p / E^T can overflow float32, so its T-th root is held and sent."""
        return max(self._exponent, 1.0)

    def scores(self, logits: torch.Tensor, places: list[Place], ids: torch.Tensor) -> torch.Tensor:
        """[positions, V]"""
        scores = self.sampling.probabilities(logits)
        if self._exponent == 0:
            return scores
        noise = exponential(self.sampling.seed, places, Stream.RACE, ids, self.uses_triton)
        if self._exponent > 1:
            scores.log_().div_(self._root).exp_()
        elif self._exponent < 1:
            noise.log_().mul_(self._exponent).exp_()
        return scores.div_(noise)

    def candidates(self, scores: torch.Tensor, ids: torch.Tensor, ask: int = 0) -> list[Candidates]:
        """A worker's answer to the first ask (0) or a later one. The last takes every score."""
        size, is_last = scores.shape[-1], ask == ASKS - 1
        cap = size if is_last else min(self.cap * _GROWTH**ask, size)
        reach = np.inf if is_last else (self.reach * _GROWTH**ask) ** (1 / self._root)
        best, tokens = highest(scores, ids, min(cap + 1, size))
        best = np.pad(best, ((0, 0), (0, 1)))  # the bound is 0 if all are sent
        counts = ((best[:, :cap] >= best[:, :1] / reach) & (best[:, :cap] > 0)).sum(-1)
        return [
            Candidates(
                dict(zip(tokens[row, :count].tolist(), best[row, :count].tolist(), strict=True)),
                float(best[row, count]),
            )
            for row, count in enumerate(counts)
        ]

    def has_weight(self, workers: list[int]) -> bool:
        return any(self.weights[worker] for worker in workers)

    def _total(self, token: int, answers: list[Candidates | None], high: bool) -> float:
        """The weighted sum in rank order, with 0 or the bound where a worker left it out."""
        total, root = 0.0, self._root
        for weight, answer in zip(self.weights, answers, strict=True):
            if answer:
                total += weight * answer.scores.get(token, answer.bound if high else 0.0) ** root
        return total

    def leader(self, answers: list[Candidates | None]) -> tuple[int, float, dict[int, float]]:
        """The token with the best lower bound, that bound, and its rivals' upper bounds.

        The rival -1 stands for all unsent tokens, so it wins ties as an unseen lower id would.
        """
        sent = sorted({token for answer in answers if answer for token in answer.scores})
        lows = [self._total(token, answers, high=False) for token in sent]
        low = max(lows)
        best = sent.pop(lows.index(low))
        return best, low, {token: self._total(token, answers, high=True) for token in (-1, *sent)}

    def decide(self, answers: list[Candidates | None]) -> int | None:
        """The ensemble's token, or None when these answers cannot prove which it is."""
        best, low, rivals = self.leader(answers)
        proven = all(low > high or (low == high and best < rival) for rival, high in rivals.items())
        return best if proven else None
