"""Turns logits into probabilities, with temperature and the sampling filters."""

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.errors import BadLogits
from specfed_mpi.protocols.types import Sampling

_CANDIDATES = 2048  # This many of the likeliest tokens nearly always hold top-p's nucleus.


def to_host(rows: torch.Tensor) -> torch.Tensor:
    """Copies rows to the CPU, and raises `BadLogits` if one of them is NaN.

    One bad logit makes its whole row NaN. The check is here because a copy waits for a GPU anyway.
    """
    rows = rows.cpu()
    if np.isnan(rows.numpy()[:, 0]).any():
        raise BadLogits("The model gave NaN or infinite logits.")
    return rows


def highest(
    values: torch.Tensor, ids: torch.Tensor, count: int
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Returns each row's best values and tokens [positions, count], in one copy to the CPU."""
    top = values.topk(count)
    both = to_host(torch.cat([top.values, ids[top.indices].int().view(torch.float32)], 1)).numpy()
    return both[:, :count], both[:, count:].view(np.int32)


def probabilities(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Turns one model's float32 logits [positions, V] into the probabilities that are averaged."""
    tempered = logits
    if sampling.temperature not in (0, 1) and (sampling.on_models or sampling.has_filters):
        tempered = (logits - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    kept = tempered if sampling.on_models else logits
    if sampling.has_filters:
        kept = kept.masked_fill(filtered(tempered, sampling).isneginf(), -torch.inf)
    return kept.softmax(-1)


def filtered(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Masks the same tokens as transformers' top-k, top-p and min-p warpers, in that order."""
    if sampling.top_k and sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p and sampling.top_p < 1:
        outside = _outside_nucleus(logits, sampling.top_p, sorts_all=logits.is_cpu)
        logits = logits.masked_fill(outside, -torch.inf)
    if sampling.min_p:
        shares = logits.softmax(-1)
        floor = sampling.min_p * shares.amax(-1, keepdim=True)
        logits = logits.masked_fill(shares < floor, -torch.inf)
    return logits


def _ascending_shares(logits: torch.Tensor, mass: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns enough of each row's highest logits to cover `mass`, in ascending order.

    The second result holds the probability of each such token together with all tokens below it.
    """
    if logits.shape[-1] > _CANDIDATES:
        top, shares = logits.topk(_CANDIDATES), logits.softmax(-1)
        rest = shares.scatter(-1, top.indices, 0).sum(-1, keepdim=True)
        if (rest <= 1 - mass).all():
            return top.values.flip(-1), rest + shares.gather(-1, top.indices).flip(-1).cumsum(-1)
    ascending = logits.sort().values
    return ascending, ascending.softmax(-1).cumsum(-1)


def _outside_nucleus(logits: torch.Tensor, mass: float, sorts_all: bool) -> torch.Tensor:
    if sorts_all:  # On a CPU, numpy's vectorised sort is many times faster than torch's.
        ascending = torch.from_numpy(np.sort(logits.numpy()))
        shares = ascending.softmax(-1).cumsum(-1)
    else:
        ascending, shares = _ascending_shares(logits, mass)
    dropped = (shares[:, :-1] <= 1 - mass).sum(-1, keepdim=True)
    edge = ascending.gather(-1, dropped)
    dropped += logits.shape[-1] - ascending.shape[-1]
    below, tied = logits < edge, logits == edge
    return below | (tied & (tied.cumsum(-1) <= dropped - below.sum(-1, keepdim=True)))
