"""Rank 0 as a batch job: check, load, generate, close the run's folder."""

import shlex
import time
from collections.abc import Callable
from contextlib import closing
from copy import copy
from datetime import datetime
from functools import cache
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
from specfed_mpi.job.driving import Driver, Task, run_alone
from specfed_mpi.job.recorder import recording
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.records import folder as folders
from specfed_mpi.records.generations import GenerationLog, read_generations
from specfed_mpi.records.manifest import (
    Manifest,
    model_difference,
    read_manifest,
    with_absent_sites,
)
from specfed_mpi.records.schema import FORMAT_VERSION
from specfed_mpi.settings import EXACT_SPEED_SETTINGS, SPEED_SETTINGS, Settings
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.link import Link

if TYPE_CHECKING:
    from specfed_mpi.engine.deployment import Deployment

_LIBRARIES = ("torch", "transformers", "tokenizers", "numba", "numpy", "mpi4py", "h5py")


@cache
def _library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def describe_attempt(
    settings: Settings, deployment: Deployment, began: float, is_cold: bool
) -> dict[str, Any]:
    """Gives an entry for run.json's `attempts`. Loading started at the time `began`."""
    library = deployment.federation.link.library
    hosts = [machine.host for machine in deployment.machines]
    hosts += [settings.workers[worker] for worker in settings.sites]
    versions = {"specfed_mpi": specfed_mpi.__version__, "mpi": library}
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "load_seconds": time.time() - began,
        "hosts": [hosts[0], *deployment.federation.by_worker(hosts[1:])],
        "threads": deployment.resources.threads,
        "turns": deployment.resources.turns,
        "placement": deployment.federation.ranks,
        "cold_cache": is_cold,
        "batch_size": deployment.resources.batch_size,
        "versions": versions | _library_versions(),
        "settings": settings.model_dump(include=SPEED_SETTINGS | EXACT_SPEED_SETTINGS),
    }


def run_job(settings: Settings, link: Link, stop: StopSignal, command: list[str]) -> None:
    """`command` has Python's arguments, for a message that shows how to start the job."""
    specs = resuming.model_specs(settings, resuming.precedent_of(settings))
    federation = Federation(link, stop, specs[1:], command)
    with stop.interruptible():
        selection = Selection(settings)
    out = Path(settings.out).expanduser() if settings.out else folders.new_folder()
    job = Job(settings, selection, out, console := Console(), is_whole_job=True)
    try:
        with closing(federation):
            run_alone(job.run(lambda: describe(settings, federation, specs, console.tell)))
    except Stopped:
        raise Stopped(
            "Stopped by a signal. Finished generations are saved. "
            f"To resume, run the same command with --out {shlex.quote(str(out))}"
        ) from None


class Job:
    """Records a selection's samples in a folder, or goes on with the run that is there."""

    def __init__(
        self,
        settings: Settings,
        selection: Selection,
        out: Path,
        console: Console,
        is_whole_job: bool,
    ) -> None:
        """`is_whole_job` is False for a library call, whose models were loaded before."""
        began = psutil.Process().create_time() if is_whole_job else time.time()
        self._is_whole_job = is_whole_job
        self._settings, self._selection, self._console = settings, selection, console
        self._out, self._folder, self._began = out, resuming.folder_of(settings, out), began
        self._imposed: dict[str, Any] = {}

    def run(self, deploy: Callable[[], Deployment]) -> Task[None]:
        settings = self._settings
        if settings.shard:
            folders.check_shard_parent(self._out)
        with folders.claimed(self._folder, is_ours=not settings.out):
            if earlier := read_manifest(self._folder):
                self._refuse(resuming.input_difference(earlier, settings, self._selection))
            log, deployment = GenerationLog(self._folder), deploy()
            yield from self._run(log, deployment, earlier, date := self._date(earlier))
            # Scoring gives each member's figures as it goes.
            if settings.with_members and not settings.is_scoring:
                for worker in range(len(settings.workers)):
                    yield from self._run_member(worker, deployment, date)

    def _run_member(self, worker: int, deployment: Deployment, date: str) -> Task[None]:
        """Repeats the run with all the weight on one worker."""
        weights = [float(other == worker) for other in range(len(self._settings.workers))]
        member = copy(self)
        member._is_whole_job = False
        member._imposed = {"weights": weights, "combine": "mean"}
        member._settings = self._settings.model_copy(
            update=member._imposed | {"with_members": False}
        )
        member._folder, member._began = folders.member_folder(self._folder, worker + 1), time.time()
        self._console.say(f"\n{self._settings.workers[worker]} alone:")
        with folders.claimed(member._folder):
            log, earlier = GenerationLog(member._folder), read_manifest(member._folder)
            yield from member._run(log, deployment, earlier, date)

    def _refuse(self, difference: str | None, details: str = "") -> None:
        if difference:
            raise InputError(
                f"{self._folder} holds another run: {difference}. "
                f"Restore that to resume it, or choose another --out.{details}"
            )

    def _check_models(self, earlier: Manifest, now: Manifest, deployment: Deployment) -> None:
        details, engine = "", deployment.engine
        if earlier["documents"] != now["documents"] and (not engine or engine.is_idle):
            details = deployment.documents.name_changes(earlier["documents"])
        self._refuse(model_difference(earlier, now), details)

    def _date(self, earlier: Manifest | None) -> str:
        """The run's first date, which is what a chat template sees in every attempt and shard."""
        today = datetime.now().isoformat(timespec="seconds")
        if earlier:
            return str(earlier["date"])
        return folders.shared_date(self._out, today) if self._settings.shard else today

    def _run(
        self, log: GenerationLog, deployment: Deployment, earlier: Manifest | None, date: str
    ) -> Task[None]:
        settings, selection, folder = self._settings, self._selection, self._folder
        say = self._console.say
        when, was_loaded = datetime.fromisoformat(date), deployment.engine
        driver = Driver(settings, deployment, selection, self._console, when, self._imposed)
        if not self._imposed:
            say("Loading the models; any that are new are downloaded first.")
        manifest = {
            "format_version": FORMAT_VERSION,
            "settings": settings.model_dump(),
            "date": date,
            "prompts": {"count": selection.total, "digest": selection.digest(selection.total)},
            "first_index": selection.first_index,
            "has_requests": int(selection.has_requests),
            "routers": driver.router_digests(),
            **deployment.fetch(self._console.tell),
        }
        if earlier:
            manifest = with_absent_sites(manifest, earlier)
            self._check_models(earlier, manifest, deployment)
            is_whole = len(log.earlier) == driver.total and folders.is_finished(folder)
            if is_whole and earlier["settings"]["limit"] == settings.limit:
                say(f"{folder} is already finished.")
                return
            driver.has_succeeded = any("error" not in row for row in read_generations(folder))
            say(f"Resuming: {len(log.earlier)} of {driver.total} samples are done.")
            if earlier["format_version"] < FORMAT_VERSION:
                self._console.note("An older release began this run; the rest has today's rules.")
        engine = deployment.load()
        # A member's speed is its own only if it finds no prompt in the caches.
        if is_cold := engine.is_idle and bool(
            self._imposed or settings.with_members or not was_loaded
        ):
            engine.reset()
        attempts = earlier["attempts"] if earlier else []
        attempt = describe_attempt(settings, deployment, self._began, is_cold)
        manifest["attempts"] = [*attempts, attempt]
        with recording(folder, manifest, log, engine) as recorder:
            yield from driver.run(recorder.record, log.earlier)
        with folders.writing(folder):
            summary = folders.finish(folder, manifest, [(folder, 0)])
        if self._is_whole_job:
            driver.refuse_broken_model(least_prompts=1)
        show_summary(self._console, folder, summary)
