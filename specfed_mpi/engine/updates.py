"""What a step of the engine reports."""

from typing import NamedTuple

from specfed_mpi.engine.rounds import RoundReport
from specfed_mpi.sequences.scoring import ScoreRequest
from specfed_mpi.sequences.sequence import Generation


class NewText(NamedTuple):
    """Text that nothing can take back. Only a request with `streams` gets these."""

    request_id: int
    sample: int
    text: str


class Finished(NamedTuple):
    """A generated sample or a scored row. If it has failed, its `error` says why."""

    request_id: int
    result: Generation | ScoreRequest
    is_last: bool  # The request has nothing more to come.
    lacks_a_site: bool = False  # It has failed only because a site is absent.


Update = NewText | Finished | RoundReport
