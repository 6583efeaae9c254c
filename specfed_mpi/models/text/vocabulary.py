"""Finds the token ids that an ensemble may generate."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.models.card import Card
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.text.spelling import Speller


@dataclass(frozen=True)
class ModelView:
    """A view says which columns of one model's logits are the ensemble's V ids."""

    ids: NDArray[np.int64]  # [V], ascending
    absent: NDArray[np.int64]  # At these places in `ids`, the model has probability 0.
    columns: NDArray[np.int64] | None = None  # [V], or None if they are the ids themselves

    def selector(
        self, head_size: int, device: torch.device
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """Returns a function from logits [positions, head size] to [positions, V]."""
        chosen = self.ids if self.columns is None else self.columns
        if not len(self.absent) and np.array_equal(chosen, np.arange(len(chosen))):
            return lambda logits: logits[:, : len(self.ids)]
        columns = torch.from_numpy(chosen.clip(max=head_size - 1)).to(device)
        absent = torch.from_numpy(self.absent).to(device)
        return lambda logits: logits.index_select(1, columns).index_fill_(1, absent, -torch.inf)


class _Tokens:
    def __init__(self, card: Card) -> None:
        self.name = card.name
        vocabulary = card.tokenizer.get_vocab()
        self.text = {id_: text for text, id_ in vocabulary.items() if id_ < card.head_size}
        self.added = set(card.tokenizer.added_tokens_decoder)

    def differences(self, other: _Tokens) -> set[int]:
        """Returns the ids on which the two disagree."""
        if self.text == other.text:
            return set()
        return {id_ for id_, _ in self.text.items() ^ other.text.items()}

    def conflict(self, other: _Tokens) -> str | None:
        """Says how the two differ in more than added tokens, if they do."""
        if not (ids := self.differences(other) - self.added - other.added):
            return None
        id_ = min(ids)
        here, there = (
            repr(one.text[id_]) if id_ in one.text else "absent" for one in (self, other)
        )
        return (
            f"{self.name} and {other.name} have different vocabularies: id {id_} is {here} in "
            f"the first and {there} in the second."
        )


def whole_view(card: Card) -> ModelView:
    """Returns the view of all of a model's tokens."""
    return ModelView(np.array(sorted(_Tokens(card).text), np.int64), np.empty(0, np.int64))


class Vocabulary:
    """A vocabulary holds the ids on which all workers agree, and each worker's end tokens."""

    def __init__(self, workers: list[Card]) -> None:
        self._cards, self._workers = workers, [_Tokens(card) for card in workers]
        first = self._workers[0]
        self.conflict = next(filter(None, map(first.conflict, self._workers[1:])), None)
        self._disputed = {id_ for other in self._workers[1:] for id_ in first.differences(other)}
        pairs = zip(workers, self._workers, strict=True)
        self._ends = [card.end_tokens & tokens.text.keys() for card, tokens in pairs]
        self.end_tokens = set[int]().union(*self._ends)
        self.members = first.text.keys() - self._disputed | self.end_tokens
        self.ids = np.array(sorted(self.members), np.int64)

    @property
    def losses(self) -> list[str]:
        """These are the tokens that a worker has and the ensemble could not write."""
        pairs = zip(self._workers, self._ends, strict=True)
        return [
            o.text[n] for o, ends in pairs for n in sorted(self._disputed - ends) if n in o.text
        ]

    def _view(self, absent: set[int], columns: NDArray[np.int64] | None = None) -> ModelView:
        places = np.searchsorted(self.ids, sorted(absent)).astype(np.int64)
        return ModelView(self.ids, places, columns)

    def worker_view(self, worker: int) -> ModelView:
        texts, pairs = self._workers[worker].text, zip(self._workers, self._ends, strict=True)
        meant = {end for o, ends in pairs for end in ends if texts.get(end) == o.text[end]}
        return self._view(self.end_tokens - meant)

    def draft_view(self, card: Card) -> tuple[ModelView, Callable[[int], Tokens]]:
        """Returns the draft's view, and a function from a workers' token to the draft's tokens."""
        draft, first = _Tokens(card), self._workers[0]
        if first.conflict(draft):
            return self._foreign_view(Speller(self._cards[0]), Speller(card))
        disputed = self.members & first.differences(draft)
        view = self._view(disputed - self.end_tokens | self.members - draft.text.keys())
        return view, lambda token: (min(token, card.head_size - 1),)

    def _foreign_view(
        self, ours: Speller, draft: Speller
    ) -> tuple[ModelView, Callable[[int], Tokens]]:
        """A draft with another tokenizer guesses the tokens that are spelled alike in both."""
        twins = {id_: draft.token_of[s] for id_, s in ours.bytes_of.items() if s in draft.token_of}
        # Of two tokens with one spelling, the workers write only the usual one.
        guessed = twins.keys() & ours.token_of.values()
        if draft.end_tokens:
            twins |= dict.fromkeys(self.end_tokens, max(draft.end_tokens))
            guessed |= self.end_tokens

        def translate(token: int) -> Tokens:
            if token in twins:
                return (twins[token],)
            return tuple(draft.split(ours.spell([token])).values())

        columns = np.array([twins.get(id_, 0) for id_ in self.ids.tolist()], np.int64)
        return self._view(self.members - guessed, columns), translate
