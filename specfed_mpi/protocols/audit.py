"""Measures what compression does to one position, against the whole distributions."""

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.protocols.compression import Compressor, average, epsilon_of


def _total(values: torch.Tensor) -> float:
    return values.sum(dtype=torch.float64).item()


def audit(
    distributions: list[torch.Tensor],
    weights: list[float],
    q: torch.Tensor,
    cases: list[Compressor],
) -> dict[str, float | NDArray[np.float32]]:
    """Returns one position's figures for each compressor, under their names in metrics.h5.

    `distributions` holds each worker's [V] probabilities, and `q` [V] holds the draft's.
    """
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
