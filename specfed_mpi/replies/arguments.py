"""Turns a tool's JSON schema into a grammar for its arguments, in each family's syntax.

Two families write strings without JSON's quotes. Where such a string could not be held to its
schema, the value is written as JSON, which the parser reads too.
"""

import json
import re
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.grammars.lark import Lark, either, literal
from specfed_mpi.replies.values import (
    DEFINITIONS,
    is_any_string,
    is_bare_in_xml,
    is_optional_string,
    listed_strings,
    rules_of,
)

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_GEMMA_QUOTE = '<|"|>'
_GEMMA_CHARACTER = r"[^\x01\x02]"  # transformers' parser keeps these two for itself.


def _obstacle(schema: Any) -> str | None:
    """Names a keyword that keeps an object from being written property by property."""
    rules = rules_of(schema)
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
            schema = {key: self._schema[key] for key in DEFINITIONS if key in self._schema} | schema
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
            if listed := listed_strings(schema):
                value = either(literal(text + end) for text in listed)
            elif is_bare_in_xml(schema):
                value = f"{self._lark.text_through('</parameter>')} {literal(chr(10))}"
            elif rules_of(schema) == {"type": "boolean"}:
                value = f"/[tT]rue|[fF]alse/ {literal(end)}"
            else:
                value = f"{self._as_json(schema)} {literal(end)}"
            start = literal(f"<parameter={name}>\n")
            parts.append(f"({start} {value}){'?' * (name not in self._schema.get('required', []))}")
        return " ".join(parts)

    def gemma(self) -> str:
        return self._gemma_object(self._schema) or self.json()

    def _gemma_value(self, schema: Any) -> str:
        rules, quote = rules_of(schema), _GEMMA_QUOTE
        if listed := listed_strings(schema):
            return either(literal(quote + text + quote) for text in listed)
        if is_any_string(schema) or is_optional_string(schema):
            text = f"{literal(quote)} {self._lark.text_through(quote, _GEMMA_CHARACTER)}"
            return text if is_any_string(schema) else either([text, '"null"'])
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
