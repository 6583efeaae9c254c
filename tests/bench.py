"""An engine over the in-process transport, with its workers' insides in reach."""

import random
from datetime import datetime

from specfed_mpi.engine.describing import describe
from specfed_mpi.engine.federation import Federation
from specfed_mpi.engine.rounds import RoundReport
from specfed_mpi.engine.updates import Finished
from specfed_mpi.intake.base import RunSettings
from specfed_mpi.job.resuming import model_specs
from specfed_mpi.job.rows import RowMaker
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.sequences.request import DRAFT
from specfed_mpi.settings import Settings
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.link import Operation
from specfed_mpi.transport.local import LocalLink
from specfed_mpi.worker.host import WorkerHost

LETTERS = "".join(random.Random(0).choices("gjkvwxz", k=400))  # Each letter is a token.

# Tiny models all cost the same, so these stand in for the clock. Each pair has the seconds of a
# pass and of a row: first for the link, then for the draft, then for each worker.
NEAR = (1e-4, 0)
DISTANT = [(0.1, 0), (0.002, 0.0001), (0.002, 0.002), (0.004, 0.004)]
MEMORY_BOUND = [NEAR, (0.002, 0.0001), (0.02, 0.001), (0.5, 0.02)]
ARITHMETIC_BOUND = [NEAR, (0.01, 0.01), (0.02, 0.02), (0.02, 0.02)]
DEAR_DRAFT = [NEAR, (9, 9), (0.1, 0.001), (0.1, 0.001)]


class SteadyCost:
    def __init__(self, floor, slope):
        self.floor, self.slope = floor, slope

    def __call__(self, rows):
        return max(self.floor, self.slope * rows) + 1e-3 * self.slope * rows if rows else 0

    def observe(self, rows, seconds):
        pass


def held_blocks(cache):
    """Counts one branch of each sequence, since a full cache drops the others."""
    firsts = (branch.blocks for one in cache.sequences.values() for branch in one.branches[:1])
    return len(set().union(*firsts))


class CheckingLink(LocalLink):
    """Holds each worker's cache to what the ledger said when the request left.

    The ledger moves on while a request is in flight, so the figures travel with the request.
    """

    def __init__(self, size):
        super().__init__(size, WorkerHost)
        self.ledger, self._bounds, self.checks_in_flight = dict, [], 0

    def broadcast(self, operation, common, private):
        super().broadcast(operation, common, private)
        self._bounds.append(self.ledger() if operation == Operation.ROUND else {})

    def gather(self):
        replies = super().gather()
        for rank, bound in self._bounds.pop(0).items():
            assert held_blocks(self.hosts[rank].responder.reader.runner.cache) <= bound
            self.checks_in_flight += bool(self._bounds)
        return replies


class Bench:
    def __init__(self, zoo, costs=None, ranks=None, **options):
        self.settings = Settings(**{"workers": zoo.workers, "draft": zoo.draft} | options)
        self.link = link = CheckingLink(ranks or len(self.settings.workers) + 1)
        specs = model_specs(self.settings)
        federation = Federation(link, StopSignal(), specs[1:], [])
        self.deployment = describe(self.settings, federation, specs)
        self.engine, self.rounds, self.updates = self.deployment.load(), [], []
        link.ledger = lambda: {
            rank: sum(self.engine.scheduler.ledgers[worker].used for worker in workers)
            for rank, workers in enumerate(federation.placement)
        }
        policy = self.engine.policy
        self.caches = {n: host.responder.reader.runner.cache for n, host in enumerate(link.hosts)}
        if draft := policy.guesser.draft:
            self.caches[DRAFT] = draft.reader.runner.cache
        if costs:
            count = len(self.settings.workers)
            policy.forecast.critical_path = sum  # The workers take turns, as real ones do.
            policy.forecast.link, draft_cost, *each = (SteadyCost(*pair) for pair in costs)
            if draft:
                draft.cost = draft_cost
            policy.forecast.workers = (each[:1] * count + each)[-count:]

    def add(self, rows, streams=False):
        """Returns the requests' ids."""
        intake, ids = self.deployment.unit.intake(RunSettings(self.settings, datetime.now())), []
        for request in intake.requests(Selection(self.settings, rows)):
            request.streams = streams
            ids.append(self.engine.add(request))
        return ids

    def step(self):
        self.updates += (updates := self.engine.step())
        self.rounds += [update for update in updates if isinstance(update, RoundReport)]
        if DRAFT in self.caches:
            assert held_blocks(self.caches[DRAFT]) <= self.engine.scheduler.ledgers[DRAFT].used

    def finish(self):
        """Returns every sequence that has finished since the last call."""
        while not self.engine.is_idle:
            self.step()
        finished = sorted(
            (update for update in self.updates if isinstance(update, Finished)),
            key=lambda update: (update.request_id, update.result.sample),
        )
        self.last_updates, self.updates = self.updates, []
        return [update.result for update in finished]

    def run(self, rows):
        self.rounds = []
        self.add(rows)
        return self.finish()

    def asked(self):
        """For each round that verified anything, whether each worker took part."""
        timings = (report.exchanges[0].timing for report in self.rounds)
        return list(filter(any, (tuple(map(bool, timing.positions)) for timing in timings)))

    def rows_run(self, worker=0):
        return sum(report.exchanges[0].timing.rows[worker] for report in self.rounds)

    def assert_empty(self):
        """One more request's round carries the last releases to the workers."""
        assert {ledger.used for ledger in self.engine.scheduler.ledgers.values()} == {0}
        self.run([{"prompt": "a", "max_tokens": 1, "n": 1}])
        for model, cache in self.caches.items():
            assert cache.used_blocks == len(cache.sequences) == (model != DRAFT)


def rows_of(bench, rows):
    maker = RowMaker(bench.deployment.unit.describe, len(bench.settings.workers))
    return [maker.generated(sequence).row for sequence in bench.run(rows)]
