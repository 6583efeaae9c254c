"""Rank 0 as a library's server: one deployment, and call after call."""

import gc
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from specfed_mpi.command_line import settings_from
from specfed_mpi.engine.describing import describe
from specfed_mpi.engine.federation import Federation
from specfed_mpi.engine.request import DRAFT
from specfed_mpi.errors import printable
from specfed_mpi.job import resuming
from specfed_mpi.job.console import Console
from specfed_mpi.job.driving import Driver
from specfed_mpi.job.job import Job
from specfed_mpi.job.rows import Row
from specfed_mpi.prompts.selection import Selection
from specfed_mpi.records.generations import read_generations
from specfed_mpi.settings import Settings
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.link import Link


class QuietConsole(Console):
    """Only notes, and the progress of long calls."""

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
    def __init__(self, link: Link, stop: StopSignal, console: Console) -> None:
        self._federation, self._console = Federation(link, stop), console
        self._prompts_so_far = 0

    def load(self, given: dict[str, Any]) -> None:
        settings = settings_from(given)
        self._deployment = describe(settings, self._federation, resuming.model_specs(settings))
        _ = self._deployment.engine

    def unload(self) -> None:
        vars(self).pop("_deployment", None)
        self._federation.call("unload", meanwhile=gc.collect)

    def tokenizers(self) -> list[tuple[Any, int]]:
        """Each worker's, with its context."""
        cards = (card for model, card in self._deployment.cards.items() if model != DRAFT)
        return [(card.tokenizer, card.context) for card in cards]

    def unit(self) -> str:
        return self._deployment.unit.name

    def _unrecorded(self, settings: Settings, selection: Selection) -> list[Row]:
        rows: list[Row] = []
        driver = Driver(settings, self._deployment, selection, self._console, datetime.now())
        driver.run(lambda finished, _: rows.extend(one.row for one in finished), set())
        return sorted(rows, key=lambda row: (row["index"], row["sample"]))

    def run(self, typed: list[Any] | None, given: dict[str, Any], counts_on: bool) -> list[Row]:
        """counts_on: numbers the prompts after those of earlier calls, and so draws afresh."""
        settings, first = settings_from(given), self._prompts_so_far if counts_on else 0
        if earlier := resuming.precedent_of(settings):
            first = earlier["first_index"]
        selection = Selection(settings, typed, first)
        if settings.out:
            job = Job(settings, selection, Path(settings.out), self._console, time.time())
            job.run(lambda: self._deployment)
            rows = list(read_generations(Path(settings.out)))
        else:
            rows = self._unrecorded(settings, selection)
        if rows and counts_on:
            self._prompts_so_far = max(self._prompts_so_far, rows[-1]["index"] + 1)
        return rows
