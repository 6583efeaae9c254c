"""Turns finished sequences and rounds into the rows of a run's folder."""

import time
from typing import TYPE_CHECKING, Any

from specfed_mpi.prompts.columns import Prompt
from specfed_mpi.records.generations import GenerationLog
from specfed_mpi.records.metrics import MetricsWriter
from specfed_mpi.records.schema import FINISH_REASONS, TABLES
from specfed_mpi.server.console import Progress

if TYPE_CHECKING:
    from specfed_mpi.server.sequence import Sequence


def _generation(
    prompt: Prompt, sample: int, text: str, tokens: list[int], reason: str
) -> dict[str, Any]:
    row = {
        "index": prompt.index,
        "sample": sample,
        "prompt": prompt.content,
        "text": text,
        "token_ids": tokens,
        "finish_reason": reason,
    }
    extras = {"reference": prompt.reference, "id": prompt.id}
    return row | {name: value for name, value in extras.items() if value is not None}


class Recorder:
    def __init__(
        self,
        log: GenerationLog,
        metrics: MetricsWriter,
        progress: Progress,
        attempt: int,
        workers: int,
    ) -> None:
        self._log, self._metrics, self._progress = log, metrics, progress
        self._attempt, self._workers = attempt, workers
        self._flush_seconds = 0.0

    def _write(
        self,
        rows: list[dict[str, Any]],
        details: list[dict[str, Any]],
        positions: list[dict[str, Any]],
    ) -> None:
        """Generations go first, so that metrics never describe a sample that will be run again."""
        self._log.append(rows)
        sequences = [
            detail
            | {
                "index": row["index"],
                "sample": row["sample"],
                "generated_tokens": len(row["token_ids"]),
                "finish_reason": FINISH_REASONS.index(row["finish_reason"]),
            }
            for row, detail in zip(rows, details, strict=True)
        ]
        self._metrics.add(("sequences", sequences), ("positions", positions))
        self._progress.advance(samples=len(rows))

    def errors(self, prompt: Prompt, samples: list[int], message: str) -> None:
        rows = [_generation(prompt, n, "", [], "error") | {"error": message} for n in samples]
        detail = {
            "prompt_tokens": [0] * self._workers,
            "first_token_seconds": float("nan"),
            "seconds": 0,
        }
        self._write(rows, [detail] * len(rows), [])

    def finished(self, sequences: "list[Sequence]") -> None:
        rows = [
            _generation(s.prompt, s.sample, s.text.text(), s.tokens, str(s.finish_reason))
            for s in sequences
        ]
        details = [
            {
                "prompt_tokens": [len(view.prompt) for view in sequence.workers],
                "first_token_seconds": sequence.first_token_at - sequence.admitted_at,
                "seconds": time.perf_counter() - sequence.admitted_at,
            }
            for sequence in sequences
        ]
        self._write(rows, details, [row for sequence in sequences for row in sequence.positions])

    def round(self, row: dict[str, Any]) -> None:
        earlier, self._flush_seconds = self._flush_seconds, self._metrics.flush_cpu_seconds
        row["record_seconds"] += self._flush_seconds - earlier
        row["attempt"] = self._attempt
        self._metrics.add(("rounds", [{name: row[name] for name in TABLES["rounds"]}]))
        self._progress.advance(tokens=int(row["committed_tokens"]))
