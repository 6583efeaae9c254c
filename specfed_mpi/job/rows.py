"""What the engine reports, as the rows of a run's files."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.records.batch_output import spelled
from specfed_mpi.records.schema import FINISH_REASONS, SOURCES
from specfed_mpi.replies.parsing import reply_columns

if TYPE_CHECKING:
    from specfed_mpi.engine.rounds import RoundReport
    from specfed_mpi.protocols.likelihoods import Likelihoods
    from specfed_mpi.sequences.request import Request
    from specfed_mpi.sequences.scoring import ScoreRequest, Text
    from specfed_mpi.sequences.sequence import Generation

Row = dict[str, Any]
Tables = dict[str, list[Row]]


class SampleRows(NamedTuple):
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


def _provenance(request: Request) -> Row:
    """Says which workers had a say in a sample, and which passages they read."""
    retrieval, weights = request.retrieval, request.params.weights
    if request.error or (retrieval and retrieval.must_weigh):
        return {}
    row: Row = {"weights": list(weights)} if request.has_own_weights else {}
    if request.took_part is not None:
        row["took_part"] = request.took_part
    if retrieval and retrieval.has_documents:
        readers = sorted(
            (w for w in retrieval.sources if weights[w]), key=lambda w: (-weights[w], w)
        )
        row["sources"] = [{"worker": w, "name": retrieval.sources[w]} for w in readers]
        if retrieval.is_unsupported or not readers:
            row["unsupported"] = True
    return row


class RowMaker:
    def __init__(self, describe: Callable[[int], Row], workers: int) -> None:
        """`describe` gives a symbol's `token_id` and `bytes`."""
        self._describe, self._workers = describe, workers

    def _entries(
        self, found: list[tuple[int, Likelihoods]], top: int, healed: str = ""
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
        request: Request | None,
        found: list[tuple[int, Likelihoods]],
        began: float,
        first: float,
    ) -> Tables:
        """The sample was admitted at the time `began`, and had its first token at `first`."""
        key = {"index": row["index"], "sample": row["sample"]}
        read = {m: request.prompt_length(m) for m in request.tokens} if request and began else {}
        totals = {
            "prompt_tokens": [read.get(w, 0) for w in range(self._workers)],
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

    def generated(self, sequence: Generation) -> SampleRows:
        request, prompt = sequence.request, sequence.request.prompt
        text, tokens, written = sequence.output()
        found = [(one.symbol, one.likelihoods) for one in written if one.likelihoods]
        row = _row(
            prompt, sequence.sample, text, tokens, sequence.finish_reason, error=sequence.error
        )
        row |= reply_columns(request.reply, sequence.sample, text, sequence.is_complete)
        if sequence.choice is not None and not sequence.error:
            row["parsed"] = sequence.choice
        if sequence.choice_probabilities:
            row["choice_probabilities"] = sequence.choice_probabilities
        row |= _provenance(request)
        if request.logprobs is not None:
            # A first token that spells only the healed end of the prompt is not in the output.
            healed = request.params.healed if len(written) == len(sequence.symbols) else ""
            row["logprobs"] = self._entries(found, request.logprobs, healed)
        if prompt.request:
            length = next(map(request.prompt_length, request.tokens), 0)
            row["request"] = prompt.request | {"prompt_tokens": length}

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

        return SampleRows(row, tables)

    def scored(self, score_request: ScoreRequest) -> SampleRows:
        prompt = score_request.prompt
        if score_request.error:
            row = _row(prompt, score_request.sample, "", [], "error", error=score_request.error)
            return SampleRows(row, lambda: self._tables(row, None, [], 0.0, math.nan))
        best: Text = max(score_request.texts, key=lambda text: text.logprob)
        request, found = best.windows[0].request, list(zip(best.symbols, best.found, strict=True))
        row = _row(prompt, score_request.sample, best.content, best.token_ids, "stop") | {
            "logprob": _finite(best.logprob),
            "worker_logprobs": best.worker_logprobs,
            "is_greedy": all(window.is_greedy for window in best.windows),
            "windows": len(best.windows),
        }
        row |= _provenance(request)
        if prompt.choices:
            row["choices"] = prompt.choices
            row["choice_logprobs"] = [_finite(text.logprob) for text in score_request.texts]
            row["choice_worker_logprobs"] = [text.worker_logprobs for text in score_request.texts]
        if request.logprobs is not None:
            row["logprobs"] = self._entries(found, request.logprobs)
        return SampleRows(
            row, lambda: self._tables(row, request, found, score_request.began, math.nan)
        )


def round_row(report: RoundReport, critical_path: Callable[[list[float]], float]) -> Row:
    """Returns a row of the `rounds` table, without the columns that only the recorder knows."""
    exchanges, timing = report.exchanges, report.exchanges[0].timing
    waiting = min(critical_path(timing.compute_seconds), timing.waiting_seconds)
    return {
        "draft_seconds": report.draft_seconds,
        "broadcast_seconds": timing.sending_seconds,
        "wait_seconds": waiting,
        "gather_seconds": timing.waiting_seconds - waiting,
        "verify_seconds": report.verify_seconds,
        "compute_seconds": timing.compute_seconds,
        "batch_size": report.batch_size,
        "gamma": report.gamma,
        "committed_tokens": report.tokens.total(),
        "scored_positions": timing.positions,
        "downlink_bytes": list(map(sum, zip(*(e.request_bytes for e in exchanges), strict=True))),
        "uplink_bytes": list(map(sum, zip(*(e.reply_bytes for e in exchanges), strict=True))),
        "second_asks": report.second_asks,
    }
