"""Brings up the models in steps, checking each before the next costs anything."""

from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from specfed_mpi.drafting.costs import Cost, Forecast
from specfed_mpi.drafting.guesser import Guesser
from specfed_mpi.drafting.policy import AdaptivePolicy, FixedPolicy, Policy
from specfed_mpi.drafting.sources import DraftModel
from specfed_mpi.engine.engine import Engine
from specfed_mpi.engine.federation import Federation
from specfed_mpi.engine.intake import Intake, Own
from specfed_mpi.engine.request import DRAFT
from specfed_mpi.engine.scheduler import Scheduler
from specfed_mpi.engine.scoring import ScoringEngine
from specfed_mpi.engine.units import TokenUnit, choose_unit
from specfed_mpi.engine.workers import Workers
from specfed_mpi.models.card import Card
from specfed_mpi.protocols.base import ServerHalf
from specfed_mpi.protocols.exact import Race
from specfed_mpi.protocols.paper import Speculation
from specfed_mpi.settings import MOST_ROUNDS, Settings
from specfed_mpi.system.machine import Machine, this_machine
from specfed_mpi.system.resources import Footprint, share_out
from specfed_mpi.system.threads import use_threads
from specfed_mpi.transport.wire import Wire
from specfed_mpi.worker.reader_config import ReaderConfig
from specfed_mpi.worker.scorer import Assignment, warm_up

if TYPE_CHECKING:  # a server without a draft is spared its imports
    from specfed_mpi.models.loading import LocalModel


class Deployment:
    """Made by `describe`. Then `identity` downloads the weights, and `engine` loads them."""

    def __init__(
        self,
        settings: Settings,
        federation: Federation,
        cards: list[Card],
        draft: "LocalModel | None",
    ) -> None:
        self.settings, self.federation = settings, federation
        self._draft = draft
        self.cards = dict(enumerate(cards)) | ({DRAFT: draft.card} if draft else {})
        self.unit = unit = choose_unit(settings, self.cards)
        self._wire = Wire(len(cards), unit.id_limit)
        self._protocol: ServerHalf
        if settings.is_exact:
            assert settings.reach
            reach = max(settings.reach * unit.reach_share, 1.0)
            uses_triton = settings.gpu_mode != "plain"
            self._protocol = Race(self._wire, reach, settings.cap, unit.ids, uses_triton)
        else:
            assert isinstance(unit, TokenUnit)
            self._protocol = Speculation(settings, unit.ids, unit.misfits)
        self._workers = Workers(
            federation, self._wire, self._protocol.unpack, len(unit.ids), unit.is_bytes
        )

    def intake(self, settings: Settings, date: datetime, imposed: Own | None = None) -> Intake:
        return Intake(settings, self.cards, self.unit, date, imposed)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Downloads the weights and checks that they fit. Returns what identifies the models."""
        settings = self.settings
        self._footprints: list[Footprint | None] = [None]

        def fetch_draft() -> None:
            if self._draft:
                self._footprints[0] = self._draft.fetch()

        replies = self.federation.call("fetch", meanwhile=fetch_draft, downloads=True)
        self._footprints += [footprint for footprint, _ in replies]
        self.machines: list[Machine] = [this_machine(), *(machine for _, machine in replies)]
        self._share_out()
        models = [
            footprint
            and {"name": name, "revision": footprint.revision, "arithmetic": footprint.arithmetic}
            for name, footprint in zip(
                [settings.draft, *settings.workers], self._footprints, strict=True
            )
        ]
        identity: dict[str, Any] = {
            "draft": models[0],
            "workers": models[1:],
            "vocabulary_size": len(self.unit.ids),
        }
        identity["unit"] = self.unit.name
        return identity | self._protocol.description()

    def _share_out(self) -> None:
        # The draft's own prompt can be longer than the workers', so twice is a sequence's most.
        context = 2 * max(card.context for card in self.cards.values())
        sizes = context, self.unit.row_width, self.unit.is_bytes
        self.resources = share_out(self.settings, self.machines, self._footprints, *sizes)

    def _load_weights(self) -> None:
        """Only a loaded model shows what its cache takes, so memory is shared out again."""
        threads = self.resources.threads

        def load_draft() -> None:
            use_threads(threads[0])
            # The workers start on other kernels, and all share what is compiled.
            warm_up(self._protocol.guesses, torch.from_numpy(self.unit.ids))
            if self._draft:
                on_layer = self.federation.link.heartbeat.progress
                # Under `exact` the draft cannot change the output, so 8-bit weights are safe.
                self._footprints[0] = self._draft.load(on_layer, quantise=self.settings.is_exact)

        self._footprints[1:] = self.federation.call("load", [(n,) for n in threads[1:]], load_draft)
        self._share_out()

    @property
    def loading_notes(self) -> list[str]:
        _ = self.engine
        return [note for footprint in self._footprints if footprint for note in footprint.notes]

    def _reader_config(self, model: int) -> ReaderConfig:
        return self.unit.reader_config(model, self.resources.blocks, self.resources.states)

    def _start_draft(self, cost: Cost) -> DraftModel:
        assert self._draft
        reader = self._reader_config(DRAFT).reader(self._draft)
        warm_up(self._protocol.guesses, reader.ids_on_device)
        threads = self.resources.threads[0], self.resources.spare_threads
        return DraftModel(reader, self._draft.card, cost, self._protocol.guesses, threads)

    def _assignment(self, worker: int) -> Assignment:
        sharers = next(group for group in self.resources.turns if worker in group)
        half = self._protocol.worker_half(worker)
        return Assignment(worker, sharers, self._reader_config(worker), self._wire, half)

    @cached_property
    def engine(self) -> Engine:
        workers = range(len(self.identity["workers"]))
        self._load_weights()
        settings, resources = self.settings, self.resources
        costs = [Cost(f.weight_bytes, bool(f.gpu)) for f in self._footprints if f]
        drafts: list[DraftModel] = []

        def start_draft() -> None:
            self.unit.prepare()
            if self._draft:
                drafts.append(self._start_draft(costs.pop(0)))

        self.federation.call("start", [(self._assignment(w),) for w in workers], start_draft)
        forecast = Forecast(costs, resources.turns)
        guesser = Guesser(drafts[0] if drafts else None, forecast.chances, self.unit)
        policy: Policy = AdaptivePolicy(guesser, forecast)
        if settings.gamma != "auto":
            policy = FixedPolicy(guesser, forecast, settings.gamma, bool(settings.audit_k))
        longest = self.unit.longest_path(settings.longest_draft)
        # Batches in flight need no more memory for logits, as only one is computed at a time.
        can_grow = settings.batch_size == "auto" and settings.is_exact and not resources.states
        sizes = resources.batch_size, resources.blocks, longest, MOST_ROUNDS if can_grow else 1
        return Engine(partial(Scheduler, *sizes), self._workers, policy, self._protocol, self.unit)

    @cached_property
    def scoring_engine(self) -> ScoringEngine:
        """It shares the workers with `engine`, so only one of them may be at work."""
        _ = self.engine
        scheduler = partial(Scheduler, self.resources.batch_size, self.resources.blocks, 0)
        return ScoringEngine(scheduler, self._workers, self.unit.ids)
