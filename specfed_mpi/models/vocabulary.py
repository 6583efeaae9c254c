"""The token ids that an ensemble may generate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card


@dataclass(frozen=True)
class ModelView:
    """Which columns of one model's logits are the ensemble's V ids."""

    ids: NDArray[np.int64]  # [V], ascending
    absent: NDArray[np.int64]  # places in `ids` where this model has probability 0

    def selector(
        self, head_size: int, device: torch.device
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """[positions, head size] -> [positions, V]"""
        if not len(self.absent) and self.ids[-1] == len(self.ids) - 1:
            return lambda logits: logits[:, : len(self.ids)]
        columns = torch.from_numpy(self.ids.clip(max=head_size - 1)).to(device)
        absent = torch.from_numpy(self.absent).to(device)
        return lambda logits: logits.index_select(1, columns).index_fill_(1, absent, -torch.inf)


class _Tokens:
    def __init__(self, card: Card) -> None:
        self.name = card.name
        vocabulary = card.tokenizer.get_vocab()
        self.text = {id_: text for text, id_ in vocabulary.items() if id_ < card.head_size}
        self.added = set(card.tokenizer.added_tokens_decoder)

    def differences(self, other: "_Tokens") -> list[int]:
        """Ids on which the two disagree. Only added tokens may."""
        ids = sorted({id_ for id_, _ in self.text.items() ^ other.text.items()})
        for id_ in ids:
            if id_ not in self.added and id_ not in other.added:
                raise InputError(
                    f"{self.name} and {other.name} have different vocabularies: "
                    f"{self.contrast(other, id_)}. All models must share one tokenizer."
                )
        return ids

    def contrast(self, other: "_Tokens", id_: int) -> str:
        here, there = (
            repr(one.text[id_]) if id_ in one.text else "absent" for one in (self, other)
        )
        return f"id {id_} is {here} in the first and {there} in the second"


class Vocabulary:
    """The ids on which all workers agree, and each worker's end tokens."""

    def __init__(self, workers: list[Card]) -> None:
        self._workers = [_Tokens(card) for card in workers]
        first = self._workers[0]
        disputed = {id_ for other in self._workers[1:] for id_ in first.differences(other)}
        self.end_tokens: set[int] = set()
        for card, owner in zip(workers, self._workers, strict=True):
            for end in card.end_tokens & owner.text.keys():
                self.end_tokens.add(end)
                for other in self._workers:
                    if other.text.get(end, owner.text[end]) != owner.text[end]:
                        raise InputError(
                            f"An end token of {owner.name} means something else to {other.name}: "
                            f"{owner.contrast(other, end)}. Give both the same added tokens."
                        )
        self.members = first.text.keys() - disputed | self.end_tokens
        self.ids = np.array(sorted(self.members), np.int64)

    def _view(self, absent: set[int]) -> ModelView:
        return ModelView(self.ids, np.searchsorted(self.ids, sorted(absent)).astype(np.int64))

    def worker_view(self, worker: int) -> ModelView:
        return self._view(self.end_tokens - self._workers[worker].text.keys())

    def draft_view(self, card: Card) -> ModelView:
        draft = _Tokens(card)
        disputed = self.members.intersection(self._workers[0].differences(draft))
        return self._view(disputed - self.end_tokens | self.members - draft.text.keys())
