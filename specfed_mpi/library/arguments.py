"""Checks a program's arguments, and turns them into plain data for rank 0."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from specfed_mpi.command_line import overridden, settings_from
from specfed_mpi.errors import InputError
from specfed_mpi.prompts.row_settings import UNSUPPORTED, respelled
from specfed_mpi.settings import Settings, group_of

_OF_ONE_CALL = {"prompts", "dataset", "references", "out"}
_OF_THE_JOB_ONLY = {"prompt", "shard"}
_PER_CALL = {name for name in Settings.model_fields if group_of(name) in ("prompts", "sampling")}
_PER_CALL = _PER_CALL - _OF_THE_JOB_ONLY | {"weights", "out"}
_PATHS = ("prompts", "references", "template_file", "out")


def _as_data(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("tolist", "model_dump", "isoformat"):  # arrays, OpenAI's messages, dates
        if hasattr(value, method):
            return getattr(value, method)()
    raise InputError(f"{value!r:.80} is not text, a number, a list or a dict.")


def _plain(value: Any) -> Any:
    """As a JSON file would hold it, so that rank 0 needs none of the caller's classes."""
    return json.loads(json.dumps(value, default=_as_data), parse_constant=lambda _: None)


def _keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    for name in keywords.keys() & UNSUPPORTED:
        raise InputError(f"{name} is not supported.")
    values = json.loads(json.dumps(keywords, default=_as_data))
    if values.get("draft", "") is None:
        values["draft"] = "none"
    return respelled(values.items(), "The call")


def for_ensemble(keywords: dict[str, Any]) -> dict[str, Any]:
    given = overridden({}, _keywords(keywords))
    for name in sorted(given.keys() & (_OF_ONE_CALL | _OF_THE_JOB_ONLY)):
        raise InputError(f"'{name}' belongs to {'a call' if name in _OF_ONE_CALL else 'the job'}.")
    settings_from(given)
    return given


def for_call(
    of_ensemble: dict[str, Any], prompts: Any, keywords: dict[str, Any]
) -> tuple[list[Any] | None, dict[str, Any]]:
    """The rows, unless a setting names their source; and all settings that were given."""
    own, rows = overridden({}, _keywords(keywords)), None
    for name in sorted(own.keys() - _PER_CALL):
        raise InputError(f"'{name}' cannot change from call to call. Give it to Ensemble.")
    if (prompts is None) != ("dataset" in own):
        raise InputError("Give either prompts or a dataset.")
    if isinstance(prompts, os.PathLike):
        own["prompts"] = os.fspath(prompts)
    elif hasattr(prompts, "to_dict") and hasattr(prompts, "columns"):  # a data frame
        rows = _plain(prompts.to_dict("records"))
    elif isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        rows = _plain(list(prompts))
    elif prompts is not None:
        rows = _plain([prompts])
    if rows and all(isinstance(row, dict) and {"role", "content"} <= row.keys() for row in rows):
        rows = [rows]  # one conversation
    given = overridden(of_ensemble, own)
    # The ranks stay in the folder where they started, and a notebook may have left it.
    for name in (*_PATHS, *["dataset"] * os.path.exists(given.get("dataset") or "")):
        if given.get(name):
            given[name] = str(Path(given[name]).expanduser().absolute())
    settings_from(given)
    return rows, given
