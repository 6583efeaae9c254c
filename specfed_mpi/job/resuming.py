"""What a run that has begun settles for its later attempts and its other shards."""

from pathlib import Path
from typing import TYPE_CHECKING

from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.records.folder import shard_folders
from specfed_mpi.records.manifest import (
    VERSION_1_SETTINGS,
    Manifest,
    read_manifest,
    setting_difference,
)
from specfed_mpi.settings import Settings

if TYPE_CHECKING:
    from specfed_mpi.prompts.selection import Selection


def folder_of(settings: Settings, out: Path) -> Path:
    return out / f"shard-{settings.shard_of[0]}" if settings.shard else out


def precedent_of(settings: Settings) -> Manifest | None:
    """The record of this run's earlier attempts, or else of another shard of it."""
    if not settings.out:
        return None
    out = Path(settings.out).expanduser()
    others = sorted(shard_folders(out).items()) if settings.shard else []
    folders = [folder_of(settings, out), *(folder for _, folder in others)]
    return next(filter(None, map(read_manifest, folders)), None)


def continued(settings: Settings, precedent: Manifest | None) -> Settings:
    """The same command means the same run, even where a default or an escape has since changed."""
    if not precedent or precedent["format_version"] != 1:
        return settings
    kept = {n: v for n, v in VERSION_1_SETTINGS.items() if n not in settings.model_fields_set}
    stop = [text.replace(r"\n", "\n").replace(r"\t", "\t") for text in settings.stop]
    return settings.model_copy(
        update=kept | ({"stop": stop} if stop == precedent["settings"]["stop"] else {})
    )


def model_specs(settings: Settings, precedent: Manifest | None = None) -> list[ModelSpec]:
    """By rank. A model keeps its recorded revision and arithmetic, unless others are named."""
    records = [precedent["draft"], *precedent["workers"]] if precedent else []
    specs, version = [], precedent["format_version"] if precedent else None
    for rank, name in enumerate([settings.draft, *settings.workers]):
        record, revision, dtype = records[rank : rank + 1], "", settings.dtype[rank]
        if (
            record
            and record[0]
            and name in (record[0]["name"], record[0]["name"].partition("@")[0])
        ):
            revision = record[0]["revision"]
            dtype = record[0]["arithmetic"] if dtype == "auto" else dtype
        options = settings.device[rank], dtype, settings.gpu_mode, settings.allow_pickle
        specs.append(ModelSpec(name, *options, revision, version))
    return specs


def input_difference(earlier: Manifest, settings: Settings, selection: "Selection") -> str | None:
    """Why these settings and prompts do not continue that run."""
    if "shards" in earlier:
        return "it was merged from shards, and this job has no --shard"
    before, limit = earlier["settings"]["limit"], settings.limit
    may_differ = {"limit"} if limit is None or (before and limit > before) else set()
    if difference := setting_difference(earlier["settings"], settings.model_dump(), may_differ):
        return difference
    count = earlier["prompts"]["count"]
    has_grown = selection.total != count and count != before  # otherwise than by a larger --limit
    if has_grown or selection.digest(count) != earlier["prompts"]["digest"]:
        return "the content of the prompts, their template or their references has changed"
    return None
