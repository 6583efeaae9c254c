"""Writes each engine step's finished samples and metrics to the run's folder."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from specfed_mpi.job.rows import SampleRows, round_row
from specfed_mpi.records import folder as folders
from specfed_mpi.records.generations import GenerationLog
from specfed_mpi.records.manifest import Manifest
from specfed_mpi.records.metrics import MetricsWriter, keep_only
from specfed_mpi.records.schema import FORMAT_VERSION

if TYPE_CHECKING:
    from specfed_mpi.engine.engine import Engine
    from specfed_mpi.engine.rounds import RoundReport


class Recorder:
    def __init__(
        self,
        log: GenerationLog,
        metrics: MetricsWriter,
        attempt: int,
        critical_path: Callable[[list[float]], float],
    ) -> None:
        self._log, self._metrics, self._attempt = log, metrics, attempt
        self._critical_path = critical_path
        self._flush_seconds, self._round_began = 0.0, time.perf_counter()

    def end_pause(self) -> None:
        """Keeps the time since the last round out of the next one, as the engine was idle."""
        self._round_began = time.perf_counter()

    def record(self, finished: list[SampleRows], report: RoundReport | None) -> None:
        began = time.perf_counter()
        if finished:
            # Generations go first, so that metrics never describe a sample that will be run again.
            self._log.append([one.row for one in finished])
            self._metrics.add(*(table for one in finished for table in one.tables().items()))
        if report:
            row = round_row(report, self._critical_path)
            flushed, self._flush_seconds = self._flush_seconds, self._metrics.flush_cpu_seconds
            now = time.perf_counter()
            row["record_seconds"] = now - began + self._flush_seconds - flushed
            row["seconds"], self._round_began = now - self._round_began, now
            self._metrics.add(("rounds", [row | {"attempt": self._attempt}]))


@contextmanager
def recording(
    folder: Path, manifest: Manifest, log: GenerationLog, engine: Engine
) -> Iterator[Recorder]:
    """Opens a claimed folder's files for the last of the manifest's attempts."""
    with folders.writing(folder):
        folders.begin(folder, manifest)
        log.open()
        keep_only(folder, log.earlier, manifest)
        with closing(MetricsWriter(folder, {"format_version": FORMAT_VERSION})) as writer:
            attempt = len(manifest["attempts"]) - 1
            yield Recorder(log, writer, attempt, engine.policy.forecast.critical_path)
