"""Reads run.json, which describes a run, and compares another attempt or shard with it."""

import json
from pathlib import Path
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.records.schema import FORMAT_VERSION
from specfed_mpi.settings import EXACT_SPEED_SETTINGS, SPEED_SETTINGS, Settings, flag

FILE_NAME = "run.json"
Manifest = dict[str, Any]
# Format version 1 had none of these settings. These values describe what its runs did.
_ABSENT_IN_VERSION_1 = {"heal": "off", "row_settings": "off", "unit": "token"}


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / FILE_NAME
    if not path.exists():
        return None
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError:
        manifest = None
    return checked(manifest, path)


def checked(manifest: Any, path: Path) -> Manifest:
    """Returns the manifest, and fills in what an earlier release did not record."""
    if not isinstance(manifest, dict) or not {"format_version", "settings"} <= manifest.keys():
        raise InputError(f"{path} was not written by specfed_mpi, or is damaged.")
    if manifest["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {manifest['format_version']}, and this release reads "
            f"up to version {FORMAT_VERSION}. Upgrade specfed_mpi."
        )
    defaults = Settings().model_dump() | (
        _ABSENT_IN_VERSION_1 if manifest["format_version"] == 1 else {}
    )
    settings = defaults | manifest["settings"]
    absent = {"first_index": 0, "has_requests": 0, "unit": "token", "documents": [], "routers": {}}
    return {**absent, **manifest, "settings": settings}


def setting_difference(earlier: Manifest, new: dict[str, Any], ignore: set[str]) -> str | None:
    """Names the first setting that differs from the earlier run's and could change the output."""
    old = earlier["settings"]
    ignore = ignore | {"out", "unit"}  # `model_difference` compares the unit that was chosen.
    if earlier["format_version"] == 1:
        ignore |= _ABSENT_IN_VERSION_1.keys()
    free = SPEED_SETTINGS | (EXACT_SPEED_SETTINGS if old["protocol"] == "exact" else set())

    def comparable(settings: dict[str, Any], name: str) -> Any:
        """A model's revision is compared once it has been found."""
        value = settings.get(name)
        if name == "workers":
            return [model.partition("@")[0] for model in settings[name]]
        return settings[name].partition("@")[0] if name == "draft" else value

    for name in ("protocol", *old, *new):
        if name not in free | ignore and comparable(old, name) != comparable(new, name):
            return f"{flag(name)} was {old.get(name)!r} and is now {new.get(name)!r}"
    return None


def with_absent_sites(new: Manifest, old: Manifest) -> Manifest:
    """Keeps the record of each site that took part in an earlier attempt, and is now absent."""
    workers, documents = list(new["workers"]), _documents(new)
    for number, record in enumerate(workers):
        if record["revision"] is None:
            workers[number], documents[number] = old["workers"][number], _documents(old)[number]
    return new | {"workers": workers, "documents": documents if any(documents) else []}


def _documents(manifest: Manifest) -> list[Any]:
    return list(manifest["documents"]) or [None] * len(manifest["workers"])


def model_difference(old: Manifest, new: Manifest) -> str | None:
    if old["unit"] != new["unit"]:
        return f"--unit was {old['unit']} and is now {new['unit']}"
    # A site that has been absent from either run has no revision there.
    pairs = enumerate(zip(old["workers"], new["workers"], strict=True))
    known = [w for w, pair in pairs if all(one["revision"] is not None for one in pair)]
    models = [("worker", old["workers"][w], new["workers"][w]) for w in known]
    if old["settings"]["protocol"] != "exact" and old["draft"]:
        models.append(("draft", old["draft"], new["draft"]))
    for role, before, now in models:
        for aspect in ("revision", "arithmetic"):
            if before[aspect] != now[aspect]:
                return (
                    f"the {aspect} of the {role} {before['name']} was {before[aspect]} "
                    f"and is now {now[aspect]}"
                )
    for path in old["routers"].keys() & new["routers"].keys():
        if old["routers"][path] != new["routers"][path]:
            return f"the router {path} has changed"
    settings, before, now = new["settings"], _documents(old), _documents(new)
    paths = settings["documents"] or ["none"] * len(now)
    names = [
        f"of {settings['workers'][w]}" if path == "none" else path for w, path in enumerate(paths)
    ]
    if changed := [names[worker] for worker in known if before[worker] != now[worker]]:
        return f"the documents {', '.join(changed)} have changed"
    return "the protocol's file has changed" if old["scheme"] != new["scheme"] else None
