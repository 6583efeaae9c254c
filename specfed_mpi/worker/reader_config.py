"""How a rank is to read its loaded model: as tokens, or as bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from specfed_mpi.models.passes.cache import BLOCK, Tokens
from specfed_mpi.models.text.decoding import Misfits
from specfed_mpi.models.text.spelling import Speller
from specfed_mpi.models.text.vocabulary import ModelView
from specfed_mpi.worker.byte_reader import ByteReader
from specfed_mpi.worker.reader import Reader
from specfed_mpi.worker.token_reader import TokenReader

if TYPE_CHECKING:  # a server without a draft is spared its imports
    from specfed_mpi.models.loading import LocalModel


@dataclass(frozen=True)
class ReaderConfig:
    view: ModelView
    blocks: int
    states: int
    alphabet: set[int] | None = None  # on bytes, those that every worker can read
    # For a draft on tokens: its own for one of the workers', and theirs that a text rules out.
    translate: Callable[[int], Tokens] | None = None
    misfits: Callable[[str], torch.Tensor] | None = None

    def reader(self, model: "LocalModel") -> Reader:
        runner, ids = model.runner(self.view, self.blocks, self.states), self.view.ids
        context = min(model.card.context, self.blocks * BLOCK)
        if self.alphabet:
            return ByteReader(runner, Speller(model.card), self.alphabet, ids, context)
        misfits = self.misfits or Misfits(model.card.tokenizer, ids)
        return TokenReader(runner, ids, model.device, misfits, self.translate, context)
