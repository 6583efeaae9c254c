"""Holds a run's later attempts, and its other shards, to what the run began with."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.records.folder import shard_folders
from specfed_mpi.records.manifest import Manifest, read_manifest, setting_difference
from specfed_mpi.settings import Settings

if TYPE_CHECKING:
    from specfed_mpi.prompts.selection import Selection

_VERSION_1_STEP = (
    ", or the release that began the run read them by other rules (if columns such as temperature "
    "or n are only data, add --row-settings off; otherwise finish it with commit e2a1b15)"
)
_VERSION_2_STEP = (
    ", or the release that began the run took the marks in --choices-field for the choices "
    "(start again with another --out)"
)


def folder_of(settings: Settings, out: Path) -> Path:
    return out / f"shard-{settings.shard_of[0]}" if settings.shard else out


def precedent_of(settings: Settings) -> Manifest | None:
    """Returns the manifest of this run's earlier attempts, or else of another shard of it."""
    if not settings.out:
        return None
    out = Path(settings.out).expanduser()
    others = sorted(shard_folders(out).items()) if settings.shard else []
    folders = [folder_of(settings, out), *(folder for _, folder in others)]
    return next(filter(None, map(read_manifest, folders)), None)


def model_specs(settings: Settings, precedent: Manifest | None = None) -> list[ModelSpec]:
    """Returns the draft's spec and each worker's, with any recorded revision and arithmetic."""
    specs = settings.model_specs()
    records = [precedent["draft"], *precedent["workers"]] if precedent else []
    for number, (spec, record) in enumerate(zip(specs, records, strict=False)):
        if (
            record
            and record["arithmetic"]
            and spec.name in (record["name"], record["name"].partition("@")[0])
        ):
            dtype = record["arithmetic"] if spec.dtype == "auto" else spec.dtype
            specs[number] = replace(spec, revision=record["revision"], dtype=dtype)
    return specs


def input_difference(earlier: Manifest, settings: Settings, selection: Selection) -> str | None:
    """Says why these settings and prompts do not continue the earlier run, if they do not."""
    if "shards" in earlier:
        return "it was merged from shards, and this job has no --shard"
    before, limit = earlier["settings"]["limit"], settings.limit
    may_differ = {"limit"} if limit is None or (before and limit > before) else set()
    if difference := setting_difference(earlier, settings.model_dump(), may_differ):
        return difference
    count = earlier["prompts"]["count"]
    has_grown = selection.total != count and count != before  # otherwise than by a larger --limit
    if has_grown or selection.digest(count) != earlier["prompts"]["digest"]:
        change = "the content of the prompts, their template or their references has changed"
        steps = {1: _VERSION_1_STEP, 2: _VERSION_2_STEP if settings.choices_field else ""}
        return change + steps.get(earlier["format_version"], "")
    return None
