"""Finds a row's columns, and reads their values."""

import json
import re
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.files import Row, TypedDecimal, is_blank

MISSING: Any = object()


def _child(value: Any, name: str) -> Any:
    if isinstance(value, list) and re.fullmatch(r"-?\d+", name):
        return value[int(name)] if -len(value) <= int(name) < len(value) else MISSING
    if not isinstance(value, dict):
        return MISSING
    if name in value:
        return value[name]
    alike = [key for key in value if str(key).strip().lower() == name.lower()]
    return value[alike[0]] if len(alike) == 1 else MISSING


def dotted(name: str) -> str:
    return re.sub(r"""\[['"]?([^\[\]]*?)['"]?\]""", r".\1", name) if "[" in name else name


def look_up(value: Any, name: str) -> Any:
    """Finds a column by its name in any case, or by a path such as choices.0 or choices[0]."""
    found = _child(value, name)
    if found is MISSING:
        name = dotted(name)
    if found is MISSING and "." in name:
        head, rest = name.split(".", 1)
        return look_up(_child(value, head), rest)
    return found


def column(row: Row, name: str | None) -> Any:
    return look_up(row.value, name) if name and isinstance(row.value, dict) else MISSING


def column_names(value: Any) -> list[str]:
    names = []
    for name, inner in value.items() if isinstance(value, dict) else ():
        names += [f"{name}.{part}" for part in column_names(inner)] or [name]
    return names


def no_column(row: Row, problem: str) -> InputError:
    if not isinstance(row.value, dict):
        return InputError(f"{row.place}: {problem}, because the row has no columns.")
    return InputError(
        f"{row.place}: {problem}. The columns are: {', '.join(column_names(row.value))[:500]}. "
        "If these come from a title above the header, add --skip-lines."
    )


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(k)}: {_as_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    if isinstance(value, TypedDecimal):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def as_text(value: Any) -> str:
    if isinstance(value, list | dict | bool):
        return _as_json(value)
    return "" if value is None else str(value)


def as_reference(value: Any) -> str | list[str] | None:
    if value is MISSING or is_blank(value):
        return None
    if isinstance(value, list):
        return [as_text(item) for item in value if not is_blank(item)] or None
    return as_text(value)
