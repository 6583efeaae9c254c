"""Brings up the models in steps, checking each before the next costs anything."""

from datetime import datetime
from typing import Any

import torch

from specfed_mpi.machine import Machine, this_machine
from specfed_mpi.models.card import Card
from specfed_mpi.models.loading import Footprint, LocalModel, use_threads
from specfed_mpi.models.text import Decoder, PromptEncoder
from specfed_mpi.models.vocabulary import Vocabulary
from specfed_mpi.prompts.columns import Prompt
from specfed_mpi.scorer import Assignment
from specfed_mpi.server.admission import SequenceMaker
from specfed_mpi.server.console import say, show_first_prompt
from specfed_mpi.server.drafter import DraftModel
from specfed_mpi.server.federation import Federation
from specfed_mpi.server.forecast import Cost, Forecast
from specfed_mpi.server.guesser import Guesser
from specfed_mpi.server.loop import RoundLoop
from specfed_mpi.server.pacing import AdaptivePacer, FixedPacer, Pacer
from specfed_mpi.server.protocol import ExactProtocol, PaperProtocol
from specfed_mpi.server.resources import share_out
from specfed_mpi.server.rounds import Rounds
from specfed_mpi.settings import Settings
from specfed_mpi.transport.wire import Wire


class Ensemble:
    def __init__(
        self,
        settings: Settings,
        federation: Federation,
        cards: list[Card],
        draft: LocalModel | None,
    ) -> None:
        self._settings, self._federation = settings, federation
        self._cards, self._draft = cards, draft
        self._vocabulary = Vocabulary(cards)
        self._draft_view = self._vocabulary.draft_view(draft.card) if draft else None
        self._all_cards = [*cards, draft.card] if draft else cards
        self._wire = Wire(len(cards), max(card.head_size for card in cards))
        kind = ExactProtocol if settings.is_exact else PaperProtocol
        self._protocol = kind(settings, self._vocabulary, self._wire)
        if settings.device[0] == "auto" and torch.cuda.is_available():
            say("Note: --device auto runs on the CPU. To use the GPUs, add --device cuda.")

    def sequence_maker(self, date: datetime, examples: list[Prompt]) -> SequenceMaker:
        """Tries the examples on every worker's chat template."""
        settings = self._settings
        encoders = [PromptEncoder(card, settings.chat == "auto", date) for card in self._all_cards]
        workers = encoders[: len(self._cards)]
        rendered = [
            {
                encoder.card.name: encoder.render(prompt.messages(settings.system))
                for encoder in workers
            }
            for prompt in examples
        ]
        if rendered:
            show_first_prompt(rendered[0])
        draft = encoders[-1] if self._draft else None
        decoder = Decoder(self._cards[0].tokenizer)
        return SequenceMaker(settings, workers, draft, self._vocabulary.end_tokens, decoder)

    def fetch(self) -> dict[str, Any]:
        """Downloads the weights and checks that they fit. Returns what identifies the models."""
        settings = self._settings
        self._footprints: list[Footprint | None] = [None]

        def fetch_draft() -> None:
            if self._draft:
                self._footprints[0] = self._draft.fetch(settings.allow_pickle)

        replies = self._federation.call(
            "fetch", [(settings.allow_pickle,)] * len(self._cards), fetch_draft
        )
        self._footprints += [footprint for footprint, _ in replies]
        self.machines: list[Machine] = [this_machine(), *(machine for _, machine in replies)]
        # The draft's own prompt can be longer than the workers', so twice is a sequence's most.
        context = 2 * max(card.context for card in self._all_cards)
        self.resources = share_out(settings, self.machines, self._footprints, context)
        models = [
            footprint
            and {"name": name, "revision": footprint.revision, "arithmetic": footprint.arithmetic}
            for name, footprint in zip(
                [settings.draft, *settings.workers], self._footprints, strict=True
            )
        ]
        return {
            "draft": models[0],
            "workers": models[1:],
            "vocabulary_size": len(self._vocabulary.ids),
            **self._protocol.description(),
        }

    def load(self) -> RoundLoop:
        settings, resources = self._settings, self.resources
        costs = [Cost(f.weight_bytes, bool(f.gpu)) for f in self._footprints if f]
        drafts: list[DraftModel] = []

        def load_draft() -> None:
            use_threads(resources.threads[0])
            if self._draft and self._draft_view:
                on_layer = self._federation.link.heartbeat.progress
                # Under `exact` the draft cannot change the output, so 8-bit weights are safe.
                runner = self._draft.load(
                    self._draft_view, resources.blocks, on_layer, settings.is_exact
                )
                drafts.append(DraftModel(runner, self._draft.card, costs.pop(0)))

        assignments = [
            Assignment(
                worker,
                next(group for group in resources.turns if worker in group),
                resources.threads[worker + 1],
                resources.blocks,
                self._vocabulary.worker_view(worker),
                self._wire,
                self._protocol.for_worker(worker),
            )
            for worker in range(len(self._cards))
        ]
        self._federation.call("load", [(assignment,) for assignment in assignments], load_draft)
        draft, protocol = drafts[0] if drafts else None, self._protocol
        forecast, verifier = Forecast(costs, resources.turns), protocol.verifier(draft)
        guesser = Guesser(verifier, draft, forecast, self._vocabulary.members)
        pacer: Pacer
        if isinstance(settings.gamma, int):
            pacer = FixedPacer(guesser, settings.gamma)
        else:
            assert isinstance(protocol, ExactProtocol)
            pacer = AdaptivePacer(guesser, protocol.race)
        rounds = Rounds(self._federation, self._wire, protocol.decode)
        return RoundLoop(pacer, verifier, draft, forecast, rounds, resources, self._federation.stop)
