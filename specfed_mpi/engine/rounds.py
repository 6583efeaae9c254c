"""A round in flight, and the pipeline that decides when another may start."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from specfed_mpi.drafting.costs import Pacing, Timing
from specfed_mpi.protocols.likelihoods import Inquiry
from specfed_mpi.protocols.types import WHOLE, Need
from specfed_mpi.sequences.sequence import Generation, Sequence
from specfed_mpi.sequences.tree import Node
from specfed_mpi.transport.messages import Topic


class Ask(NamedTuple):
    """A question about one position of a sequence, for some of its workers."""

    sequence: Sequence
    topic: Topic
    position: int
    needs: list[Need]
    inquiry: Inquiry | None = None  # For log-probabilities, this holds the answers so far.

    @property
    def is_for_whole(self) -> bool:
        return self.needs[0].width == WHOLE


@dataclass
class Exchange:
    """One broadcast and the gather of its replies. The lists say what the replies are about."""

    timing: Timing = field(default_factory=Timing)
    chains: dict[int, list[list[Node]]] = field(default_factory=dict)  # Each worker has its own.
    # Each worker that writes on has the roots that its sequences had when the message left.
    writings: dict[int, list[Node]] = field(default_factory=dict)
    asks: list[Ask] = field(default_factory=list)
    prompt_pieces: list[Sequence] = field(default_factory=list)
    weighings: list[Sequence] = field(default_factory=list)
    searches: list[tuple[int, list[int]]] = field(default_factory=list)  # A request and workers.
    request_bytes: list[int] = field(default_factory=list)  # Each worker is sent this many.
    reply_bytes: list[int] = field(default_factory=list)


@dataclass
class RoundReport:
    """The metrics of a finished round."""

    exchanges: list[Exchange]  # The first carried the drafts, and the others further questions.
    batch_size: int
    gamma: int
    draft_seconds: float
    tokens: Counter[int]  # Each request in the round, by id, gained this many tokens.
    verify_seconds: float = 0.0
    second_asks: int = 0

    def only(self, request_ids: set[int]) -> RoundReport | None:
        """Counts the tokens of these requests alone. It is None if none of them took part."""
        tokens = Counter({id_: n for id_, n in self.tokens.items() if id_ in request_ids})
        return replace(self, tokens=tokens) if tokens else None


@dataclass(eq=False)
class PendingRound:
    """A round lasts from its drafts until every question that they raised is answered."""

    sequences: list[Sequence]  # The round is not yet done with these.
    report: RoundReport
    unsent: deque[Ask] = field(default_factory=deque)
    answered_at: float = 0.0  # The first replies arrived at this time.

    @property
    def exchange(self) -> Exchange:
        """The one that is in flight."""
        return self.report.exchanges[-1]

    @property
    def is_first_exchange(self) -> bool:
        return len(self.report.exchanges) == 1


class Pipeline:
    """Holds the rounds in flight, in the order in which their replies will arrive."""

    def __init__(self) -> None:
        self.rounds = deque[PendingRound]()

    @property
    def busy(self) -> set[Sequence]:
        return {sequence for pending in self.rounds for sequence in pending.sequences}

    @property
    def request_ids(self) -> set[int]:
        return {id_ for pending in self.rounds for id_ in pending.report.tokens}

    def free_places(self, pacing: Pacing) -> int:
        """How many more rounds may start now.

        On a fast link nothing starts beside a round's further questions. Its sequences then stay
        together, so that the next pass reads the weights once for all of them.
        """
        counted = (pending.is_first_exchange or pacing.rounds == 1 for pending in self.rounds)
        return max(pacing.rounds - sum(counted), 0)

    def next_group(self, ready: list[Generation], active: int, pacing: Pacing) -> list[Generation]:
        """The sequences for the next round, out of the `active` that are in the batch."""
        busy = self.busy if pacing.stages == 1 else {s for s in self.busy if not s.can_overlap}
        group = [sequence for sequence in ready if sequence not in busy]
        return group if self.free_places(pacing) == 1 else group[: -(-active // pacing.groups)]
