"""Rank 0 as a library's server: one deployment, and call after call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from specfed_mpi.command_line import settings_from
from specfed_mpi.engine.describing import describe
from specfed_mpi.engine.federation import Federation
from specfed_mpi.errors import InputError, printable
from specfed_mpi.job import resuming
from specfed_mpi.job.console import Console
from specfed_mpi.job.driving import Driver, Task
from specfed_mpi.job.job import Job
from specfed_mpi.job.rows import Row
from specfed_mpi.library.calls import EventKind
from specfed_mpi.library.outputs import Outcome
from specfed_mpi.library.service import Service
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.records.generations import read_generations
from specfed_mpi.sequences.request import DRAFT
from specfed_mpi.settings import Settings
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.link import Link
from specfed_mpi.worker.host import WorkerHost, free_memory


class QuietConsole(Console):
    """Shows only notes, and the progress of long calls."""

    quiet_seconds = 2.0

    def __init__(self, write: Callable[[str], None], is_live: bool) -> None:
        super().__init__()
        self._write, self._is_live = write, is_live

    @property
    def is_live(self) -> bool:
        return self._is_live

    def say(self, text: str) -> None:
        pass

    def draw(self, text: str) -> None:
        self._write(text)

    def tell(self, note: str) -> None:
        self._write(printable(note) + "\n")


class Session:
    """A `CallServer` runs these methods. Those that return a task run side by side."""

    def __init__(
        self, link: Link, stop: StopSignal, emit: Callable[[EventKind, Any], None]
    ) -> None:
        """`emit` sends an event of the running call to the program."""
        self._link, self._stop, self._emit = link, stop, emit
        self._federation: Federation | None = None
        self._next_index = 0
        self._folders: set[Path] = set()  # Calls are writing to these.

    def load(self, given: dict[str, Any], is_live: bool, command: list[str]) -> None:
        """`is_live` says whether stderr can redraw a line, and `command` how ranks were started."""
        specs = (settings := settings_from(given)).model_specs()
        self._federation = Federation(self._link, self._stop, specs[1:], command)
        self._console = QuietConsole(lambda text: self._emit("note", text), is_live)
        self._deployment = describe(settings, self._federation, specs, self._console.tell)
        self._deployment.fetch(self._console.tell)
        self._deployment.load()

    def dismiss_sites(self) -> None:
        if self._federation:
            self._federation.close()

    def unload(self) -> None:
        vars(self).pop("_deployment", None)
        self.dismiss_sites()
        if self._federation:
            self._federation.call(WorkerHost.unload, meanwhile=free_memory)

    def tokenizers(self) -> list[tuple[Any, int]]:
        """Gives each worker's tokenizer, with its context."""
        cards = (card for model, card in self._deployment.cards.items() if model != DRAFT)
        return [(card.tokenizer, card.context) for card in cards]

    def unit(self) -> str:
        return self._deployment.unit.name

    def start_service(self, given: dict[str, Any]) -> None:
        """Readies the ensemble to answer the OpenAI server's requests."""
        self._service = Service(settings_from(given), self._deployment, self._console)

    def answer(self, prompts: list[Prompt], streams: bool) -> Task[None]:
        return self._service.answer(prompts, streams, partial(self._emit, "output"))

    def end_service(self) -> None:
        self._service.close()

    def run(
        self, typed: list[Any] | None, given: dict[str, Any], counts_on: bool, streams: bool
    ) -> Task[Outcome]:
        """With `counts_on`, prompts are numbered after earlier calls', and so draw afresh."""
        settings, first = settings_from(given), self._next_index if counts_on else 0
        if earlier := resuming.precedent_of(settings):
            first = earlier["first_index"]
        selection = Selection(settings, typed, first)
        schemas = {p.index: p.settings.get("json_schema", settings.json_schema) for p in selection}
        with self._reserving(max(schemas, default=-1) + 1 if counts_on else 0, streams):
            if settings.out:
                rows = yield from self._recorded(settings, selection, Path(settings.out))
            else:
                rows = yield from self._unrecorded(settings, selection, streams)
        return Outcome(rows, first, schemas)

    @contextmanager
    def _reserving(self, end: int, streams: bool) -> Iterator[None]:
        """Takes the indices below `end`. The last call gives them back if it fails.

        A stream that is closed early has shown its text, which the next call must not repeat.
        """
        before = self._next_index
        self._next_index = taken = max(before, end)
        try:
            yield
        except BaseException as error:
            if self._next_index == taken and (isinstance(error, InputError) or not streams):
                self._next_index = before
            raise

    def _recorded(self, settings: Settings, selection: Selection, out: Path) -> Task[list[Row]]:
        # A folder's lock keeps out other processes only.
        if (folder := out.resolve()) in self._folders:
            raise InputError(f"Another call is using {out}. Wait for it, or choose another out.")
        self._folders.add(folder)
        try:
            job = Job(settings, selection, out, self._console, is_whole_job=False)
            yield from job.run(lambda: self._deployment)
        finally:
            self._folders.remove(folder)
        return list(read_generations(out))

    def _unrecorded(
        self, settings: Settings, selection: Selection, streams: bool
    ) -> Task[list[Row]]:
        rows: list[Row] = []
        driver = Driver(settings, self._deployment, selection, self._console, datetime.now())
        if streams and selection.samples != 1:
            raise InputError(f"stream takes one prompt and one sample, not {selection.samples}.")
        on_text = (lambda text: self._emit("output", text)) if streams else None
        yield from driver.run(
            lambda samples, _: rows.extend(s.row for s in samples), set(), on_text
        )
        return sorted(rows, key=lambda row: (row["index"], row["sample"]))
