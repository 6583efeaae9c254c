"""Finds the keywords of a JSON schema that llguidance would accept, but enforce only in part."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from specfed_mpi.errors import InputError

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LISTED_VALUES = ("const", "enum")
_HOLD_NO_SCHEMA = {*_LISTED_VALUES, "default", "examples"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
# llguidance reads a number as its digits times a power of ten, each in a 64-bit float.
_MOST_DIGITS, _MOST_EXPONENT = 2**53, 22


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """A `$ref` may point anywhere, so unknown keywords are searched too."""
    waiting = [schema]
    while waiting:
        if isinstance(node := waiting.pop(), list):
            waiting += node
        elif isinstance(node, dict):
            yield node
            for keyword, value in node.items():
                if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                    waiting += value.values()
                elif keyword not in _HOLD_NO_SCHEMA:
                    waiting.append(value)


def _numbers(value: Any) -> Iterator[int | float]:
    waiting = [value]
    while waiting:
        if isinstance(node := waiting.pop(), list | dict):
            waiting += node.values() if isinstance(node, dict) else node
        elif type(node) in (int, float):
            yield node


def _is_read_exactly(number: int | float) -> bool:
    decimal = Decimal(repr(number)).normalize()
    if not isinstance(exponent := decimal.as_tuple().exponent, int):  # It is NaN or infinite.
        return False
    return abs(exponent) <= _MOST_EXPONENT and abs(decimal.scaleb(-exponent)) <= _MOST_DIGITS


def refuse_partly_enforced(schema: Any) -> None:
    for rules in _subschemas(schema):
        least, required = rules.get("minProperties"), rules.get("required")
        named = len(set(map(str, required))) if isinstance(required, list) else 0
        if isinstance(least, int | float) and least > named + 1:
            raise InputError(
                f"The constraint cannot be enforced: minProperties is {least}, but a grammar "
                "cannot keep a key from repeating. List the keys in `required`."
            )
        for keyword in (*_BOUNDS, *_LISTED_VALUES):
            for number in _numbers(rules.get(keyword)):
                if not _is_read_exactly(number):
                    raise InputError(
                        f"The constraint cannot be enforced: {keyword} has {number!s:.40}, which "
                        "would be rounded. Use at most 15 digits, or a string."
                    )
