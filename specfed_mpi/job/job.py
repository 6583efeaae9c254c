"""Rank 0 as a batch job: check, load, generate, close the run's folder."""

import shlex
import time
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

import specfed_mpi
from specfed_mpi.engine.describing import describe
from specfed_mpi.engine.federation import Federation
from specfed_mpi.errors import InputError, Stopped
from specfed_mpi.job import resuming
from specfed_mpi.job.console import Console, show_summary
from specfed_mpi.job.driving import Driver
from specfed_mpi.job.recorder import Recorder
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.records import folder as folders
from specfed_mpi.records import metrics
from specfed_mpi.records.generations import GenerationLog
from specfed_mpi.records.manifest import Manifest, model_difference, read_manifest
from specfed_mpi.records.schema import FORMAT_VERSION
from specfed_mpi.settings import EXACT_SPEED_SETTINGS, SPEED_SETTINGS, Settings
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.link import Link

if TYPE_CHECKING:
    from specfed_mpi.engine.deployment import Deployment

_LIBRARIES = ("torch", "transformers", "tokenizers", "numba", "numpy", "mpi4py", "h5py")


def run_job(settings: Settings, link: Link, stop: StopSignal) -> None:
    precedent = resuming.precedent_of(settings)
    settings, choices = (
        resuming.continued(settings, precedent),
        resuming.model_choices(settings, precedent),
    )
    with stop.interruptible():
        selection = Selection(settings, format_version=choices[0].format_version)
    out = Path(settings.out).expanduser() if settings.out else folders.new_folder()
    job = Job(settings, selection, out, Console(), psutil.Process().create_time())
    try:
        job.run(lambda: describe(settings, Federation(link, stop), choices))
    except Stopped:
        raise Stopped(
            "Stopped by a signal. Finished generations are saved. "
            f"To resume, run the same command with --out {shlex.quote(str(out))}"
        ) from None


class Job:
    """Records a selection's samples in a folder, or goes on with the run that is there."""

    def __init__(
        self, settings: Settings, selection: Selection, out: Path, console: Console, began: float
    ) -> None:
        """began: the time from which loading counts."""
        self._settings, self._selection, self._console = settings, selection, console
        self._out, self._folder, self._began = out, resuming.folder_of(settings, out), began

    def run(self, deploy: Callable[[], "Deployment"]) -> None:
        if self._settings.shard:
            folders.check_shard_parent(self._out)
        with folders.claimed(self._folder, is_ours=not self._settings.out):
            if earlier := read_manifest(self._folder):
                self._refuse(resuming.input_difference(earlier, self._settings, self._selection))
            self._run(GenerationLog(self._folder), deploy(), earlier)

    def _refuse(self, difference: str | None) -> None:
        if difference:
            raise InputError(
                f"{self._folder} holds another run: {difference}. "
                "Restore that to resume it, or choose another --out."
            )

    def _date(self, earlier: Manifest | None) -> str:
        """The run's first date, which is what a chat template sees in every attempt and shard."""
        today = datetime.now().isoformat(timespec="seconds")
        if earlier:
            return str(earlier["date"])
        return folders.shared_date(self._out, today) if self._settings.shard else today

    def _attempt(self, deployment: "Deployment") -> dict[str, Any]:
        library = deployment.federation.link.library
        versions = {"specfed_mpi": specfed_mpi.__version__, "mpi": library}
        return {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "load_seconds": time.time() - self._began,
            "hosts": [machine.host for machine in deployment.machines],
            "threads": deployment.resources.threads,
            "turns": deployment.resources.turns,
            "batch_size": deployment.resources.batch_size,
            "versions": versions | {name: version(name) for name in _LIBRARIES},
            "settings": self._settings.model_dump(include=SPEED_SETTINGS | EXACT_SPEED_SETTINGS),
        }

    def _run(self, log: GenerationLog, deployment: "Deployment", earlier: Manifest | None) -> None:
        settings, selection, folder = self._settings, self._selection, self._folder
        date, say = self._date(earlier), self._console.say
        driver = Driver(
            settings, deployment, selection, self._console, datetime.fromisoformat(date)
        )
        say("Loading the models; any that are new are downloaded first.")
        format_version = deployment.format_version or FORMAT_VERSION
        manifest = {
            "format_version": format_version,
            "settings": settings.model_dump(),
            "date": date,
            "prompts": {"count": selection.total, "digest": selection.digest(selection.total)},
            "first_index": selection.first_index,
            "has_requests": int(selection.has_requests),
            **deployment.identity,
        }
        if earlier:
            self._refuse(model_difference(earlier, manifest))
            is_whole = len(log.earlier) == driver.total and folders.is_finished(folder)
            if is_whole and earlier["settings"]["limit"] == settings.limit:
                say(f"{folder} is already finished.")
                return
            say(f"Resuming: {len(log.earlier)} of {driver.total} samples are done.")
        engine, attempts = deployment.engine, earlier["attempts"] if earlier else []
        manifest["attempts"] = [*attempts, self._attempt(deployment)]
        with folders.writing(folder):
            folders.begin(folder, manifest)
            log.open()
            metrics.keep_only(folder, log.earlier, manifest)
            with closing(
                metrics.MetricsWriter(folder, {"format_version": format_version})
            ) as writer:
                driver.run(Recorder(engine, log, writer, len(attempts)).record, log.earlier)
            summary = folders.finish(folder, manifest, [(folder, 0)])
        show_summary(self._console, folder, summary)
