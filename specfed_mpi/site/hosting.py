"""Loads a site's model and documents, and works out the offer that it makes to each job."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import cast, get_args

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.text.chat import PromptEncoder
from specfed_mpi.models.text.decoding import Decoder
from specfed_mpi.prompts.conversations import Conversation
from specfed_mpi.replies.formats import signs_in
from specfed_mpi.settings import SITE_PREFIX, Settings
from specfed_mpi.system.machine import this_machine
from specfed_mpi.system.resources import Footprint, Resources, share_out
from specfed_mpi.system.threads import use_threads
from specfed_mpi.transport.sites.cards import card_from
from specfed_mpi.transport.sites.frames import (
    THINK_BLOCK,
    Offer,
    PublicCard,
    PublicDocuments,
    SiteModel,
    TemplateOutline,
    TokenName,
)
from specfed_mpi.worker.indexing import Indexing, documents_config


def think_block(encoder: PromptEncoder, conversation: Conversation) -> str:
    """Returns the open or empty think block that the rendered prompt ends with, if any."""
    block = THINK_BLOCK.search(encoder.render(conversation))
    return block[0] if block else ""


def _outline(card: Card) -> TemplateOutline | None:
    encoder, decode = PromptEncoder(card, True, datetime.now()), Decoder(card.tokenizer)
    if not encoder.template:
        return None
    question = Conversation([{"role": "user", "content": "Hello"}])
    space = encoder.space_before_text(
        question, encoder.encode(question), lambda tokens: decode(tokens).encode()
    )
    usual, on, off = (
        think_block(encoder, replace(question, arguments=arguments))
        for arguments in ({}, {"enable_thinking": True}, {"enable_thinking": False})
    )
    return TemplateOutline(space, (usual, on, off), signs_in(encoder.template))


def _public_card(card: Card) -> PublicCard:
    tokenizer = card.tokenizer
    if not tokenizer.is_fast:
        raise InputError(f"A site needs a model with a tokenizer.json, and {card.name} has none.")
    named = [(role, getattr(tokenizer, f"{role}_token")) for role in get_args(TokenName)]
    return PublicCard(
        tokenizer.backend_tokenizer.to_str(),
        tuple((cast(TokenName, role), text) for role, text in named if text),
        bool(tokenizer.split_special_tokens),
        card.end_tokens,
        card.context,
        card.head_size,
        _outline(card),
    )


class HostedModel:
    def __init__(
        self, settings: Settings, name: str, hides_sources: bool, say: Callable[[str], None]
    ) -> None:
        """`settings` describes a job whose one worker is the site's model."""
        self._settings, self.hides_sources = settings, hides_sources
        self.uses_triton = settings.gpu_mode != "plain"
        self.model = model = LocalModel(settings.model_specs()[1])
        public = _public_card(model.card)
        # Errors about a prompt go to the coordinator, and name the card.
        self.card = replace(model.card, name=SITE_PREFIX + name)
        self.stand_in = card_from(public, self.card.name)
        documents = self._open_documents(say)
        use_threads(self._share_out(model.fetch()).threads[1])
        self.resources = resources = self._share_out(footprint := model.load())
        for note in (*model.card.warnings, *footprint.notes):
            say(f"Note: {note}")
        private = [model.revisions[0], model.card.tokenizer.chat_template, self.passage_template]
        revision = hashlib.sha256(json.dumps(private).encode()).hexdigest()[:32]
        self.offer = Offer(
            SiteModel(public, revision, footprint.arithmetic, documents),
            resources.blocks,
            resources.batch_size,
            resources.states,
            footprint.weight_bytes,
            bool(footprint.gpu),
        )

    def _open_documents(self, say: Callable[[str], None]) -> PublicDocuments | None:
        indexing = Indexing([documents_config(self._settings, 0)])
        while (state := indexing.wait_briefly()).summaries is None:
            for line in state.progress:
                say(line)
        self.corpus, self.passage_template = indexing.sources_of(0)
        return PublicDocuments(*summary) if (summary := state.summaries[0]) else None

    def _share_out(self, footprint: Footprint) -> Resources:
        """The first rank of this job of one worker stands for the coordinator, and has no model."""
        machine, card = this_machine(), self.model.card
        sizes = 2 * card.context, card.head_size
        machines = [replace(machine, used_bytes=0), machine]
        return share_out(self._settings, machines, [None, footprint], *sizes)
