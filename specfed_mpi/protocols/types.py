"""Defines the plain values that the protocols, the engine and the wire share."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch


class Sampling(NamedTuple):
    """These settings say how logits become probabilities."""

    temperature: float = 1.0
    on_models: bool = False  # The temperature applies to each model, and not to their average.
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
    bias: tuple[tuple[int, float], ...] = ()  # Each pair is a token id and what its logit gains.


class NoiseKey(NamedTuple):
    """A position's random numbers depend only on these four values."""

    seed: int
    prompt: int
    sample: int
    position: int


class SamplingParams(NamedTuple):
    """Says how a request's tokens are drawn. Workers receive it with each sequence."""

    sampling: Sampling
    weights: tuple[float, ...]
    seed: int = 0
    prompt: int = 0  # The prompt's index is part of each noise key.
    penalties: Penalties | None = None
    healed: str = ""  # This text was cut off the prompt's end, and the model must write it again.
    score_temperature: float = 1.0  # A model's log-probabilities are looked up at this temperature.
    grammar: str = ""  # Each rank compiles this constraint with llguidance.


class Draws(NamedTuple):
    """Holds one model's logits at several positions that are all sampled in the same way."""

    sampling: Sampling
    logits: torch.Tensor  # The shape is [positions, V], and penalties are already applied.
    places: list[NoiseKey]  # Each position has one noise key.
    ids: torch.Tensor  # These [V] token ids name the columns of the logits.
    weights: tuple[float, ...] = (1.0,)
    worker: int = 0  # This worker's model gave the logits.
    named: list[tuple[int, ...]] | None = None  # The server asks for these tokens, by position.
    # Under a grammar the logits are masked. In a mean, this [positions, 1] is then the logarithm of
    # the probability that the allowed tokens had.
    log_shares: torch.Tensor | None = None


class Candidates(NamedTuple):
    """Holds the scores that one worker has sent for one position."""

    scores: dict[int, float]  # The key is a token id.
    bound: float  # No unsent score is larger than this.
    # This holds all [V] scores, if the server asked for them.
    whole: NDArray[np.float32] | None = None

    def joined(self, later: Candidates) -> Candidates:
        return Candidates(self.scores | later.scores, min(self.bound, later.bound), later.whole)


Answers = dict[int, Candidates]  # The key is a worker's number.
WHOLE = 2**32 - 1  # An ask of this width is for every score, as an array.


class Need(NamedTuple):
    """Says what the server still has to ask one worker about a position."""

    worker: int
    width: int  # A greater width asks for more of the best scores, and 0 asks for none.
    tokens: tuple[int, ...] = ()  # The server wants these tokens' scores, however low they are.


Evidence = tuple[str, int]  # Evidence names a guess's source, and says how sure that source is.
EVIDENCE_LEVELS = 10


@dataclass(slots=True)
class Guess:
    token: int
    source: str
    evidence: Evidence
    distribution: torch.Tensor | None = None  # The paper's protocols keep the draft's q [V].
    score: float = 0.0  # This is the token's score under `exact`, where it is known.


@dataclass(slots=True)
class PositionAnswers:
    """Holds the answers at a position, once every worker with a weight has given one."""

    params: SamplingParams
    place: NoiseKey
    answers: dict[int, Any]  # The key is a worker's number.
    guess: Guess | None
    asks: int = 1
    forced: int | None = None  # The grammar leaves only this token, so answers may be missing.


class Verdict(NamedTuple):
    token: int
    metrics: dict[str, Any]  # These fill the token's row in the `positions` table.


def lead_of(best: float, second: float) -> float:
    return math.log(best / second) if best > second > 0 else 0.0 if second else math.inf


def evidence_of(source: str, lead: float) -> Evidence:
    """A guess is as trustworthy as its score is far ahead of the runner-up's, in nats."""
    return source, int(min(2 * lead, EVIDENCE_LEVELS))


def rated(token: int, source: str, score: float, runner_up: float) -> Guess:
    return Guess(token, source, evidence_of(source, lead_of(score, runner_up)), None, score)


def id_type(id_limit: int) -> np.dtype[Any]:
    return np.dtype("<u2" if id_limit <= 2**16 else "<u4")
