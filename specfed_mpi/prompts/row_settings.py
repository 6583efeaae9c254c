"""Reads the settings that a row or a call carries. Each is applied, or refused by name."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError, create_model

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.constraint_settings import OTHER_NAMES, under_our_names
from specfed_mpi.prompts.files import JSON, TypedDecimal, is_blank, with_numbers
from specfed_mpi.settings import (
    CONSTRAINTS,
    REQUEST_SETTINGS,
    SPELLINGS,
    Settings,
    first_problem,
    normalised,
)

# A row's object with one of these names holds nothing but settings.
_HOLDERS = {
    "body", "extra_body", "sampling_params", "generation_config", "generation_kwargs", "gen_kwargs"
}  # fmt: skip
_NO_EFFECT = {
    "model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "prediction",
    "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "request_id", "priority",
    "use_cache", "pad_token_id", "cache_prompt", "cache_salt", "keep_alive",
}  # fmt: skip
# These are settings of other engines, with the values at which they ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "modalities": (["text"],), "do_sample": (True,), "echo": (False,), "ignore_eos": (False,),
    "include_stop_str_in_output": (False,), "use_beam_search": (False,), "best_of": (1,),
    "num_beams": (1,), "num_return_sequences": (1,), "length_penalty": (1,), "typical_p": (1,),
    "min_tokens": (0,), "min_new_tokens": (0,), "no_repeat_ngram_size": (0,),
    "function_call": ("none", "auto"), "repeat_penalty": (1,),
    **dict.fromkeys([
        "stop_token_ids", "stop_sequences", "stop_strings", "max_output_tokens", "max_gen_toks",
        "bad_words", "allowed_token_ids", "prompt_logprobs", "reasoning_effort", "functions",
        "truncate_prompt_tokens", "chat_template", "enable_thinking", "num_predict",
    ], ()),
}  # fmt: skip
# `_translate` gives these values a meaning in our settings.
_TRANSLATED = {"do_sample": False}
_KNOWN = {*REQUEST_SETTINGS, *SPELLINGS, *OTHER_NAMES, *UNSUPPORTED}
_ALSO_DATA = {
    "n", "samples", "seed", "stop", "weights", "tools", "functions", "combine", "router",
    "weighting", *CONSTRAINTS,
}  # fmt: skip
_TURN_KEYS = {"continue_final_message", "add_generation_prompt"}
SETTING_COLUMNS = _KNOWN | _HOLDERS | _TURN_KEYS
_WHOLE_NUMBERS = {"top_k", "seed", "max_new_tokens", "samples", "logprobs"}
_FRACTIONS = {
    "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
}  # fmt: skip
_TYPED_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SEEDS = 2**63

_fields: dict[str, Any] = {
    name: (Settings.model_fields[name].annotation, Settings.model_fields[name])
    for name in REQUEST_SETTINGS
}
_RowModel = create_model("_RowModel", __config__=Settings.model_config, **_fields)


def setting_name(column: Any) -> str:
    """A spreadsheet's header may say Max Tokens."""
    return str(column).strip().lower().replace(" ", "_").replace("-", "_")


def _number(name: str, text: str, place: str) -> Any:
    """Reads a table's cell, which may have a decimal comma. Other text is returned as it is."""
    if not _TYPED_NUMBER.fullmatch(typed := text.strip().replace("\N{MINUS SIGN}", "-")):
        return text
    is_cell = not isinstance(text, TypedDecimal)
    if is_cell and name in _WHOLE_NUMBERS and _MAYBE_THOUSANDS.fullmatch(typed):
        raise InputError(
            f"{place} sets {name} to {typed}, which could mean a fraction or thousands. "
            "Write only digits."
        )
    with suppress(ValueError):
        return int(typed)  # A float would round a large seed.
    return float(typed.replace(",", "."))


def _from_cell(value: Any) -> Any:
    """Returns the JSON value that a table's cell spells, such as FALSE, or else the value."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value.lower())
    return with_numbers(value)


def _as_meant(name: str, value: Any, place: str) -> Any:
    """Undoes what tables and other engines' conventions do to a value."""
    if name in ("stop", "weights") and isinstance(value, str):
        with suppress(ValueError):
            listed = json.loads(value)  # A table's cell holds a list as JSON.
            if isinstance(listed, list) and (name == "weights" or set(map(type, listed)) == {str}):
                return listed
        return [value]
    if name == "one_of" and isinstance(value, str):
        with suppress(ValueError):
            return JSON.decode(value)
    if name in ("chat_template_kwargs", "tools", "json_schema"):
        return with_numbers(value)
    if name == "parallel_tool_calls" and isinstance(is_on := _from_cell(value), bool):
        return "on" if is_on else "off"
    if isinstance(value, str) and (name in _WHOLE_NUMBERS or name in _FRACTIONS):
        value = _number(name, value, place)
    return 0 if name == "top_k" and value == -1 else value


def respelled(pairs: Iterable[tuple[str, Any]], place: str) -> dict[str, Any]:
    """Returns the values under our names.

    In OpenAI's chat format `logprobs` is a switch, and `top_logprobs` is the count.
    """
    values: dict[str, Any] = {}
    for key, value in (ours for pair in pairs for ours in under_our_names(*pair, place)):
        name = SPELLINGS.get(key, key)
        if key == "logprobs" and str(value).lower() in ("true", "false"):
            name, value = "logprobs switch", str(value).lower() == "true"
        value = _as_meant(name, value, place)
        if values.setdefault(name, value) != value:
            both = f"{values[name]!r:.200} and {value!r:.200}"
            raise InputError(f"{place} sets {name} twice, to {both}.")
    if (is_on := values.pop("logprobs switch", None)) is not None:
        values["logprobs"] = values.get("logprobs", 0) if is_on else None
    return values


def _pairs(
    holder: dict[str, Any], path: str, used: set[str], place: str
) -> Iterator[tuple[str, Any]]:
    """`path` leads to `holder`. It is empty at the top of the row, where unknown keys are data."""
    for spelling, value in holder.items():
        name, key = str(spelling).strip().lower(), setting_name(spelling)
        # pandas writes NaN for what is missing, and white space can be a stop string.
        is_absent = value in (None, "", [], {}, "NaN") or (key != "stop" and is_blank(value))
        is_absent &= not (key in ("json_schema", "guided_json") and value == {})  # It is any JSON.
        is_used = path + name in used or (path and any(u.startswith(f"{path}{key}.") for u in used))
        if is_used or is_absent or (path and key in _NO_EFFECT):
            continue
        if key in _HOLDERS and isinstance(value, dict):
            yield from _pairs(value, f"{path}{key}.", used, place)
        elif key in REQUEST_SETTINGS or key in SPELLINGS or key in OTHER_NAMES:
            yield key, value
        elif key in _TURN_KEYS or (key in _TRANSLATED and _from_cell(value) == _TRANSLATED[key]):
            yield key, _from_cell(value)
        elif key in UNSUPPORTED or path:
            if _from_cell(value) not in UNSUPPORTED.get(key, ()):
                raise InputError(f"{place} sets {path}{key}, which is not supported. Remove it.")
        elif isinstance(value, dict) and key not in ("meta", "metadata"):
            for inner in sorted((value.keys() & _KNOWN) - _ALSO_DATA):
                if f"{name}.{inner}" not in used:
                    raise InputError(f"{place} sets {name}.{inner}. Move it to the top of the row.")


def _translate(values: dict[str, Any], settings: Settings, place: str) -> None:
    """Rewrites, in place, what other engines' requests say in other ways."""
    for name in ("seed", "max_new_tokens"):
        if values.get(name) == -1:  # This is llama.cpp's way to leave a setting out.
            del values[name]
    if type(values.get("seed")) is int:  # OpenAI's seeds may be negative.
        values["seed"] %= _SEEDS
    if values.pop("do_sample", None) is not None:
        values["temperature"] = 0
    has_tools = bool(values.get("tools", settings.tools))
    if values.get("tool_choice") == "none":  # A model calls no tool that it cannot see.
        values |= {"tool_choice": "auto"} | ({"tools": []} if has_tools else {})
        has_tools = False
    if not has_tools:
        values.pop("parallel_tool_calls", None)
    if len(given := [name for name in CONSTRAINTS if values.get(name) is not None]) > 1:
        raise InputError(f"{place} sets both {given[0]} and {given[1]}. Keep one.")
    if values.keys() & CONSTRAINTS:  # A row's constraint replaces the run's, of whichever kind.
        values |= {name: None for name in CONSTRAINTS if name not in given}
    for name in values.keys() & {"tool_choice", "parallel_tool_calls", *CONSTRAINTS}:
        if values[name] == getattr(settings, name):
            del values[name]


def row_settings(
    row: dict[str, Any], used: set[str], place: str, settings: Settings, has_prefill: bool
) -> dict[str, Any]:
    """`used` names the columns that make up the prompt or go with it, and so are no settings."""
    try:
        values = respelled(_pairs(row, "", used, place), place)
        for key, implied in zip(sorted(_TURN_KEYS), (not has_prefill, has_prefill), strict=True):
            if values.pop(key, implied) != implied:
                raise InputError(
                    f"{place} sets {key} against its messages. A last message from the assistant "
                    "is continued, and any other is answered."
                )
        _translate(values, settings, place)
        if not values:
            return {}
        try:
            values = _RowModel(**values).model_dump(exclude_unset=True)
        except ValidationError as error:
            raise InputError("{} sets {} to {}".format(place, *first_problem(error))) from None
        if {"weights", "router"} <= values.keys():
            raise InputError(f"{place} sets both weights and a router.")
        is_routed = "weights" not in values and values.get("router", settings.router)
        if values.keys() & {"weights", "combine"}:
            weights, combine = (values.get(n, getattr(settings, n)) for n in ("weights", "combine"))
            values["weights"] = normalised(
                weights, len(settings.workers), combine, f"{place}: weights"
            )
            if is_routed:
                del values["weights"]
            if combine == "product" and not settings.is_exact:
                raise InputError(f"{place} asks for a product, which needs --protocol exact.")
    except InputError as error:
        if "body" in row:  # This is a request to OpenAI's API, which holds no mere data.
            raise
        raise InputError(f"{error} If it is only data, add --row-settings off.") from None
    return dict(values)
