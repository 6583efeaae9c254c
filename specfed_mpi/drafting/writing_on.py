"""Decides when workers write on: each follows its own best tokens without being asked about them.

A worker that has all the weight is never wrong. Where several have weight, their paths are guesses,
which mostly agree since the noise is shared. Either way, a slow link costs fewer trips.
"""

import math

from specfed_mpi.drafting.costs import Forecast, Pacing
from specfed_mpi.protocols.constrained import as_scores
from specfed_mpi.protocols.exact import leader
from specfed_mpi.protocols.types import EVIDENCE_LEVELS, Guess
from specfed_mpi.sequences.sequence import Generation, workers_of
from specfed_mpi.sequences.tree import Node

# A draft's guesses add about this many tokens to a round, and so can be as good as writing on.
_DRAFT_GAIN = 1.5
# Where rounds do not overlap, a worker writes for this many trips' time before it replies.
_TRIPS = 12
_OUTVOTED = ("way", 0)  # This is the evidence for a guess where some worker prefers another.


def passes_to_write(
    forecast: Forecast, sequences: list[Generation], pacing: Pacing, has_draft: bool
) -> dict[int, int]:
    """Says in how many passes of the next round each worker writes on."""
    rows = {w: sum(w in s.workers for s in sequences) for w in workers_of(sequences)}
    seconds = [cost(rows.get(worker, 0)) for worker, cost in enumerate(forecast.workers)]
    # A trip takes as long as this many passes.
    passes = forecast.link(len(sequences)) / forecast.critical_path(seconds)
    is_alone = all(len(sequence.workers) == 1 for sequence in sequences)
    if pacing.stages > 1:
        # The other stages keep the workers busy while one is on the link. Where a worker can be
        # outvoted, a longer stage would hold up the correction.
        each = passes / (pacing.stages - 1)
        return dict.fromkeys(rows, math.ceil(each) if is_alone else max(int(each), 1))
    if is_alone and pacing.groups == 1 and passes > _DRAFT_GAIN * has_draft:
        return dict.fromkeys(rows, 1 + round(_TRIPS * passes))
    return {}


def own_guess(symbol: int) -> Guess:
    return Guess(symbol, "worker", ("way", EVIDENCE_LEVELS))


def keep_rival_paths(sequence: Generation) -> None:
    """Where only some workers have answered, their best symbol leads, and the other guesses stay.

    `Guesser.adopt_answers` would drop those, although another worker may be writing along one.
    """
    params, nodes = sequence.request.params, [sequence.root]
    while nodes:
        is_new = (node := nodes.pop()).answers_rated < len(node.answers) < len(sequence.workers)
        if is_new and node.forced is None:
            _put_first(node, leader(params, as_scores(params, node.answers)))
        nodes += node.children.values()


def _put_first(node: Node, guess: Guess) -> None:
    node.answers_rated, node.is_drafted, node.is_matched = len(node.answers), True, True
    first = node.child(guess)
    for child in node.children.values():
        if child.guess:
            child.guess.evidence = guess.evidence if child is first else _OUTVOTED
