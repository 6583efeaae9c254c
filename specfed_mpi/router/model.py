"""A fitted router: softmax regression from a prompt's features to the workers' weights."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from specfed_mpi.router.features import Content, buckets_of, feature_value, text_of
from specfed_mpi.weighting import softmax


@dataclass(frozen=True, eq=False)
class Router:
    workers: list[str]
    bias: NDArray[np.float64]  # [workers]
    coefficients: NDArray[np.float64]  # [buckets, workers]

    @cached_property
    def digest(self) -> str:
        """Identifies the workers and the numbers, however the router's file is laid out."""
        numbers = np.vstack([self.bias, self.coefficients]) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        content = json.dumps(self.workers).encode() + numbers.astype("<f8").tobytes()
        return hashlib.sha256(content).hexdigest()

    def weights(self, content: Content) -> list[float]:
        """Returns a weight for each worker. They sum to 1, and a negligible one is 0.

        The output depends on the weights' last bits, so these must be the same on every machine.
        `math.fsum` is correctly rounded, and numpy's `sum` is not.
        """
        buckets = buckets_of(text_of(content))
        value, by_worker = feature_value(len(buckets)), self.coefficients[buckets].T.tolist()
        logits = [
            bias + value * math.fsum(coefficients)
            for bias, coefficients in zip(self.bias.tolist(), by_worker, strict=True)
        ]
        return softmax(logits)
