"""Logits to probabilities: temperature and the sampling filters."""

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.errors import BadLogits
from specfed_mpi.protocols.types import Sampling

_CANDIDATES = 2048  # tokens, which nearly always hold a nucleus


def to_host(rows: torch.Tensor) -> torch.Tensor:
    """Waits for a GPU. A bad logit makes its whole row NaN, which shows only here."""
    rows = rows.cpu()
    if np.isnan(rows.numpy()[:, 0]).any():
        raise BadLogits("The model gave NaN or infinite logits.")
    return rows


def highest(
    values: torch.Tensor, ids: torch.Tensor, count: int
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Each row's best values and their tokens, in one copy to the host."""
    top = values.topk(count)
    both = to_host(torch.cat([top.values, ids[top.indices].int().view(torch.float32)], 1)).numpy()
    return both[:, :count], both[:, count:].view(np.int32)


def probabilities(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """[positions, V] float32 -> one model's share of the ensemble, before its weight."""
    tempered = logits
    if sampling.temperature not in (0, 1) and (sampling.on_models or sampling.has_filters):
        tempered = (logits - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    kept = tempered if sampling.on_models else logits
    if sampling.has_filters:
        kept = kept.masked_fill(filtered(tempered, sampling).isneginf(), -torch.inf)
    return kept.softmax(-1)


def filtered(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """The same support as transformers' top-k, top-p and min-p warpers, in that order."""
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
    """The highest logits in order, with the share of each and all below it. They cover `mass`."""
    if logits.shape[-1] > _CANDIDATES:
        top, shares = logits.topk(_CANDIDATES), logits.softmax(-1)
        rest = shares.scatter(-1, top.indices, 0).sum(-1, keepdim=True)
        if (rest <= 1 - mass).all():
            return top.values.flip(-1), rest + shares.gather(-1, top.indices).flip(-1).cumsum(-1)
    ascending = logits.sort().values
    return ascending, ascending.softmax(-1).cumsum(-1)


def _outside_nucleus(logits: torch.Tensor, mass: float, sorts_all: bool) -> torch.Tensor:
    if sorts_all:  # numpy's vectorised sort of values is many times faster than torch's on a CPU
        ascending = torch.from_numpy(np.sort(logits.numpy()))
        shares = ascending.softmax(-1).cumsum(-1)
    else:
        ascending, shares = _ascending_shares(logits, mass)
    dropped = (shares[:, :-1] <= 1 - mass).sum(-1, keepdim=True)
    edge = ascending.gather(-1, dropped)
    dropped += logits.shape[-1] - ascending.shape[-1]
    below, tied = logits < edge, logits == edge
    return below | (tied & (tied.cumsum(-1) <= dropped - below.sum(-1, keepdim=True)))
