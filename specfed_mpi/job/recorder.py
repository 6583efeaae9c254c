"""Writes each step to a run's folder."""

import time
from typing import TYPE_CHECKING

from specfed_mpi.job.rows import generation_row, round_row, sample_tables
from specfed_mpi.records.generations import GenerationLog
from specfed_mpi.records.metrics import MetricsWriter

if TYPE_CHECKING:
    from specfed_mpi.engine.engine import Engine, Step


class Recorder:
    def __init__(
        self, engine: "Engine", log: GenerationLog, metrics: MetricsWriter, attempt: int
    ) -> None:
        self._log, self._metrics, self._attempt = log, metrics, attempt
        self._text_of, self._forecast = engine.decoder.piece, engine.policy.forecast
        self._flush_seconds, self._round_began = 0.0, time.perf_counter()

    def record(self, step: "Step") -> None:
        began = time.perf_counter()
        if step.finished:
            # Generations go first, so that metrics never describe a sample that will be run again.
            self._log.append([generation_row(s, self._text_of) for s in step.finished])
            tables = (sample_tables(s, len(self._forecast.workers)) for s in step.finished)
            self._metrics.add(*(table for own in tables for table in own.items()))
        if step.round:
            row = round_row(step.round, self._forecast.critical_path)
            flushed, self._flush_seconds = self._flush_seconds, self._metrics.flush_cpu_seconds
            now = time.perf_counter()
            row["record_seconds"] = now - began + self._flush_seconds - flushed
            row["seconds"], self._round_began = now - self._round_began, now
            self._metrics.add(("rounds", [row | {"attempt": self._attempt}]))
