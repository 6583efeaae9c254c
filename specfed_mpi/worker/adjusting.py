"""What a request does to a model's logits before any temperature or filter.

This is the one place where logits are changed, on tokens and on bytes alike.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.protocols.types import Draws, Penalties, SamplingParams


class Context(NamedTuple):
    """What precedes a row of logits."""

    params: SamplingParams
    prompt: Tokens
    output: Tokens


def _counted(
    tokens: list[int], ids: NDArray[np.int64], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens' columns among `ids`, and how often each occurs."""
    distinct, counts = np.unique(np.array(tokens, np.int64), return_counts=True)
    columns = np.searchsorted(ids, distinct).clip(max=len(ids) - 1)
    is_member = ids[columns] == distinct
    found = (torch.from_numpy(values[is_member]).to(device) for values in (columns, counts))
    return next(found), next(found)


def _penalise(
    logits: torch.Tensor,
    penalties: Penalties,
    ids: NDArray[np.int64],
    prompt: list[int],
    output: list[int],
) -> None:
    """Changes one position's [V] logits in place, in the order that vLLM and transformers use."""
    if penalties.bias:
        tokens, amounts = zip(*penalties.bias, strict=True)  # They are sorted, and all in `ids`.
        logits[_counted(list(tokens), ids, logits.device)[0]] += logits.new_tensor(amounts)
    if (factor := penalties.repetition) != 1:
        columns, _ = _counted(prompt + output, ids, logits.device)
        seen = logits[columns]
        logits[columns] = torch.where(seen < 0, seen * factor, seen / factor)
    if output and (penalties.presence or penalties.frequency):
        columns, counts = _counted(output, ids, logits.device)
        logits[columns] -= counts * penalties.frequency + penalties.presence


def _log_total(logits: torch.Tensor) -> torch.Tensor:
    """Equals `logsumexp` of each row, which takes three times as long where most are masked."""
    return logits.amax(-1, keepdim=True) - logits.log_softmax(-1).amax(-1, keepdim=True)


def constrained(draws: Draws, allowed: torch.Tensor) -> Draws:
    """Masks all but the `allowed` [positions, V] symbols, and notes the share that they had."""
    sampling, logits = draws.sampling, draws.logits
    masked = logits.where(allowed, -torch.inf)
    if sampling.is_product:
        return draws._replace(logits=masked)
    kept = masked
    if sampling.on_models and sampling.temperature not in (0, 1):
        logits = (logits - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
        kept = logits.where(allowed, -torch.inf)
    return draws._replace(logits=masked, log_shares=_log_total(kept) - _log_total(logits))


class LogitAdjuster:
    def __init__(
        self, ids: NDArray[np.int64], misfits: Callable[[str], torch.Tensor] | None = None
    ) -> None:
        """`ids` names the logits' V columns.

        `misfits` gives the mask [V] of the tokens that do not start with a text.
        Without `misfits` nothing is healed here: on bytes, the healed text is read as given.
        """
        self._ids, self._misfits = ids, misfits

    def __call__(self, logits: torch.Tensor, contexts: list[Context]) -> torch.Tensor:
        """Applies bias, penalties and healing to a copy of [positions, V], if any is needed."""
        adjusted = logits
        for row, (params, prompt, output) in enumerate(contexts):
            misfits = self._misfits if params.healed and not output else None
            if (params.penalties or misfits) and adjusted is logits:
                adjusted = logits.clone()
            if params.penalties:
                _penalise(adjusted[row], params.penalties, self._ids, list(prompt), list(output))
            if misfits:
                adjusted[row].masked_fill_(misfits(params.healed).to(logits.device), -torch.inf)
        return adjusted
