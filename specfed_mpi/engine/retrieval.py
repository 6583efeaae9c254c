"""The server's half of answering from documents: it learns lengths, sources and likelihoods."""

import math

from specfed_mpi.sequences.request import Request
from specfed_mpi.sequences.scoring import ScoreRequest
from specfed_mpi.transport.messages import Found, Likelihood
from specfed_mpi.weighting import by_likelihood

# A passage supports a question if it adds at least this much to its log-probability.
SUPPORT_NATS = 15.0


def note_passages(
    task: Request | ScoreRequest, found: dict[int, Found], worker_names: list[str]
) -> str | None:
    """Makes room for each worker's passage. Returns why the request cannot run, if it cannot."""
    retrieval = task.parts[0].retrieval
    assert retrieval
    for worker, (length, source, error) in found.items():
        if error:
            where = f" with a passage from {source}" if source else ""
            return f"{worker_names[worker]} cannot read the prompt{where}. {error}"
        retrieval.prompt_lengths[worker] = length
        if source is not None:
            retrieval.sources[worker] = source
        for part in task.parts:
            added = length - len(part.tokens[worker])
            part.rooms = part.rooms | {worker: part.rooms[worker] - added}
    for part, tokens in task.needed_rooms:
        for worker in (w for w in found if part.rooms[w] < tokens):
            return f"With its passage, the text does not fit the context of {worker_names[worker]}."
    return None


def note_likelihoods(task: Request | ScoreRequest, found: dict[int, Likelihood]) -> None:
    """Multiplies each worker's weight by its probability of the question."""
    first = task.parts[0]
    assert first.retrieval
    logs = [
        found[w].with_passage if w in found else -math.inf for w in range(len(first.params.weights))
    ]
    weights = tuple(by_likelihood(first.params.weights, logs))
    for part in task.parts:
        part.params = part.params._replace(weights=weights)
    gain = max(one.with_passage - one.without_passage for one in found.values())
    first.retrieval.is_unsupported = first.retrieval.has_documents and gain < SUPPORT_NATS
