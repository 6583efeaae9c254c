"""Logits to probabilities: temperature and the sampling filters."""

from dataclasses import dataclass

import numpy as np
import torch

from specfed_mpi.errors import JobEnd


def to_host(rows: torch.Tensor) -> torch.Tensor:
    """The one wait for a GPU. A bad logit makes its whole row NaN, which shows only here."""
    rows = rows.cpu()
    if np.isnan(rows.numpy()[:, 0]).any():
        raise JobEnd(
            "The model gave NaN or infinite logits. Its weights may be damaged, or a 16-bit "
            "--dtype may have overflowed."
        )
    return rows


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    on_models: bool = False
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int = 0

    @property
    def has_filters(self) -> bool:
        return bool(self.temperature and (self.top_k or self.min_p or (self.top_p or 1) < 1))

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """[positions, V] float32 -> one model's share of the ensemble, before its weight."""
        tempered = logits
        if self.temperature not in (0, 1) and (self.on_models or self.has_filters):
            tempered = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        kept = tempered if self.on_models else logits
        if self.has_filters:
            kept = kept.masked_fill(self._filtered(tempered).isneginf(), -torch.inf)
        return kept.softmax(-1)

    def distributions(self, logits: torch.Tensor) -> torch.Tensor:
        """The probabilities on the host, for the paper's protocols."""
        return to_host(self.probabilities(logits))

    def _filtered(self, logits: torch.Tensor) -> torch.Tensor:
        """The same support as transformers' top-k, top-p and min-p warpers, in that order."""
        if self.top_k and self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p and self.top_p < 1:
            logits = logits.masked_fill(_outside_nucleus(logits, self.top_p), -torch.inf)
        if self.min_p:
            probabilities = logits.softmax(-1)
            floor = self.min_p * probabilities.amax(-1, keepdim=True)
            logits = logits.masked_fill(probabilities < floor, -torch.inf)
        return logits


def _outside_nucleus(logits: torch.Tensor, mass: float) -> torch.Tensor:
    # numpy's vectorised sort of values is many times faster than torch's on a CPU.
    ascending = torch.from_numpy(np.sort(logits.numpy())) if logits.is_cpu else logits.sort().values
    dropped = (ascending.softmax(-1).cumsum(-1)[:, :-1] <= 1 - mass).sum(-1, keepdim=True)
    edge = ascending.gather(-1, dropped)
    below, tied = logits < edge, logits == edge
    return below | (tied & (tied.cumsum(-1) <= dropped - below.sum(-1, keepdim=True)))
