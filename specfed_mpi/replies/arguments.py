"""Turns a tool's JSON schema into a grammar for its arguments, in each family's syntax.

Two families write strings without JSON's quotes. Where such a string could not be held to its
schema, the value is written as JSON, which the parser reads too.
"""

import json
import re
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.grammars.lark import Lark, either, literal

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "nullable"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_GEMMA_QUOTE = '<|"|>'


def _rules(schema: Any) -> dict[str, Any]:
    """Returns the keywords of a schema that restrict a value."""
    if not isinstance(schema, dict):
        return {"allOf": [schema]}
    return {k: v for k, v in schema.items() if k not in _ANNOTATIONS and k not in _DEFINITIONS}


def _is_any_string(schema: Any) -> bool:
    return _rules(schema) == {"type": "string"}


def _listed_strings(schema: Any) -> list[str]:
    rules = {"type": "string"} | _rules(schema)
    if rules.keys() != {"type", "enum"} or rules["type"] != "string":
        return []
    listed = rules["enum"]
    return listed if isinstance(listed, list) and all(type(v) is str for v in listed) else []


def _is_optional_string(schema: Any) -> bool:
    rules = _rules(schema)
    if rules.keys() == {"anyOf"} and isinstance(rules["anyOf"], list):
        return list(map(_rules, rules["anyOf"])) == [{"type": "string"}, {"type": "null"}]
    return rules == {"type": ["string", "null"]}


def is_bare_in_xml(schema: Any) -> bool:
    """Says whether a value is written as bare text in Qwen's XML, and not as JSON."""
    return _is_any_string(schema) or _is_optional_string(schema) or bool(_listed_strings(schema))


def _obstacle(schema: Any) -> str | None:
    """Names a keyword that keeps an object from being written property by property."""
    rules = _rules(schema)
    if other := sorted(rules.keys() - _OBJECT_KEYWORDS):
        return other[0]
    properties, required = rules.get("properties", {}), rules.get("required", [])
    if rules.get("type") != "object" or not isinstance(properties, dict):
        return "type"
    if not isinstance(required, list) or not all(str(name) in properties for name in required):
        return "required"
    # A property's schema is compiled apart, with only the definitions beside it.
    return (
        "$ref" if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema)) else None
    )


class Arguments:
    """Each public method returns an expression for the arguments of one tool."""

    def __init__(self, lark: Lark, parameters: dict[str, Any]) -> None:
        self._lark = lark
        self._schema: dict[str, Any] = {"type": "object"} | parameters
        if not _obstacle(self._schema) and ("properties" in parameters or not parameters):
            self._schema.setdefault("additionalProperties", False)  # A function takes no others.

    def _as_json(self, schema: Any) -> str:
        if isinstance(schema, dict) and '"$ref"' in json.dumps(schema):
            schema = {
                key: self._schema[key] for key in _DEFINITIONS if key in self._schema
            } | schema
        return self._lark.json(schema)

    def json(self) -> str:
        return self._lark.json(self._schema)

    def xml(self) -> str:
        if keyword := _obstacle(self._schema):
            raise InputError(
                f"A tool's parameters use '{keyword}' in a way that cannot be enforced in Qwen's "
                "XML format."
            )
        parts, end = [], "\n</parameter>\n"
        for name, schema in self._schema.get("properties", {}).items():
            if listed := _listed_strings(schema):
                value = either(literal(text + end) for text in listed)
            elif is_bare_in_xml(schema):
                value = f"{self._lark.text_through('</parameter>')} {literal(chr(10))}"
            else:
                value = f"{self._as_json(schema)} {literal(end)}"
            start = literal(f"<parameter={name}>\n")
            parts.append(f"({start} {value}){'?' * (name not in self._schema.get('required', []))}")
        return " ".join(parts)

    def gemma(self) -> str:
        return self._gemma_object(self._schema) or self.json()

    def _gemma_value(self, schema: Any) -> str:
        rules, quote = _rules(schema), _GEMMA_QUOTE
        if listed := _listed_strings(schema):
            return either(literal(quote + text + quote) for text in listed)
        if _is_any_string(schema) or _is_optional_string(schema):
            text = f"{literal(quote)} {self._lark.text_through(quote)}"
            return text if _is_any_string(schema) else either([text, '"null"'])
        if rules.keys() == {"type", "items"} and rules["type"] == "array":
            item = self._lark.rule(self._gemma_value(rules["items"]))
            return f'"[" ({item} ("," {item})*)? "]"'
        return self._gemma_object(schema) or self._as_json(schema)

    def _gemma_object(self, schema: Any) -> str | None:
        if _obstacle(schema) or schema.get("additionalProperties", "properties" not in schema):
            return None
        properties = schema.get("properties", {})
        if not all(re.fullmatch(r"\w+", name) for name in properties):
            return None
        # `rest` has the later properties after a comma, and `first` has them with none before.
        first = rest = '""'
        for name in sorted(properties, key=str.lower, reverse=True):  # The template sorts them.
            pair = self._lark.rule(f"{literal(name + ':')} {self._gemma_value(properties[name])}")
            is_optional = name not in schema.get("required", [])
            first = self._lark.rule(f"{pair} {rest}" + f" | {first}" * is_optional)
            rest = self._lark.rule(f'("," {pair}){"?" * is_optional} {rest}')
        return f'"{{" {first} "}}"'
