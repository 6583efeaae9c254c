"""The run's folder of an OpenAI server, which grows with each request and over restarts."""

from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from specfed_mpi.errors import InputError, JobEnd, Stopped
from specfed_mpi.job.job import describe_attempt
from specfed_mpi.job.recorder import recording
from specfed_mpi.job.rows import SampleRows
from specfed_mpi.records import folder as folders
from specfed_mpi.records.generations import GenerationLog
from specfed_mpi.records.manifest import (
    Manifest,
    model_difference,
    read_manifest,
    setting_difference,
)
from specfed_mpi.records.schema import FORMAT_VERSION
from specfed_mpi.settings import Settings

if TYPE_CHECKING:
    from specfed_mpi.engine.deployment import Deployment
    from specfed_mpi.engine.rounds import RoundReport

_SERVED = "served"  # This stands for the prompts' digest, so that no job resumes the folder.


def _difference(earlier: Manifest, now: Manifest) -> str | None:
    if earlier["prompts"]["digest"] != _SERVED:
        return "a job wrote it, and not a server"
    return setting_difference(earlier, now["settings"], set()) or model_difference(earlier, now)


class ServedFolder:
    def __init__(self, settings: Settings, deployment: Deployment) -> None:
        from specfed_mpi.router import read_router

        self._path = folder = Path(str(settings.out)).expanduser()
        router = settings.router
        manifest = {
            "format_version": FORMAT_VERSION,
            "settings": settings.model_dump(),
            "date": datetime.now().isoformat(timespec="seconds"),
            "prompts": {"count": 0, "digest": _SERVED},
            "first_index": 0,
            "has_requests": 0,
            "routers": {router: read_router(router, settings.workers).digest} if router else {},
            "attempts": [],
            **deployment.fetch(),
        }
        with ExitStack() as claim:
            claim.enter_context(folders.claimed(folder))
            if earlier := read_manifest(folder):
                if difference := _difference(earlier, manifest):
                    raise InputError(
                        f"{folder} holds another run: {difference}. Choose another --out."
                    )
                manifest |= {key: earlier[key] for key in ("date", "attempts")}
            began = psutil.Process().create_time()
            manifest["attempts"].append(describe_attempt(settings, deployment, began, True))
            log, self._files = GenerationLog(folder), ExitStack()
            self._recorder = self._files.enter_context(
                recording(folder, manifest, log, deployment.load())
            )
            self._claim = claim.pop_all()
        self._manifest = manifest
        self.next_index = max((index + 1 for index, _ in log.earlier), default=0)
        self._failure: str | None = None

    def end_pause(self) -> None:
        self._recorder.end_pause()

    def record(self, samples: list[SampleRows], report: RoundReport | None) -> None:
        if not self._failure:  # Nothing may follow a line that was cut short.
            try:
                self._recorder.record(samples, report)
            except OSError as error:
                self._failure = f"Cannot write to {self._path}: {error.strerror or error}."
        if self._failure:
            raise Stopped(self._failure)

    def finish(self) -> None:
        with self._claim:
            self._files.close()
            if self._failure:
                raise JobEnd(self._failure)
            prompts = {index for index, _ in GenerationLog(self._path).earlier}
            self._manifest["prompts"]["count"] = len(prompts)
            with folders.writing(self._path):
                folders.begin(self._path, self._manifest)
                folders.finish(self._path, self._manifest, [(self._path, 0)])
