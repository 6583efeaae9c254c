"""Plain values that the protocols and the wire share."""

from typing import Any, NamedTuple

import numpy as np


class Candidates(NamedTuple):
    """One worker's answer for one position under `exact`."""

    scores: dict[int, float]  # by token id, best first
    bound: float  # no unsent score is larger


class Place(NamedTuple):
    """What a position's random draws are keyed by, besides the seed."""

    prompt: int
    sample: int
    position: int


def id_type(id_limit: int) -> np.dtype[Any]:
    return np.dtype("<u2" if id_limit <= 2**16 else "<u4")
