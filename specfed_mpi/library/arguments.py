"""Checks a program's arguments, and turns them into plain data for rank 0."""

import json
import os
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from specfed_mpi.command_line import overridden, settings_from
from specfed_mpi.errors import InputError
from specfed_mpi.library.schemas import Models, is_model, schema_of
from specfed_mpi.library.sources import Source, as_data_frame, is_data_set, is_series
from specfed_mpi.prompts.row_settings import UNSUPPORTED, respelled
from specfed_mpi.settings import Settings, generation_settings, group_of

_OF_SCORING = {"choices_field", "teacher_top_k", "score_temperature"}
_OF_ONE_CALL = {"prompts", "dataset", "references", "out", "score", "with_members", *_OF_SCORING}
_OF_THE_JOB_ONLY = {"prompt", "shard"}
_PER_CALL = {name for name in Settings.model_fields if group_of(name) in ("prompts", "sampling")}
_PER_CALL = _PER_CALL - _OF_THE_JOB_ONLY | {"weights", "weighting", "router", "combine", "out"}
_PATHS = ("prompts", "references", "template_file", "router", "out")
_SCORED = "scored text"  # A pair's second half goes to this column.


class Call(NamedTuple):
    rows: list[Any] | None  # This is None if a setting names the rows' file or data set.
    given: dict[str, Any]
    # These two stay with the caller.
    source: Source
    models: Models


def _as_data(models: Models, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Decimal | UUID):  # A table from a database has these.
        return str(value)
    if is_model(value):
        return schema_of(value, models)
    for method in ("tolist", "model_dump", "isoformat"):  # arrays, OpenAI's messages, dates
        if hasattr(value, method):
            return getattr(value, method)()
    raise InputError(f"{value!r:.80} is not text, a number, a list or a dict.")


def _plain(value: Any, models: Models) -> Any:
    """As a JSON file would hold it, so that rank 0 needs none of the caller's classes."""
    text = json.dumps(value, default=partial(_as_data, models))
    return json.loads(text, parse_constant=lambda _: None)


def _keywords(keywords: dict[str, Any], models: Models) -> dict[str, Any]:
    for name in keywords.keys() & UNSUPPORTED:
        raise InputError(f"{name} is not supported.")
    values = json.loads(json.dumps(keywords, default=partial(_as_data, models)))
    if is_model(keywords.get("response_format")):  # OpenAI's client takes a model there.
        values["response_format"] = {"type": "json_schema", "schema": values["response_format"]}
    if values.get("draft", "") is None:
        values["draft"] = "none"
    return respelled(values.items(), "The call")


def for_ensemble(keywords: dict[str, Any], models: Models) -> dict[str, Any]:
    """Notes any pydantic model in `models`."""
    given = overridden({}, _keywords(keywords, models))
    for name in sorted(given.keys() & (_OF_ONE_CALL | _OF_THE_JOB_ONLY)):
        raise InputError(f"'{name}' belongs to {'a call' if name in _OF_ONE_CALL else 'the job'}.")
    settings_from(given)
    return given | {"router": _absolute(given["router"])} if given.get("router") else given


def _absolute(path: str) -> str:
    """The ranks stay in the folder where they started, and a notebook may have left it."""
    return str(Path(path).expanduser().absolute())


def _call(base: dict[str, Any], prompts: Any, keywords: dict[str, Any], extra: set[str]) -> Call:
    models: Models = {}
    values, rows = overridden({}, _keywords(keywords, models)), None
    for name in sorted(values.keys() - _PER_CALL - extra):
        advice = "this call does not take it" if name in _OF_ONE_CALL else "give it to Ensemble"
        raise InputError(f"'{name}' cannot be set here: {advice}.")
    if (prompts is None) != ("dataset" in values):
        raise InputError("Give either prompts or a dataset.")
    if isinstance(prompts, os.PathLike):
        values["prompts"] = os.fspath(prompts)
    elif is_series(prompts):
        rows, prompts = _plain(list(prompts), models), prompts.to_frame(prompts.name or "prompt")
    elif (frame := as_data_frame(prompts)) is not None:
        rows, prompts = _plain(frame.to_dict("records"), models), frame
    elif isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        prompts = prompts if is_data_set(prompts) else list(prompts)
        rows = _plain(list(prompts), models)
    elif prompts is not None:
        rows = _plain(prompts := [prompts], models)
    given = overridden(base, values)
    for name in (*_PATHS, *["dataset"] * os.path.exists(given.get("dataset") or "")):
        if value := given.get(name):
            given[name] = (
                list(map(_absolute, value)) if isinstance(value, list) else _absolute(value)
            )
    return Call(rows, given, Source(given=given) if rows is None else Source(prompts), models)


def for_generate(of_ensemble: dict[str, Any], prompts: Any, keywords: dict[str, Any]) -> Call:
    rows, given, source, models = _call(of_ensemble, prompts, keywords, {"with_members"})
    if rows and all(isinstance(row, dict) and {"role", "content"} <= row.keys() for row in rows):
        rows, source = [rows], Source()  # The rows are the messages of one conversation.
    settings = settings_from(given)
    if settings.with_members and not settings.out:
        raise InputError("with_members needs out, the folder that the members' runs go to.")
    return Call(rows, given, source, models)


def _paired(item: Any, number: int) -> Any:
    if isinstance(item, dict):
        return item
    pair = ["", item] if isinstance(item, str) else item
    if not isinstance(pair, list) or len(pair) != 2 or not isinstance(pair[1], str):
        raise InputError(f"Item {number} should be a text, or a pair of a prompt and a text.")
    return (pair[0] if isinstance(pair[0], dict) else {"prompt": pair[0]}) | {_SCORED: pair[1]}


def for_score(of_ensemble: dict[str, Any], items: Any, keywords: dict[str, Any]) -> Call:
    unused = {*generation_settings(), "protocol", "uplink_k", "uplink_dtype", "audit_k"}
    base = {name: value for name, value in of_ensemble.items() if name not in unused}
    if isinstance(items, tuple) and len(items) == 2 and isinstance(items[1], str):
        items = [items]  # one pair
    rows, given, source, models = _call(base, items, keywords, _OF_SCORING)
    if not given.get("choices_field"):
        given["score"] = True
        if rows and not all(isinstance(row, dict) for row in rows):
            rows = [_paired(item, number) for number, item in enumerate(rows)]
            given = overridden(given, {"reference_field": _SCORED})
    settings_from(given)
    return Call(rows, given, source, models)
