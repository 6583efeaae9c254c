"""Decides how far workers write on along their own paths. See worker/writing_on.py.

A worker that has all the weight is never wrong. Where several have weight, each guesses at the
ensemble's tokens from its own scores. Either way, a slow link costs fewer trips.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from specfed_mpi.drafting.costs import Forecast, Pacing
from specfed_mpi.sequences.request import DRAFT
from specfed_mpi.sequences.sequence import Generation, workers_of

# A draft's guesses add about this many tokens to a round, and so can be as good as writing on.
_DRAFT_GAIN = 1.5
# Where rounds do not overlap, a worker writes for this many trips' time before it replies.
_TRIPS = 12
_STRETCH = 1.3  # Further paths may make a pass this many times as long as one path would.
_MOST_PATHS = 8


class Stint(NamedTuple):
    """How much one worker writes on in one round."""

    passes: int
    width: int = 1  # Each pass extends at most this many paths of each sequence.


def _is_well_drafted(sequence: Generation) -> bool:
    """The draft cannot read the workers' passages."""
    retrieval = sequence.request.retrieval
    return DRAFT in sequence.models and not (retrieval and retrieval.has_documents)


def _guessing_stint(cost: Callable[[float], float], sequences: int, seconds: float) -> Stint:
    """Fills a stage of `seconds`. Reading the weights takes most of a pass, so paths are cheap."""
    least = _STRETCH * cost(sequences)
    passes = max(int(seconds / least), 1)
    widths = range(1, _MOST_PATHS + 1)
    fitting = (n for n in widths if cost(n * sequences) <= max(least, seconds / passes))
    return Stint(passes, max(fitting))


def stints_for(forecast: Forecast, sequences: list[Generation], pacing: Pacing) -> dict[int, Stint]:
    """Gives each worker's stint in the next round. It is empty if none should write on."""
    rows = {w: sum(w in s.workers for s in sequences) for w in workers_of(sequences)}
    seconds = [cost(rows.get(worker, 0)) for worker, cost in enumerate(forecast.workers)]
    pass_seconds, trip = forecast.critical_path(seconds), forecast.link(len(sequences))
    is_alone = all(len(sequence.workers) == 1 for sequence in sequences)
    is_drafted = any(map(_is_well_drafted, sequences))
    if pacing.stages == 1:
        pays = is_alone and pacing.groups == 1 and trip > _DRAFT_GAIN * is_drafted * pass_seconds
        return dict.fromkeys(rows, Stint(1 + round(_TRIPS * trip / pass_seconds))) if pays else {}
    # The other stages keep a worker busy while one is on the link.
    stage_seconds = trip / (pacing.stages - 1)
    if is_alone:
        return dict.fromkeys(rows, Stint(math.ceil(stage_seconds / pass_seconds)))
    if is_drafted:
        return {}
    take_turns = pass_seconds > max(seconds)
    shares = [one / pass_seconds if take_turns else 1.0 for one in seconds]
    return {
        w: _guessing_stint(forecast.workers[w], count, shares[w] * stage_seconds)
        for w, count in rows.items()
    }
