"""What a request does to one model's logits before any temperature or filter."""

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.protocols.types import Penalties


def _counted(
    tokens: list[int], ids: NDArray[np.int64], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens' columns among `ids`, and how often each occurs."""
    distinct, counts = np.unique(np.array(tokens, np.int64), return_counts=True)
    columns = np.searchsorted(ids, distinct).clip(max=len(ids) - 1)
    is_member = ids[columns] == distinct
    found = (torch.from_numpy(values[is_member]).to(device) for values in (columns, counts))
    return next(found), next(found)


def penalise(
    logits: torch.Tensor,
    penalties: Penalties,
    ids: NDArray[np.int64],
    prompt: list[int],
    output: list[int],
) -> None:
    """Changes one position's [V] logits in place, in the order that vLLM and transformers use."""
    if penalties.bias:
        tokens, amounts = zip(*penalties.bias, strict=True)  # sorted, and all among the ids
        logits[_counted(list(tokens), ids, logits.device)[0]] += logits.new_tensor(amounts)
    if (factor := penalties.repetition) != 1:
        columns, _ = _counted(prompt + output, ids, logits.device)
        seen = logits[columns]
        logits[columns] = torch.where(seen < 0, seen * factor, seen / factor)
    if output and (penalties.presence or penalties.frequency):
        columns, counts = _counted(output, ids, logits.device)
        logits[columns] -= counts * penalties.frequency + penalties.presence
