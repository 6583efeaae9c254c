"""What the engine reports, as the rows of a run's files."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from specfed_mpi.records.schema import FINISH_REASONS, SOURCES

if TYPE_CHECKING:
    from specfed_mpi.engine.engine import RoundReport
    from specfed_mpi.engine.sequence import Sequence

Row = dict[str, Any]


def generation_row(sequence: "Sequence", text_of: Callable[[int], str]) -> Row:
    """text_of: a token's own text."""

    def entry(token: int, logprob: float) -> Row:
        return {"token_id": token, "token": text_of(token), "logprob": logprob}

    request, tokens = sequence.request, sequence.tokens[sequence.respelled :]
    prompt = request.prompt
    row = {
        "index": prompt.index,
        "sample": sequence.sample,
        "prompt": prompt.content,
        "text": sequence.text.text(),
        "token_ids": tokens,
        "finish_reason": sequence.finish_reason,
    }
    extras = {"reference": prompt.reference, "id": prompt.id, "error": sequence.error}
    if request.logprobs is not None:
        extras["logprobs"] = [
            entry(token, found.logprob)
            | {"workers": found.workers, "top": [entry(*pair) for pair in found.top]}
            for token, position in zip(tokens, sequence.positions, strict=True)
            if (found := position.likelihoods)
        ]
    if prompt.request:
        read = next(iter(request.tokens.values()), ())
        extras["request"] = prompt.request | {"prompt_tokens": len(read)}
    return row | {name: value for name, value in extras.items() if value is not None}


def sample_tables(sequence: "Sequence", workers: int) -> dict[str, list[Row]]:
    key = {"index": sequence.request.prompt.index, "sample": sequence.sample}
    began, tokens = sequence.admitted_at, sequence.tokens[sequence.respelled :]
    lengths = [len(sequence.request.tokens.get(w, ())) if began else 0 for w in range(workers)]
    totals = {
        "prompt_tokens": lengths,
        "generated_tokens": len(tokens),
        "finish_reason": FINISH_REASONS.index(sequence.finish_reason),
        "first_token_seconds": sequence.first_token_at - began,
        "seconds": began and time.perf_counter() - began,
    }
    positions, logprobs, top_logprobs = [], [], []
    for number, (token, position) in enumerate(zip(tokens, sequence.positions, strict=True)):
        positions.append(
            {
                **key,
                **position.metrics,
                "position": number,
                "token": token,
                "text_end": position.text_end,
                "from_draft": position.is_accepted,
                "source": SOURCES.index(position.guess_source),
                "draft_position": position.draft_position,
            }
        )
        if found := position.likelihoods:
            at, each = (
                key | {"position": number},
                [math.nan if v is None else v for v in found.workers],
            )
            logprobs.append(
                at | {"token": token, "logprob": found.logprob, "worker_logprobs": each}
            )
            top_logprobs += [
                at | {"rank": rank, "token": other, "logprob": logprob}
                for rank, (other, logprob) in enumerate(found.top, 1)
            ]
    return {
        "sequences": [key | totals],
        "positions": positions,
        "logprobs": logprobs,
        "top_logprobs": top_logprobs,
    }


def round_row(report: "RoundReport", critical_path: Callable[[list[float]], float]) -> Row:
    """All but the columns that only the recorder knows."""
    flight, flights = report.flight, [report.flight, *report.later_flights]
    computing = [reply.seconds for reply in flight.replies]
    waiting = min(critical_path(computing), flight.waiting_seconds)
    return {
        "draft_seconds": report.draft_seconds,
        "broadcast_seconds": flight.sending_seconds,
        "wait_seconds": waiting,
        "gather_seconds": flight.waiting_seconds - waiting,
        "verify_seconds": report.verify_seconds,
        "compute_seconds": computing,
        "batch_size": report.batch_size,
        "gamma": max(report.plan.depths.values()),
        "committed_tokens": report.committed_tokens,
        "scored_positions": flight.positions,
        "downlink_bytes": [sum(one.request_bytes for one in flights)] * len(computing),
        "uplink_bytes": list(map(sum, zip(*(one.reply_bytes for one in flights), strict=True))),
        "second_asks": report.second_asks,
    }
