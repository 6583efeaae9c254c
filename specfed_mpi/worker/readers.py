"""Builds the reader of a loaded model from the server's description of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from specfed_mpi.errors import InputError
from specfed_mpi.grammars.lexicon import Lexicon, TokenLexicon
from specfed_mpi.models.passes.cache import BLOCK, Tokens
from specfed_mpi.models.text.decoding import Misfits
from specfed_mpi.models.text.spelling import Speller
from specfed_mpi.models.text.vocabulary import ModelView, whole_view
from specfed_mpi.transport.set_up import ReaderConfig
from specfed_mpi.worker.byte_reader import ByteReader
from specfed_mpi.worker.reader import Reader
from specfed_mpi.worker.token_reader import TokenReader

if TYPE_CHECKING:  # A server without a draft is spared this import.
    from specfed_mpi.models.loading import LocalModel


def token_reader(
    model: LocalModel,
    config: ReaderConfig,
    view: ModelView,
    lexicon: Lexicon,
    misfits: Callable[[str], torch.Tensor],
    translate: Callable[[int], Tokens] | None = None,
) -> Reader:
    runner = model.runner(view, config.blocks, config.states)
    return TokenReader(runner, lexicon, model.device, misfits, translate, _context(model, config))


def reader_for(model: LocalModel, config: ReaderConfig) -> Reader:
    card = model.card
    if config.alphabet:
        if other := next((one for one in model.cards if one.end_tokens != card.end_tokens), None):
            raise InputError(
                f"{card.name} and {other.name} have different end tokens, so on bytes each needs "
                "a rank of its own."
            )
        runner = model.runner(view := whole_view(card), config.blocks, config.states)
        return ByteReader(runner, Speller(card), config.alphabet, view.ids, _context(model, config))
    ids = np.delete(np.arange(config.id_limit), config.skipped_ids)
    view = ModelView(ids, np.array(config.absent_columns, np.int64))
    lexicon = TokenLexicon(card.tokenizer, ids, config.end_tokens)
    return token_reader(model, config, view, lexicon, Misfits(card.tokenizer, ids))


def _context(model: LocalModel, config: ReaderConfig) -> int:
    return min(model.card.context, config.blocks * BLOCK)
