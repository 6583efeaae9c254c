"""Rank 0 from start to finish: check, load, generate, close the run's folder."""

import shlex
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

import specfed_mpi
from specfed_mpi.errors import InputError, Stopped
from specfed_mpi.prompts.columns import Prompt
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.records import folder as folders
from specfed_mpi.records.generations import GenerationLog
from specfed_mpi.records.manifest import (
    Manifest,
    model_difference,
    read_manifest,
    setting_difference,
)
from specfed_mpi.records.metrics import MetricsWriter
from specfed_mpi.records.schema import FORMAT_VERSION
from specfed_mpi.server.console import Progress, say, show_summary
from specfed_mpi.server.federation import Federation
from specfed_mpi.server.recorder import Recorder
from specfed_mpi.settings import EXACT_SPEED_SETTINGS, SPEED_SETTINGS, Settings
from specfed_mpi.signals import StopSignal
from specfed_mpi.transport.link import Link

if TYPE_CHECKING:
    from specfed_mpi.server.ensemble import Ensemble

_LIBRARIES = ("torch", "transformers", "tokenizers", "numba", "numpy", "mpi4py", "h5py")


def run_job(settings: Settings, link: Link, stop: StopSignal) -> None:
    with stop.interruptible():
        selection = Selection(settings)
    out = folder = Path(settings.out).expanduser() if settings.out else folders.new_folder()
    if settings.shard:
        folders.check_shard_parent(out)
        folder = out / f"shard-{settings.shard_of[0]}"
    try:
        with folders.claimed(folder, is_ours=not settings.out):
            _Job(settings, Federation(link, stop), selection, folder).run()
    except Stopped:
        raise Stopped(
            "Stopped by a signal. Finished generations are saved. "
            f"To resume, run the same command with --out {shlex.quote(str(out))}"
        ) from None


class _Job:
    def __init__(
        self, settings: Settings, federation: Federation, selection: Selection, folder: Path
    ) -> None:
        self._settings, self._federation = settings, federation
        self._selection, self._folder = selection, folder
        self._earlier = read_manifest(folder)

    def _refuse(self, difference: str | None) -> None:
        if difference:
            raise InputError(
                f"{self._folder} holds another run: {difference}. "
                "Restore that to resume it, or choose another --out."
            )

    def _check_resumable(self, earlier: Manifest) -> None:
        if "shards" in earlier:
            self._refuse("it was merged from shards, and this job has no --shard")
        before, limit = earlier["settings"]["limit"], self._settings.limit
        may_differ = {"limit"} if limit is None or (before and limit > before) else set()
        self._refuse(
            setting_difference(earlier["settings"], self._settings.model_dump(), may_differ)
        )
        count, total = earlier["prompts"]["count"], self._selection.total
        has_grown = total != count and count != before  # by other means than a larger --limit
        if has_grown or self._selection.digest(count) != earlier["prompts"]["digest"]:
            self._refuse(
                "the content of the prompts, their template or their references has changed"
            )

    def _describe(self) -> "Ensemble":
        settings, federation, link = self._settings, self._federation, self._federation.link
        greeting = [(settings.timeout, f"rank 0 on {link.host} (the server)")] * federation.size
        for rank, machine in enumerate(federation.call("greet", greeting, lambda: None), 1):
            link.names[rank] = f"rank {rank} on {machine.host} ({settings.workers[rank - 1]})"
        drafts: list[Any] = []
        names, modes = [settings.draft, *settings.workers], [settings.gpu_mode] * link.size
        draft, *models = zip(names, settings.device, settings.dtype, modes, strict=True)

        def describe_draft() -> None:
            # torch is imported only now, so that bad input is refused at once.
            from specfed_mpi.models.loading import LocalModel

            if settings.draft != "none" and (settings.gamma or settings.audit_k):
                drafts.append(LocalModel(*draft))

        cards = federation.call("describe", list(models), describe_draft)
        from specfed_mpi.server.ensemble import Ensemble

        return Ensemble(settings, federation, cards, drafts[0] if drafts else None)

    def _date(self) -> str:
        """The run's first date, which is what a chat template sees in every attempt and shard."""
        today = datetime.now().isoformat(timespec="seconds")
        if self._earlier:
            return str(self._earlier["date"])
        return folders.shared_date(self._folder.parent, today) if self._settings.shard else today

    def _attempt(self, ensemble: "Ensemble") -> dict[str, Any]:
        versions = {"specfed_mpi": specfed_mpi.__version__, "mpi": self._federation.link.library}
        return {
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "load_seconds": time.time() - psutil.Process().create_time(),
            "hosts": [machine.host for machine in ensemble.machines],
            "threads": ensemble.resources.threads,
            "turns": ensemble.resources.turns,
            "batch_size": ensemble.resources.batch_size,
            "versions": versions | {name: version(name) for name in _LIBRARIES},
            "settings": self._settings.model_dump(include=SPEED_SETTINGS | EXACT_SPEED_SETTINGS),
        }

    def run(self) -> None:
        settings, selection = self._settings, self._selection
        folder, earlier = self._folder, self._earlier
        if earlier:
            self._check_resumable(earlier)
        log, total = GenerationLog(folder), len(selection) * settings.samples
        ensemble, date = self._describe(), self._date()
        maker = ensemble.sequence_maker(datetime.fromisoformat(date), selection.one_of_each_shape())
        say("Loading the models; any that are new are downloaded first.")
        manifest = {
            "format_version": FORMAT_VERSION,
            "settings": settings.model_dump(),
            "date": date,
            "prompts": {"count": selection.total, "digest": selection.digest(selection.total)},
            **ensemble.fetch(),
        }
        if earlier:
            self._refuse(model_difference(earlier, manifest))
            is_same = earlier["settings"]["limit"] == settings.limit and len(log.earlier) == total
            if is_same and folders.is_finished(folder):
                say(f"{folder} is already finished.")
                return
            say(f"Resuming: {len(log.earlier)} of {total} samples are done.")
        loop = ensemble.load()
        manifest["attempts"] = [*(earlier["attempts"] if earlier else []), self._attempt(ensemble)]
        with folders.writing(folder):
            folders.begin(folder, manifest)
            log.open()
            with (
                closing(MetricsWriter(folder, {"format_version": FORMAT_VERSION})) as metrics,
                closing(Progress(total, len(log.earlier), settings.max_new_tokens)) as progress,
                self._federation.link.heartbeat.demanding(),
            ):
                attempt = len(manifest["attempts"]) - 1
                recorder = Recorder(log, metrics, progress, attempt, len(settings.workers))
                waiting = maker.sequences(self._watched_prompts(), log.earlier, recorder.errors)
                loop.run(waiting, recorder)
            summary = folders.finish(folder, manifest, [(folder, 0)])
        show_summary(folder, summary)

    def _watched_prompts(self) -> Iterator[Prompt]:
        """A long stretch of finished or refused prompts passes without a round."""
        for prompt in self._selection:
            self._federation.link.heartbeat.progress()
            self._federation.stop.check()
            yield prompt
