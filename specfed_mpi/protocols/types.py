"""Plain values that the protocols, the engine and the wire share."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch


class Sampling(NamedTuple):
    """How logits become probabilities."""

    temperature: float = 1.0
    on_models: bool = False
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    is_product: bool = False

    @property
    def has_filters(self) -> bool:
        applies = self.temperature or self.is_product
        return bool(applies and (self.top_k or self.min_p or (self.top_p or 1) < 1))


class Penalties(NamedTuple):
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    bias: tuple[tuple[int, float], ...] = ()  # by token id


class NoiseKey(NamedTuple):
    """What a position's random draws are keyed by."""

    seed: int
    prompt: int
    sample: int
    position: int


class SamplingParams(NamedTuple):
    """All that a request says about how its tokens are drawn. It travels with each sequence."""

    sampling: Sampling
    weights: tuple[float, ...]
    seed: int = 0
    prompt: int = 0  # the index that the noise is keyed by
    penalties: Penalties | None = None
    healed: str = ""  # the prompt's end, which the model is made to write again


class Draws(NamedTuple):
    """Positions with one way of sampling."""

    sampling: Sampling
    logits: "torch.Tensor"  # [positions, V], after penalties
    places: list[NoiseKey]
    ids: "torch.Tensor"  # [V]
    weights: tuple[float, ...] = (1.0,)
    worker: int = 0  # This worker's model gave the logits.
    named: list[tuple[int, ...]] | None = None  # The server asks for these tokens, by position.


class Candidates(NamedTuple):
    """Some of one worker's values at one position."""

    scores: dict[int, float]  # by token id
    bound: float  # no unsent value is larger
    whole: NDArray[np.float32] | None = None  # [V]

    def joined(self, later: "Candidates") -> "Candidates":
        return Candidates(self.scores | later.scores, min(self.bound, later.bound), later.whole)


Answers = dict[int, Candidates]  # by worker
WHOLE = 2**32 - 1  # a width: every value, as an array


class Need(NamedTuple):
    """What the server still has to learn from one worker about a position."""

    worker: int
    width: int  # how much of the top, in the protocol's own measure; 0 for none
    tokens: tuple[int, ...] = ()  # named ones


Evidence = tuple[str, int]  # who vouches for a guess, and how strongly
EVIDENCE_LEVELS = 10


@dataclass(slots=True)
class Guess:
    token: int
    source: str
    evidence: Evidence
    distribution: "torch.Tensor | None" = None  # q, under the paper's protocols
    score: float = 0.0  # in the race


@dataclass(slots=True)
class PositionAnswers:
    """A position that every worker with a weight has answered."""

    params: SamplingParams
    place: NoiseKey
    answers: dict[int, Any]  # by worker
    guess: Guess | None
    asks: int = 1


class Verdict(NamedTuple):
    token: int
    metrics: dict[str, Any]  # columns for its row in `positions`


def lead_of(best: float, second: float) -> float:
    return math.log(best / second) if best > second > 0 else 0.0 if second else math.inf


def evidence_of(source: str, lead: float) -> Evidence:
    """A guess is as trustworthy as its score is far ahead of the runner-up's, in nats."""
    return source, int(min(2 * lead, EVIDENCE_LEVELS))


def ranked(source: str, scores: list[tuple[int, float]], runner_up: float) -> list[Guess]:
    """scores: by token, best first. The best is rated by its lead, and each rival by its lag."""
    (token, best), *others = scores
    return [Guess(token, source, evidence_of(source, lead_of(best, runner_up)), None, best)] + [
        Guess(rival, source, evidence_of(f"{source}'s rival", lead_of(best, score)))
        for rival, score in others
    ]


def id_type(id_limit: int) -> np.dtype[Any]:
    return np.dtype("<u2" if id_limit <= 2**16 else "<u4")
