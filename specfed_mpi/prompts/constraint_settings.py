"""Reads the ways in which OpenAI's and vLLM's requests ask for constrained output and calls."""

import json
from collections.abc import Iterator
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.files import with_numbers
from specfed_mpi.settings import TOOL_CHOICES

_ANY_OBJECT = {"type": "object"}
_OF_VLLM = {"json": "json_schema", "regex": "regex", "choice": "one_of", "grammar": "grammar"}
OTHER_NAMES = {"response_format", "structured_outputs", *(f"guided_{name}" for name in _OF_VLLM)}


def _object(key: str, value: Any, place: str) -> dict[str, Any]:
    """A table's cell holds an object as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else with_numbers(value)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{place} sets {key} to something other than a JSON object.")
    return {name: inner for name, inner in value.items() if inner is not None}


def _response_format(value: dict[str, Any], place: str) -> Iterator[tuple[str, Any]]:
    kind, described = value.get("type"), value.get("json_schema", value)
    schema = described.get("schema") if isinstance(described, dict) else None
    if kind == "text":
        yield "json_schema", None
    elif kind in ("json_schema", "json_object") and schema is not None:
        yield "json_schema", schema
    elif kind == "json_object":
        yield "json_schema", _ANY_OBJECT
    else:
        raise InputError(
            f"{place} sets a response_format that is not supported. Its type should be text, "
            "json_object, or json_schema with the schema in json_schema.schema."
        )


def _tool_choice(value: Any, place: str) -> Any:
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        word = value.strip().lower()
        word = "required" if word == "any" else word  # Mistral's API has this name for it.
        return word if word in TOOL_CHOICES else value
    choice = _object("tool_choice", value, place)
    function = choice.get("function", choice)
    name = function.get("name") if isinstance(function, dict) else None
    if choice.get("type", "function") != "function" or not isinstance(name, str):
        raise InputError(f"{place} sets tool_choice to an object that names no function.")
    if name.lower() in TOOL_CHOICES:
        raise InputError(f"{place} names the tool '{name}' in tool_choice. Rename the tool.")
    return name


def under_our_names(key: str, value: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Yields the settings that a key stands for. Most keys stand for themselves."""
    if value is None:
        yield from [] if key in (*OTHER_NAMES, "tool_choice") else [(key, value)]
    elif key == "response_format":
        yield from _response_format(_object(key, value, place), place)
    elif key == "structured_outputs":
        for name, inner in _object(key, value, place).items():
            if name in _OF_VLLM:
                yield _OF_VLLM[name], inner
            elif name == "json_object" and inner:
                yield "json_schema", _ANY_OBJECT
            elif inner is not False:
                raise InputError(f"{place} sets {key}.{name}, which is not supported. Remove it.")
    elif key in OTHER_NAMES:
        yield _OF_VLLM[key.removeprefix("guided_")], value
    else:
        yield key, _tool_choice(value, place) if key == "tool_choice" else value
