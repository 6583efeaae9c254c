"""Tells which of a tool's parameters are plain strings, and reads values that have no quotes."""

import ast
import json
from contextlib import suppress
from typing import Any

DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "nullable"}


def rules_of(schema: Any) -> dict[str, Any]:
    """Returns the keywords of a schema that restrict a value."""
    if not isinstance(schema, dict):
        return {"allOf": [schema]}
    return {k: v for k, v in schema.items() if k not in _ANNOTATIONS and k not in DEFINITIONS}


def is_any_string(schema: Any) -> bool:
    return rules_of(schema) == {"type": "string"}


def listed_strings(schema: Any) -> list[str]:
    rules = {"type": "string"} | rules_of(schema)
    if rules.keys() != {"type", "enum"} or rules["type"] != "string":
        return []
    listed = rules["enum"]
    return listed if isinstance(listed, list) and all(type(v) is str for v in listed) else []


def is_optional_string(schema: Any) -> bool:
    rules = rules_of(schema)
    if rules.keys() == {"anyOf"} and isinstance(rules["anyOf"], list):
        return list(map(rules_of, rules["anyOf"])) == [{"type": "string"}, {"type": "null"}]
    return rules == {"type": ["string", "null"]}


def is_bare_in_xml(schema: Any) -> bool:
    """Says whether a value is written as bare text in Qwen's XML, and not as JSON."""
    return is_any_string(schema) or is_optional_string(schema) or bool(listed_strings(schema))


def _json_or_python(text: str) -> Any:
    """Chat templates are Python programs, so some models have learnt Python's spelling."""
    with suppress(ValueError):
        return json.loads(text)
    if text in ("True", "False", "None") or text.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return ast.literal_eval(text)
    return text


def xml_value(text: str, schema: Any) -> Any:
    """Reads a parameter's text in Qwen's XML. `schema` is None if the tool does not list it."""
    if is_optional_string(schema) and text in ("null", "None"):
        return None
    if schema is None or is_bare_in_xml(schema):
        return text
    value = _json_or_python(text)
    # A free reply gives a string with further rules as bare text too, such as a postcode's digits.
    wants_string = rules_of(schema).get("type") == "string"
    return text if wants_string and not isinstance(value, str) else value
