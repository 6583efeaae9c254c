"""What the engine reports, as the rows of a run's files."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.records.batch_output import spelled
from specfed_mpi.records.schema import FINISH_REASONS, SOURCES

if TYPE_CHECKING:
    from specfed_mpi.engine.request import Request
    from specfed_mpi.engine.scoring import ScoreRequest, Text
    from specfed_mpi.engine.sequence import Sequence
    from specfed_mpi.engine.stepping import RoundReport
    from specfed_mpi.protocols.likelihoods import Likelihoods

Row = dict[str, Any]
Tables = dict[str, list[Row]]


class Finished(NamedTuple):
    """A generated or a scored sample."""

    row: Row  # This is its line of generations.jsonl.
    tables: Callable[[], Tables]  # This makes its rows of metrics.h5.


def _finite(logprob: float) -> float | None:
    """JSON has no way to write the logarithm of 0."""
    return logprob if logprob > -math.inf else None


def _row(
    prompt: Prompt, sample: int, text: str, tokens: list[int], reason: Any, **more: Any
) -> Row:
    more = {
        "reference": prompt.reference,
        "id": prompt.id,
        "worker_prompts": prompt.contents,
    } | more
    return {
        "index": prompt.index,
        "sample": sample,
        "prompt": prompt.content,
        "text": text,
        "token_ids": tokens,
        "finish_reason": reason,
    } | {name: value for name, value in more.items() if value is not None}


class RowMaker:
    def __init__(self, describe: Callable[[int], Row], workers: int) -> None:
        """`describe` gives a symbol's `token_id` and `bytes`."""
        self._describe, self._workers = describe, workers

    def _entries(
        self, found: "list[tuple[int, Likelihoods]]", top: int, healed: str = ""
    ) -> list[Row]:
        """`healed` is the prompt's end that the first token spells again. Its entry omits that."""

        def entry(position: int, token: int, logprob: float) -> Row:
            described = self._describe(token)
            data = bytes(described["bytes"]).removeprefix(b"" if position else healed.encode())
            return described | spelled(data) | {"logprob": _finite(logprob)}

        return [
            entry(position, token, one.logprob)
            | {"workers": one.workers, "top": [entry(position, *pair) for pair in one.top[:top]]}
            for position, (token, one) in enumerate(found)
        ]

    def _tables(
        self,
        row: Row,
        request: "Request | None",
        found: "list[tuple[int, Likelihoods]]",
        began: float,
        first: float,
    ) -> Tables:
        """The sample was admitted at the time `began`, and had its first token at `first`."""
        key, read = (
            {"index": row["index"], "sample": row["sample"]},
            request.tokens if request else {},
        )
        totals = {
            "prompt_tokens": [len(read.get(w, ())) if began else 0 for w in range(self._workers)],
            "generated_tokens": len(row["token_ids"]),
            "finish_reason": FINISH_REASONS.index(row["finish_reason"]),
            "first_token_seconds": first - began,
            "seconds": began and time.perf_counter() - began,
        }
        logprobs, top_logprobs, top = [], [], (request and request.logprobs) or 0
        for position, (token, one) in enumerate(found):
            at, each = (
                key | {"position": position},
                [math.nan if v is None else v for v in one.workers],
            )
            logprobs.append(at | {"token": token, "logprob": one.logprob, "worker_logprobs": each})
            top_logprobs += [
                at | {"rank": rank, "token": other, "logprob": logprob}
                for rank, (other, logprob) in enumerate(one.top[:top], 1)
            ]
        return {"sequences": [key | totals], "logprobs": logprobs, "top_logprobs": top_logprobs}

    def generated(self, sequence: "Sequence") -> Finished:
        request, prompt = sequence.request, sequence.request.prompt
        text, tokens, written = sequence.output()
        found = [(one.symbol, one.likelihoods) for one in written if one.likelihoods]
        row = _row(
            prompt, sequence.sample, text, tokens, sequence.finish_reason, error=sequence.error
        )
        if request.logprobs is not None:
            # A first token that spells only the healed end of the prompt is not in the output.
            healed = request.params.healed if len(written) == len(sequence.tokens) else ""
            row["logprobs"] = self._entries(found, request.logprobs, healed)
        if prompt.request:
            read = next(iter(request.tokens.values()), ())
            row["request"] = prompt.request | {"prompt_tokens": len(read)}

        def tables() -> Tables:
            positions = [
                {
                    **position.metrics,
                    "index": prompt.index,
                    "sample": sequence.sample,
                    "position": number,
                    "token": position.symbol,
                    "text_end": position.text_end,
                    "from_draft": position.is_accepted,
                    "source": SOURCES.index(position.guess_source),
                    "draft_position": position.draft_position,
                }
                for number, position in enumerate(written)
            ]
            times = sequence.admitted_at, sequence.first_token_at
            return self._tables(row, request, found, *times) | {"positions": positions}

        return Finished(row, tables)

    def scored(self, score_request: "ScoreRequest") -> Finished:
        prompt = score_request.prompt
        if score_request.error:
            row = _row(prompt, score_request.sample, "", [], "error", error=score_request.error)
            return Finished(row, lambda: self._tables(row, None, [], 0.0, math.nan))
        best: Text = max(score_request.texts, key=lambda text: text.logprob)
        request, found = best.windows[0].request, list(zip(best.symbols, best.found, strict=True))
        row = _row(prompt, score_request.sample, best.content, best.token_ids, "stop") | {
            "logprob": _finite(best.logprob),
            "worker_logprobs": best.worker_logprobs,
            "is_greedy": all(window.is_greedy for window in best.windows),
            "windows": len(best.windows),
        }
        if prompt.choices:
            row["choices"] = prompt.choices
            row["choice_logprobs"] = [_finite(text.logprob) for text in score_request.texts]
            row["choice_worker_logprobs"] = [text.worker_logprobs for text in score_request.texts]
        if request.logprobs is not None:
            row["logprobs"] = self._entries(found, request.logprobs)
        return Finished(
            row, lambda: self._tables(row, request, found, score_request.began, math.nan)
        )


def round_row(report: "RoundReport", critical_path: Callable[[list[float]], float]) -> Row:
    """Returns a row of the `rounds` table, without the columns that only the recorder knows."""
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
        "gamma": report.gamma,
        "committed_tokens": report.committed_tokens,
        "scored_positions": flight.positions,
        "downlink_bytes": [sum(one.request_bytes for one in flights)] * len(computing),
        "uplink_bytes": list(map(sum, zip(*(one.reply_bytes for one in flights), strict=True))),
        "second_asks": report.second_asks,
    }
