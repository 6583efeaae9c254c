"""The paper's speculative sampling, and the audit of what compression does to it."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.protocols.compression import Compressor, epsilon_of
from specfed_mpi.protocols.noise import Stream, exponential, uniform
from specfed_mpi.protocols.sampling import Sampling
from specfed_mpi.protocols.types import Place


def average(distributions: list[torch.Tensor], weights: list[float]) -> torch.Tensor:
    total = torch.zeros_like(distributions[0])
    for distribution, weight in zip(distributions, weights, strict=True):
        total.add_(distribution, alpha=weight)
    return total


@dataclass(frozen=True)
class Speculation:
    """Tokens here are indices into the ensemble's V ids."""

    sampling: Sampling
    size: int

    def draw(self, masses: torch.Tensor, places: list[Place], stream: Stream) -> list[int]:
        """A sample from each row of [positions, V]; the rows need not sum to 1."""
        if self.sampling.temperature:
            masses = masses / exponential(
                self.sampling.seed, places, stream, torch.arange(self.size)
            )
        return masses.numpy().argmax(-1).tolist()  # type: ignore[no-any-return]

    def verify(
        self, p: torch.Tensor, drafted: tuple[int, torch.Tensor] | None, place: Place
    ) -> int:
        """A sample of p, which is the drafted token (drawn from q) as often as can be."""
        if drafted and self.sampling.temperature:
            token, q = drafted
            if (
                uniform(self.sampling.seed, place, Stream.ACCEPT) * q[token].item()
                < p[token].item()
            ):
                return token
            residual = (p - q).clamp_(min=0)
            p = residual if residual.any() else p
        return self.draw(p[None], [place], Stream.RESIDUAL)[0]


def _total(values: torch.Tensor) -> float:
    return values.sum(dtype=torch.float64).item()


def audit(
    distributions: list[torch.Tensor],
    weights: list[float],
    q: torch.Tensor,
    cases: list[Compressor],
) -> dict[str, float | NDArray[np.float32]]:
    """One position's figures, by their column names, for each case of compression."""
    p = average(distributions, weights)
    epsilon, error, size = np.empty((3, len(cases), len(distributions)), np.float32)
    bias, acceptance = np.empty((2, len(cases)), np.float32)
    for case, compressor in enumerate(cases):
        rebuilt = []
        for worker, distribution in enumerate(distributions):
            data = compressor.encode(distribution)
            rebuilt.append(compressor.rebuild(data))
            epsilon[case, worker], size[case, worker] = epsilon_of(data), len(data)
            error[case, worker] = _total((rebuilt[-1] - distribution).abs_())
        estimate = average(rebuilt, weights)
        bias[case] = _total((estimate - p).abs_())
        acceptance[case] = _total(torch.minimum(estimate, q))
    return {
        "acceptance": _total(torch.minimum(p, q)),
        "audit_epsilon": epsilon,
        "audit_local_error": error,
        "audit_bytes": size,
        "audit_bias": bias,
        "audit_acceptance": acceptance,
    }
