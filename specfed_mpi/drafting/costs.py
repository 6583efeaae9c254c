"""What the server expects, learnt as the job runs: the cost of a pass and the worth of a guess."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from specfed_mpi.protocols.types import Evidence

# These give the chance that a guess is right before any has been checked. The three numbers are the
# chance at evidence level 0, its limit at high levels, and the share of the gap left by each level.
_PRIORS = {
    "draft": (0.38, 1.0, 0.82),
    "worker": (0.57, 1.0, 0.62),
    "way": (0.45, 1.0, 0.87),
    "ngram": (-0.2, 0.8, 0.6),
}
_TYPICAL_LEVEL = 2.5
_PRIOR_WEIGHT = 6.0
_MEMORY = 0.997


class Load(NamedTuple):
    """How much work the engine has."""

    active: int  # This many sequences are in the batch.
    has_waiting: bool
    batch_size: int
    most_batches: int
    can_overlap: bool  # A sequence may start a round while its last one is still in flight.


class Pacing(NamedTuple):
    """How rounds overlap to hide a slow link. At most one of the two numbers is above 1."""

    groups: int = 1  # The batch is split into this many groups, each with a round in flight.
    stages: int = 1  # This many rounds follow each other for the same sequences.

    @property
    def rounds(self) -> int:
        return max(self.groups, self.stages)


@dataclass
class Timing:
    """What one broadcast and its replies took. The lists have an entry for each worker."""

    sent_at: float = 0.0
    sending_seconds: float = 0.0
    waiting_seconds: float = 0.0  # The server was blocked on the replies for this long.
    trip_seconds: float = 0.0  # The replies came this long after the broadcast.
    gap_seconds: float = 0.0  # They came this long after the replies before them.
    compute_seconds: list[float] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # The model ran this many rows.
    positions: list[int] = field(default_factory=list)  # The worker answered this many positions.


class Chances:
    """The chance that a guess is right, by its source and the strength of its evidence."""

    def __init__(self) -> None:
        # Each value is a count of hits and a count of trials.
        self._counts: dict[Evidence, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def observe(self, evidence: Evidence, is_right: bool) -> None:
        for key in (evidence, (evidence[0], -1)):
            self._counts[key][0] += is_right
            self._counts[key][1] += 1

    def fade(self) -> None:
        """Old results lose weight, so that a source that was given up gets another try."""
        for counts in self._counts.values():
            counts[:] = counts[0] * _MEMORY, counts[1] * _MEMORY

    def of(self, evidence: Evidence) -> float:
        """Level -1 gives the source's average."""
        (source, level), (hits, trials) = evidence, self._counts.get(evidence, (0.0, 0.0))
        first, limit, kept = _PRIORS[source]
        prior = limit + (first - limit) * math.pow(kept, level if level >= 0 else _TYPICAL_LEVEL)
        return (hits + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)


class Cost:
    """Predicts the seconds of a pass from its number of rows.

    Reading the weights sets a floor and arithmetic sets a slope; the two overlap, so the time is a
    smooth maximum of them.
    """

    _SHARPNESS = 2.5

    def __init__(self, weight_bytes: int, is_gpu: bool) -> None:
        self._floor = 1e-3 + weight_bytes / (1e12 if is_gpu else 4e10)
        self._slope = self._floor / (200 if is_gpu else 8)
        self._floor_seen = self._slope_seen = 0.0

    def __call__(self, rows: float) -> float:
        power = self._SHARPNESS
        return float((self._floor**power + (self._slope * rows) ** power) ** (1 / power)) * (
            rows > 0
        )

    def observe(self, rows: int, seconds: float) -> None:
        """Each parameter takes the blame for an error by its share of the prediction."""
        if rows <= 0 or seconds <= 0:
            return
        error = math.log(seconds / self(rows))
        share = (self._floor / self(rows)) ** self._SHARPNESS
        self._floor_seen += share
        self._slope_seen += 1 - share
        self._floor *= math.exp(error * share * max(1 / (self._floor_seen + 0.2), 0.1))
        self._slope *= math.exp(error * (1 - share) * max(1 / (self._slope_seen + 0.2), 0.1))


class Forecast:
    """Predicts the seconds of a round. `turns` lists the groups of workers that share cores."""

    def __init__(self, workers: list[Cost], turns: list[list[int]]) -> None:
        self.chances, self.workers, self._turns = Chances(), workers, turns
        self.everyone = list(range(len(workers)))
        self.link = Cost(0, is_gpu=True)

    def critical_path(self, seconds: list[float]) -> float:
        """Workers that share cores run one after another, and the groups side by side."""
        return max(sum(seconds[worker] for worker in group) for group in self._turns)

    def round_seconds(self, workers: list[int], rows: float, groups: int = 1) -> float:
        """The time between the ends of two rounds. Other groups' rounds hide the link."""
        each = [
            cost(rows) if worker in workers else 0.0 for worker, cost in enumerate(self.workers)
        ]
        computing = self.critical_path(each)
        return max(computing, (computing + self.link(rows)) / groups)
