"""Brings up the models in steps, and checks each step before the next costs anything."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from specfed_mpi.drafting.costs import Cost, Forecast
from specfed_mpi.drafting.guesser import Guesser
from specfed_mpi.drafting.policy import AdaptivePolicy, FixedPolicy, Policy
from specfed_mpi.drafting.sources import DraftModel
from specfed_mpi.engine.documents import WorkersDocuments
from specfed_mpi.engine.engine import Engine
from specfed_mpi.engine.federation import Federation
from specfed_mpi.engine.scheduler import Capacity
from specfed_mpi.engine.units import choose_unit
from specfed_mpi.engine.verifying import Verifier
from specfed_mpi.engine.workers import Workers
from specfed_mpi.models.card import Card
from specfed_mpi.sequences.request import DRAFT
from specfed_mpi.settings import MOST_ROUNDS, Settings
from specfed_mpi.system.machine import Machine, this_machine
from specfed_mpi.system.resources import Footprint, share_out
from specfed_mpi.system.threads import use_threads
from specfed_mpi.transport.set_up import Assignment, RaceConfig, ReaderConfig
from specfed_mpi.worker.host import WorkerHost
from specfed_mpi.worker.responder import warm_up

if TYPE_CHECKING:  # A server without a draft is spared this import.
    from specfed_mpi.models.loading import LocalModel


class Deployment:
    """`describe` makes one. Then `fetch` downloads the weights, and `load` gives the engine.

    Each of the two does its work once. Lists here have an entry for each rank.
    """

    def __init__(
        self,
        settings: Settings,
        federation: Federation,
        cards: dict[int, str],
        draft: LocalModel | None,
    ) -> None:
        self.settings, self.federation, self._draft = settings, federation, draft
        distinct = {text: Card.from_json(json.loads(text)) for text in set(cards.values())}
        by_worker = {worker: distinct[text] for worker, text in cards.items()}
        if federation.roster:
            from specfed_mpi.coordinator.joining import with_sites

            by_worker = with_sites(federation.roster, by_worker)
        self.cards = dict(sorted(by_worker.items()))
        self.cards |= {DRAFT: draft.card} if draft else {}
        self.unit = choose_unit(settings, self.cards)
        self.documents = WorkersDocuments(settings, federation)
        self.engine: Engine | None = None
        self.machines: list[Machine] = []
        self._protocol = self.unit.protocol(settings)
        self._footprints: list[Footprint | None] = [None]
        self._identity: dict[str, Any] = {}

    def fetch(self, report: Callable[[str], None] = lambda line: None) -> dict[str, Any]:
        """Indexes the documents, downloads the weights and checks that they fit.

        Returns what identifies the models and documents. `report` is given lines of progress.
        """
        if self._identity:
            return self._identity
        federation, settings = self.federation, self.settings
        self.documents.open(report)

        def fetch_draft() -> None:
            self._footprints[0] = self._draft.fetch() if self._draft else None

        replies = federation.call(WorkerHost.fetch, meanwhile=fetch_draft, can_abandon=True)
        self._footprints[1:] = [footprint for footprint, _, _ in replies]
        self.machines = [this_machine(), *(machine for _, _, machine in replies)]
        self._share_out()
        models = federation.from_ranks(
            [[(one, footprint.arithmetic) for one in found] for footprint, found, _ in replies]
        )
        for worker, offer in federation.offers.items():
            models[worker] = offer.model.revision, offer.model.arithmetic
        workers = [(name, *models.get(w, (None, None))) for w, name in enumerate(settings.workers)]
        keys, draft = ("name", "revision", "arithmetic"), self._footprints[0]
        self._identity = {
            "draft": draft
            and dict(zip(keys, (settings.draft, draft.revision, draft.arithmetic), strict=True)),
            "workers": [dict(zip(keys, values, strict=True)) for values in workers],
            "documents": self.documents.description(),
            "vocabulary_size": len(self.unit.ids),
            "unit": self.unit.name,
            **self._protocol.description(),
        }
        return self._identity

    def load(self) -> Engine:
        if not self.engine:
            self.fetch()
            self._load_weights()
            self.engine = self._start()
        return self.engine

    @property
    def loading_notes(self) -> list[str]:
        return [note for footprint in self._footprints if footprint for note in footprint.notes]

    def _share_out(self) -> None:
        # The draft's prompt can be longer than the workers', so two contexts are allowed.
        context = 2 * max(card.context for card in self.cards.values())
        counts = [1, *map(len, self.federation.ranks)]
        footprints = [  # Each worker on a rank has a cache of the same size.
            one and replace(one, token_bytes=one.token_bytes * n, state_bytes=one.state_bytes * n)
            for one, n in zip(self._footprints, counts, strict=True)
        ]
        sizes = context, self.unit.row_width, self.unit.is_python_heavy
        offers = self.federation.offers.values()
        self.resources = share_out(self.settings, self.machines, footprints, *sizes, offers)

    def _load_weights(self) -> None:
        """Only a loaded model shows what its cache takes, so memory is shared out again."""
        threads = self.resources.threads

        def load_draft() -> None:
            use_threads(threads[0])
            # The workers start on other kernels, and all ranks share what is compiled.
            warm_up(self._protocol.guesses, torch.from_numpy(self.unit.ids))
            if self._draft:
                on_layer = self.federation.link.heartbeat.progress
                # Under `exact` the draft cannot change the output, so 8-bit weights are safe.
                self._footprints[0] = self._draft.load(on_layer, quantise=self.settings.is_exact)

        arguments = [(count,) for count in threads[1:]]
        self._footprints[1:] = self.federation.call(WorkerHost.load, arguments, load_draft)
        self._share_out()

    def _cache_sizes(self, workers: int) -> ReaderConfig:
        resources = self.resources
        blocks, states = resources.blocks * workers, resources.states * workers
        return ReaderConfig(blocks, states, resources.prompt_piece)

    def _assignment(self, number: int) -> Assignment:
        """`number` counts the ranks from rank 1."""
        placement = self.federation.ranks
        workers, turns = placement[number], self.resources.turns
        sharers = {n + 1: placement[n] for n in next(group for group in turns if number in group)}
        reader = self.unit.reader_config(workers[0], self._cache_sizes(len(workers)))
        return Assignment(workers, sharers, reader, self._protocol.worker_config())

    def _start_draft(self) -> DraftModel | None:
        if not (self._draft and (footprint := self._footprints[0])):
            return None
        reader = self.unit.draft_reader(self._draft, self._cache_sizes(1))
        warm_up(self._protocol.guesses, reader.ids_on_device)
        cost = Cost(footprint.weight_bytes, bool(footprint.gpu))
        threads = self.resources.threads[0], self.resources.spare_threads
        return DraftModel(reader, self._draft.card, cost, self._protocol.guesses, threads)

    def _policy(self, draft: DraftModel | None) -> Policy:
        federation, settings = self.federation, self.settings
        pairs = zip(self._footprints[1:], federation.ranks, strict=True)
        shares = [(f.weight_bytes // len(workers), bool(f.gpu)) for f, workers in pairs if f]
        for offer in map(federation.offers.get, settings.sites):
            shares.append((offer.weight_bytes, offer.is_gpu) if offer else (0, False))
        costs = [Cost(*share) for share in federation.by_worker(shares)]
        turns = [[w for n in group for w in federation.ranks[n]] for group in self.resources.turns]
        turns += [[worker] for worker in settings.sites]
        forecast = Forecast(costs, turns)
        guesser = Guesser(draft, forecast.chances, self.unit.symbols)
        if settings.gamma == "auto":
            return AdaptivePolicy(guesser, forecast)
        return FixedPolicy(guesser, forecast, settings.gamma, bool(settings.audit_k))

    def _capacity(self) -> Capacity:
        settings, resources = self.settings, self.resources
        # Batches in flight need no more memory for logits, as only one is computed at a time.
        can_grow = settings.batch_size == "auto" and settings.is_exact and not resources.states
        batches, longest = (
            MOST_ROUNDS if can_grow else 1,
            self.unit.longest_path(settings.longest_draft),
        )
        return Capacity(
            resources.batch_size, batches, resources.blocks, longest, resources.prompt_piece
        )

    def _start_sites(self) -> None:
        if roster := self.federation.roster:
            from specfed_mpi.coordinator.joining import start_sites

            race = self._protocol.worker_config()
            assert isinstance(race, RaceConfig)
            start_sites(roster, self.unit, self._cache_sizes(1), race)

    def _start(self) -> Engine:
        federation, unit, drafts = self.federation, self.unit, list[DraftModel | None]()

        def start_server() -> None:
            self._start_sites()
            unit.prepare()
            drafts.append(self._start_draft())

        assignments = [(self._assignment(n),) for n in range(len(federation.ranks))]
        federation.call(WorkerHost.start, assignments, start_server)
        if federation.roster:
            federation.roster.await_readiness()
        policy = self._policy(drafts[0])
        names = list(map(self.settings.worker_name, range(federation.worker_count)))
        verifier = Verifier(self._protocol, unit.ids, names, policy.learn_guesses)
        workers = Workers(federation, unit.wire, self._protocol.unpack)
        roster = federation.roster if self.settings.min_workers else None
        absent = roster.absent_workers if roster else None
        return Engine(self._capacity(), workers, policy, verifier, unit.generation, absent)
