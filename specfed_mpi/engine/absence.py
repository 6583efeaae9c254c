"""Under --min-workers, takes absent workers out of a request, as if their weights had been 0.

A sample that loses a worker starts again, so that all of its text comes from the same workers.
"""

from dataclasses import dataclass, field, replace

from specfed_mpi.errors import InputError
from specfed_mpi.sequences.request import Request
from specfed_mpi.sequences.scoring import ScoreRequest
from specfed_mpi.settings import normalised


def _part_without(part: Request, absent: set[int]) -> Request:
    def kept[Value](by_model: dict[int, Value]) -> dict[int, Value]:
        return {model: value for model, value in by_model.items() if model not in absent}

    weights = part.params.weights
    if any(weights[worker] for worker in absent):
        left = [0.0 if worker in absent else weight for worker, weight in enumerate(weights)]
        weights = tuple(normalised(left, len(left), "product", "The present workers' weights"))
    return replace(
        part,
        params=part.params._replace(weights=weights),
        tokens=kept(part.tokens),
        rooms=kept(part.rooms),
        given=kept(part.given),
        took_part=[worker for worker, weight in enumerate(weights) if weight],
    )


def _without(request: Request | ScoreRequest, absent: set[int]) -> Request | ScoreRequest:
    """Returns a copy to run, and leaves the request itself fit to be started again."""
    if request.error:
        return request
    try:
        parts = {part: _part_without(part, absent) for part in request.parts}
    except InputError as error:
        return replace(request, error=f"A site is absent. {error}")
    if retrieval := request.parts[0].retrieval:
        prompts = {w: prompt for w, prompt in retrieval.prompts.items() if w not in absent}
        fresh = replace(retrieval, prompts=prompts, prompt_lengths={}, sources={})
        for part in parts.values():
            part.retrieval = fresh
    if isinstance(request, Request):
        return parts[request]
    texts = [
        replace(text, windows=[replace(w, request=parts[w.request]) for w in text.windows])
        for text in request.texts
    ]
    return replace(request, texts=texts)


@dataclass
class Restart:
    """What it takes to start a request again."""

    original: Request | ScoreRequest
    absent: set[int] = field(default_factory=set)  # These only grow, so restarts come to an end.
    finished_samples: set[int] = field(default_factory=set)
    has_streamed: bool = False
    lacks_a_site: bool = False  # The request has failed, but only because a site is absent.

    def next_attempt(self, absent: set[int]) -> Request | ScoreRequest:
        self.absent |= absent
        request = self.original
        if isinstance(request, Request):
            left = [sample for sample in request.samples if sample not in self.finished_samples]
            request = replace(request, samples=left)
        if self.has_streamed:
            error = "A site was lost after some of the text had been sent."
            request = replace(request, error=error)
        else:
            request = _without(request, self.absent)
        self.lacks_a_site = request.error != self.original.error
        return request
