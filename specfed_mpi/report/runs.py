"""Opens a run's folder as pandas data frames."""

import json
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from specfed_mpi.errors import InputError
from specfed_mpi.records import metrics
from specfed_mpi.records import summary as summaries
from specfed_mpi.records.folder import is_finished, member_folder, shard_folders
from specfed_mpi.records.generations import read_generations
from specfed_mpi.records.manifest import Manifest, checked, read_manifest
from specfed_mpi.records.schema import TABLES
from specfed_mpi.report import reasoning

Row = dict[str, Any]  # of generations.jsonl
_LABEL_LENGTH = 40
_GENERATION_COLUMNS = ["index", "sample", "prompt", "text", "token_ids", "finish_reason"]


def _settled[Result](read: Callable[[], Result]) -> Result:
    """Tries twice, because a job that finishes removes the parts that are being read."""
    try:
        return read()
    except FileNotFoundError:
        return read()


@dataclass(eq=False)
class Run:
    """One run's settings, rows and tables. Each table is read when it is first used."""

    folder: Path
    manifest: Manifest
    label: str
    is_member: bool = False
    has_company: bool = False  # The report also holds runs that are not its members.
    _selected_rows: list[Row] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.manifest["settings"])

    @cached_property
    def summary(self) -> dict[str, Any]:
        # Format version 1 counted no empty outputs, and left rounding out of the bias bound.
        if not is_finished(self.folder) or self.manifest["format_version"] == 1:
            return _settled(lambda: summaries.summarize(self.folder, self.manifest))
        try:
            return dict(json.loads((self.folder / summaries.FILE_NAME).read_bytes()))
        except ValueError:
            raise InputError(f"{self.folder / summaries.FILE_NAME} is damaged.") from None

    def rows(self) -> Iterator[Row]:
        if self._selected_rows is None:
            return read_generations(self.folder)
        return iter(self._selected_rows)

    def with_rows(self, rows: list[Row]) -> Run:
        """Returns this run with only these rows. Its summary and metrics stay whole."""
        part = copy(self)
        part._selected_rows = rows
        return part

    def weights_of(self, row: Row) -> list[float]:
        return list(row.get("weights") or self.manifest["settings"]["weights"])

    @cached_property
    def records_weights(self) -> bool:
        """A row records its weights where they are not simply those of --weights."""
        return any("weights" in row for row in read_generations(self.folder))

    @cached_property
    def template_opens_reasoning(self) -> bool:
        return reasoning.template_opens_reasoning(read_generations(self.folder))

    @property
    def is_member_folder(self) -> bool:
        """Says whether --with-members made this run, even if it was opened on its own."""
        folder, weights = self.folder.resolve(), self.settings["weights"]
        return 1 in weights and folder == member_folder(folder.parent, weights.index(1) + 1)

    @property
    def has_true_times(self) -> bool:
        """A member runs after the ensemble, and is too fast if that left its prompts cached."""
        is_cold = all(attempt.get("cold_cache") for attempt in self.manifest["attempts"])
        return is_cold or not self.is_member_folder

    @property
    def worker_names(self) -> list[str]:
        names = [Path(worker["name"]).name for worker in self.manifest["workers"]]
        if len(set(names)) < len(names):
            return [f"{name} (worker {number})" for number, name in enumerate(names, 1)]
        return names

    @property
    def label_prefix(self) -> str:
        return f"{self.label}: " * self.has_company

    @property
    def member_labels(self) -> dict[int, str]:
        """Gives a label for each worker. A run with one worker, or of one member, has none."""
        if self.is_member or len(self.worker_names) == 1 or self.is_member_folder:
            return {}
        return {worker: self.label_prefix + name for worker, name in enumerate(self.worker_names)}

    @property
    def members(self) -> list[Run]:
        """Opens the runs that --with-members has made."""
        found = (
            (member_folder(self.folder, w + 1), name) for w, name in self.member_labels.items()
        )
        return [
            Run(folder, manifest, label, is_member=True)
            for folder, label in found
            if (manifest := read_manifest(folder))
        ]

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Scores each sample by the default metrics."""
        from specfed_mpi.report.grading import sample_scores

        return sample_scores(self)

    def _suffixes(self, axis: str) -> list[str]:
        if axis == "worker":
            return [f"_{rank}" for rank in range(1, len(self.manifest["workers"]) + 1)]
        return [f"_{case['protocol']}_{case['k']}" for case in self.manifest["audit_cases"]]

    def table(self, name: str, columns: list[str] | None = None) -> pd.DataFrame:
        """A column with a value per worker becomes `name_1`, `name_2`, …, by rank."""
        stored = _settled(lambda: metrics.read_table(self.folder, name, columns))
        flat: dict[str, Any] = {}
        for column in stored or columns or TABLES[name]:
            names, schema = [column], TABLES[name][column]
            for axis in schema.axes:
                names = [prefix + suffix for prefix in names for suffix in self._suffixes(axis)]
            values = stored.get(column, np.empty(0, schema.dtype))
            flat.update(zip(names, values.reshape(len(values), len(names)).T, strict=True))
        return pd.DataFrame(flat, copy=False)

    @cached_property
    def rounds(self) -> pd.DataFrame:
        return self.table("rounds")

    @cached_property
    def positions(self) -> pd.DataFrame:
        return self.table("positions")

    @cached_property
    def sequences(self) -> pd.DataFrame:
        return self.table("sequences")

    @cached_property
    def logprobs(self) -> pd.DataFrame:
        return self.table("logprobs")

    @cached_property
    def top_logprobs(self) -> pd.DataFrame:
        return self.table("top_logprobs")

    @cached_property
    def generations(self) -> pd.DataFrame:
        rows = list(self.rows())
        return pd.DataFrame(rows, columns=None if rows else _GENERATION_COLUMNS)


def load_run(path: str | Path) -> Run:
    """Opens a run's folder, or its metrics.h5, whether the run is finished or still going."""
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir() and path.name != metrics.FILE_NAME:
        raise InputError(f"{path} is not a run's folder or its {metrics.FILE_NAME}.")
    folder = path if path.is_dir() else path.parent
    manifest, whole = read_manifest(folder), folder / metrics.FILE_NAME
    if whole.exists():
        attributes = checked(metrics.read_attributes(whole), whole)
        manifest = manifest or attributes
    elif manifest and is_finished(folder):
        raise InputError(f"{whole} is missing.")
    if not manifest:
        hint = " Join its shards with python -m specfed_mpi.merge." * bool(shard_folders(folder))
        raise InputError(f"{folder} holds no run.{hint}")
    return Run(folder, manifest, folder.resolve().name)


def shown_setting(run: Run, name: str) -> str:
    """Returns a setting's value as short text, which is empty if the setting is off."""
    value = run.settings[name]
    values = value if isinstance(value, list) else [] if value in (None, {}) else [value]
    if name in ("workers", "draft", "prompts", "references", "protocol"):
        values = [Path(item).name for item in values]
    if name in ("uplink_k", "device", "dtype") and len(set(values)) == 1:
        values = values[:1]
    text = ",".join(f"{item:.3g}" if isinstance(item, float) else str(item) for item in values)
    return text if len(text) <= 48 else text[:47] + "…"


def differing_settings(runs: list[Run]) -> list[str]:
    """Names the settings in which the runs differ, with the most telling first."""
    names = dict.fromkeys(["protocol", "uplink_k", "workers", "temperature", *runs[0].settings])
    return [n for n in names if n != "out" and len({shown_setting(run, n) for run in runs}) > 1]


def _label(run: Run, names: list[str]) -> str:
    values = {name: value for name in names if (value := shown_setting(run, name))}
    return " ".join(
        value if name == "protocol" else f"{name.replace('_', '-')}={value}"
        for name, value in values.items()
    )


def load_runs(paths: Iterable[str | Path]) -> list[Run]:
    """Opens several runs, labelled by the settings that differ, each followed by its members."""
    runs = [load_run(path) for path in paths]
    names = differing_settings(runs)
    # While labels are long, drop the settings that the others make unnecessary.
    for name in names[::-1]:
        labels, fewer = {_label(run, names) for run in runs}, [n for n in names if n != name]
        is_needed = len({_label(run, fewer) for run in runs}) < len(labels)
        if max(map(len, labels)) > _LABEL_LENGTH and not is_needed:
            names = fewer
    for run in runs:
        run.label = _label(run, names) or run.label
    if len({run.label for run in runs}) < len(runs):
        for number, run in enumerate(runs, 1):
            run.label = f"{number}: {run.label}"
    for run in runs:
        run.has_company = len(runs) > 1
        shows_members = run.members or run.settings["score"] or run.settings["choices_field"]
        if not run.has_company and run.member_labels and shows_members:
            run.label = "ensemble"
    return [one for run in runs for one in (run, *run.members)]
