"""Under `exact`, the token is argmax p / E^T, found from each worker's few best scores.

Here p is the ensemble's probability, E is Exponential(1) noise that every rank can compute, and T
is the temperature. A token's score on one worker is that worker's probability divided by E^T.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.errors import RequestFailed
from specfed_mpi.protocols import product
from specfed_mpi.protocols.cpu_race import best_scores
from specfed_mpi.protocols.noise import Stream, exponential, keys_of
from specfed_mpi.protocols.sampling import highest, probabilities, to_host
from specfed_mpi.protocols.types import (
    WHOLE,
    Answers,
    Candidates,
    Draws,
    Guess,
    Need,
    NoiseKey,
    PositionAnswers,
    Sampling,
    SamplingParams,
    Verdict,
    evidence_of,
    rated,
)
from specfed_mpi.transport.set_up import RaceConfig
from specfed_mpi.transport.wire import Wire

ASKS = 4  # A position is asked for at most this many times.
_GROWTH = 8  # Each ask multiplies the reach and the cap by this.
_LEAST_SCORE = np.float32(1e-30)
_LONGEST_LIST = 256  # The kernels take scores one by one, which is slow for longer lists.

# These are scores and tokens, both [positions, entries], and [positions] counts to send.
Best = tuple[NDArray[np.float32], NDArray[Any], NDArray[np.int64]]


def _exponent(sampling: Sampling) -> float:
    return 1.0 if sampling.temperature and sampling.on_models else sampling.temperature


def _root(sampling: Sampling) -> float:
    """Above T = 1, p / E^T can overflow float32, so its T-th root is held and sent."""
    return 1.0 if sampling.temperature <= 1 or sampling.on_models else sampling.temperature


def scores_of(draws: Draws) -> torch.Tensor:
    """Returns every token's score, as [positions, V]."""
    scores, exponent = probabilities(draws.logits, draws.sampling), _exponent(draws.sampling)
    if exponent == 0:
        return scores
    noise = exponential(draws.places, Stream.RACE, draws.ids)
    if exponent > 1:
        scores.log_().div_(exponent).exp_()
    elif exponent < 1:
        noise.log_().mul_(exponent).exp_()
    return scores.div_(noise)


def _highest_in_triton(
    draws: Draws, reach: float, count: int
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    from specfed_mpi.protocols.gpu_race import best_on_gpu  # Only PyTorch's CUDA build has Triton.

    p = probabilities(draws.logits, draws.sampling)
    keys = torch.from_numpy(keys_of(draws.places, Stream.RACE)).to(p.device, non_blocking=True)
    both = to_host(best_on_gpu(p, draws.ids, keys, _exponent(draws.sampling), reach, count)).numpy()
    return both[:, :count], both[:, count:].view(np.int32)


@cache
def triton_is_right(device: torch.device) -> bool:
    """Tells whether the kernels find PyTorch's tokens. Triton may lack a C compiler or the GPU."""
    ids = torch.arange(1600, device=device) * 101
    draws = Draws(Sampling(), ids.sin().expand(2, -1), [NoiseKey(7, 0, 0, n) for n in (0, 1)], ids)
    try:
        tokens = _highest_in_triton(draws, math.inf, 4)[1]
    except Exception:
        return False
    return np.array_equal(tokens, highest(scores_of(draws), ids, 4)[1])


def _lower_bounds(params: SamplingParams, answers: Answers) -> tuple[dict[int, float], float]:
    """Returns the weighted sum of each token's sent scores, and the most that unsent ones add."""
    lows: dict[int, float] = {}
    root, unsent = _root(params.sampling), 0.0
    for worker, (scores, bound, _) in answers.items():
        weight = params.weights[worker]
        unsent += weight * bound**root
        for token, score in scores.items():
            lows[token] = lows.get(token, 0.0) + weight * score**root
    return lows, unsent


def _standings(params: SamplingParams, answers: Answers) -> tuple[int, float, dict[int, float]]:
    """Returns the token with the best lower bound, that bound, and its rivals' upper bounds.

    The rival -1 stands for all unsent tokens, so it wins ties as an unseen lower id would.
    """
    lows, unsent = _lower_bounds(params, answers)
    best = max(sorted(lows), key=lows.__getitem__)
    root, rivals = _root(params.sampling), {-1: unsent}
    for token in lows.keys() - {best}:
        rivals[token] = 0.0
        for worker, (scores, bound, _) in answers.items():
            rivals[token] += params.weights[worker] * scores.get(token, bound) ** root
    return best, lows[best], rivals


def leader(params: SamplingParams, answers: Answers) -> Guess:
    """Guesses the token from the workers that have answered so far."""
    if params.sampling.is_product:
        token, lead = product.leader(params, answers)
        return Guess(token, "worker", evidence_of("worker", lead))
    best, low, rivals = _standings(params, answers)
    return rated(best, "worker", low, max(rivals.values()))


def winner(params: SamplingParams, answers: Answers) -> int | None:
    """Returns the ensemble's token, or None when these answers cannot prove which it is."""
    lows, unsent = _lower_bounds(params, answers)
    first, second, *_ = *sorted(lows.values(), reverse=True), 0.0
    if first > (second + unsent) * (1 + 1e-9):  # Most races are not close, and end here.
        return max(lows, key=lows.__getitem__)
    best, low, rivals = _standings(params, answers)
    proven = all(low > high or (low == high and best < rival) for rival, high in rivals.items())
    return best if proven else None


@dataclass(frozen=True)
class Race:
    """Serves as both the workers' half and the server's, since neither keeps any state."""

    wire: Wire
    reach: float
    cap: int
    ids: NDArray[np.int64]  # [V]
    uses_triton: bool = False  # This matters only on a GPU, where Triton can find the best scores.

    def _best(self, draws: Draws, reach: float, cap: int) -> Best:
        """Finds up to `cap` scores within reach of each row's best. The next one is the bound."""
        if draws.logits.is_cpu and cap <= _LONGEST_LIST:
            p = to_host(probabilities(draws.logits, draws.sampling)).numpy()
            keys, exponent = keys_of(draws.places, Stream.RACE), float(_exponent(draws.sampling))
            return best_scores(p, draws.ids.numpy(), keys, exponent, float(reach), cap)
        count = min(cap + 1, len(draws.ids))
        if self.uses_triton and cap <= _LONGEST_LIST and triton_is_right(draws.logits.device):
            best, tokens = _highest_in_triton(draws, reach, count)
        else:
            best, tokens = highest(scores_of(draws), draws.ids, count)
        best = np.pad(best, ((0, 0), (0, 1)))  # The bound is 0 if every score is sent.
        counts = ((best[:, :cap] >= best[:, :1] / reach) & (best[:, :cap] > 0)).sum(-1)
        return best, tokens, counts

    def _within(self, draws: Draws, width: int, reach: float) -> Best:
        """Each ask reaches further, and the last takes every score."""
        size, growth = len(draws.ids), _GROWTH ** (width - 1)
        reach, cap = (reach * growth) ** (1 / _root(draws.sampling)), self.cap * growth
        return self._best(draws, *((np.inf, size) if width == ASKS else (reach, min(cap, size))))

    def _product_answer(self, draws: Draws, width: int) -> list[bytes]:
        if width == 1 and product.only_guesses(draws, draws.worker):
            kept, offsets = product.plausible(draws)
            scores, tokens, counts = self._within(kept, width, self.reach)
            # A bound of 0 would rule the unsent tokens out.
            logs = np.log(scores.clip(_LEAST_SCORE)) * np.float32(_root(draws.sampling))
            return self.wire.encode_best(logs + offsets, tokens, counts)
        reach = np.inf if product.must_send_support(draws, draws.worker) else self.reach
        draws = product.shaped(draws, draws.worker)
        if width == WHOLE:
            return list(map(self.wire.encode_whole, product.log_scores(draws)))
        answers = [Candidates({}, math.inf)] * len(draws.places)
        if width:
            scores, tokens, counts = self._within(draws, width, reach)
            with np.errstate(divide="ignore"):
                logs = np.log(scores) * np.float32(_root(draws.sampling))
            encoded = self.wire.encode_best(logs, tokens, counts)
            if not any(draws.named or ()):
                return encoded
            answers = self.wire.decode_candidates(b"".join(encoded))
        every = product.log_scores(draws)
        for row, named in enumerate(draws.named or ()):
            values = every[row, np.searchsorted(self.ids, named)].tolist()
            answers[row] = answers[row].joined(
                Candidates(dict(zip(named, values, strict=True)), math.inf)
            )
        return list(map(self.wire.encode_candidates, answers))

    def answer(self, draws: Draws, width: int) -> list[bytes]:
        if draws.sampling.is_product:
            return self._product_answer(draws, width)
        return self.wire.encode_best(*self._within(draws, width, self.reach))

    def pack(self, answers: list[bytes]) -> bytes:
        return b"".join(answers)

    def description(self) -> dict[str, Any]:
        return {"scheme": None, "audit_cases": []}

    def worker_config(self) -> RaceConfig:
        return RaceConfig(self.reach, self.cap, self.uses_triton)

    def unpack(self, data: bytes, count: int) -> list[Candidates]:
        return self.wire.decode_candidates(data)

    def guesses(self, draws: Draws) -> list[Guess]:
        draws = product.shaped(draws, 0) if draws.sampling.is_product else draws
        scores, tokens, _ = (part.tolist() for part in self._best(draws, 1.0, 1))
        return [rated(ids[0], "draft", *row[:2]) for ids, row in zip(tokens, scores, strict=True)]

    def _outcome(self, position: PositionAnswers) -> int | list[Need]:
        if position.params.sampling.is_product:
            return product.winner(position, self.ids)
        if (token := winner(position.params, position.answers)) is not None:
            return token
        if position.asks == ASKS:
            raise RequestFailed("Every score at a position is zero, so no token can be chosen.")
        return [Need(worker, position.asks + 1) for worker in position.answers]

    def decide(self, position: PositionAnswers) -> Verdict | list[Need]:
        if isinstance(outcome := self._outcome(position), list):
            return outcome
        entries, agrees = [0] * len(position.params.weights), [-1] * len(position.params.weights)
        for worker, (scores, _, whole) in position.answers.items():
            entries[worker] = len(scores if whole is None else whole)
            agrees[worker] = next(iter(scores)) == outcome  # A worker sends its best token first.
        return Verdict(outcome, {"entries": entries, "asks": position.asks, "agrees": agrees})
