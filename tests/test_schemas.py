"""Each keyword of JSON Schema is enforced in full or refused by name, and so is GBNF."""

import itertools
import json
import random
import re

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpi_jobs import ROOT

from specfed_mpi.errors import InputError
from specfed_mpi.grammars.guide import Guide
from specfed_mpi.grammars.lark import Lark, check
from specfed_mpi.grammars.lexicon import ByteLexicon

END = 255
LEXICON = ByteLexicon(range(END))
INTEGER, NUMBER, STRING, ARRAY, OBJECT = (
    {"type": name} for name in ("integer", "number", "string", "array", "object")
)
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
FEW_KEYS = OBJECT | {"patternProperties": {"^[ab]$": INTEGER}, "additionalProperties": False}
ENFORCED = [
    FEW_KEYS | {"minProperties": 1, "maxProperties": 2},
    FEW_KEYS | {"minProperties": 2, "required": ["a"]},
    OBJECT | {"properties": {"a": INTEGER, '"\n': INTEGER}, "additionalProperties": STRING},
    OBJECT | {"properties": {"minProperties": {"const": {"minProperties": 5}}}},
    {"oneOf": [INTEGER, STRING]},
    {"allOf": [INTEGER, {"minimum": 0.5}, {"maximum": 2.5}]},
    {"$defs": {"a": INTEGER | {"$anchor": "a"}}, "$ref": "#a", "multipleOf": 3},
    NUMBER | {"minimum": 0, "exclusiveMinimum": True, "maximum": 1} | DRAFT_4,
    NUMBER | {"exclusiveMinimum": -1.5, "exclusiveMaximum": -0.25},
    INTEGER | {"minimum": 2**53 - 2, "maximum": 2**53},
    {"enum": [10**18, 0.1, 1e-22, "größe\x7f", None, [True]]},
    STRING | {"pattern": "^a*$", "minLength": 2, "maxLength": 3},
    ARRAY | {"items": [INTEGER, STRING], "additionalItems": False, "minItems": 1} | DRAFT_4,
    ARRAY | {"prefixItems": [INTEGER], "items": STRING, "minItems": 2, "maxItems": 3},
    STRING | {"format": "ipv4"},
]
REFUSED = {
    "uniqueItems": True,
    "contains": INTEGER,
    "not": STRING,
    "if": STRING,
    "dependencies": {"a": ["b"]},
    "dependentRequired": {"a": ["b"]},
    "dependentSchemas": {"a": {"required": ["b"]}},
    "propertyNames": {"maxLength": 1},
    "unevaluatedProperties": False,
    "unevaluatedItems": False,
    "$dynamicRef": "#a",
    "oneOf": [INTEGER, NUMBER],
    "format": "shoe",
    "minProperties": 2,
    "const": {"id": [2**53 + 1]},
    "enum": [1e-30],
    "maximum": 2**63 - 1,
}


def guide_for(kind, source):
    lark = Lark()
    check(LEXICON, grammar := lark.finished(getattr(lark, kind)(source)))
    return Guide(LEXICON, grammar)


def random_value(guide, seed):
    """Prefers a few characters, so that values end soon and keys repeat."""
    draw, output = random.Random(seed), []
    while END not in output:
        bits = np.unpackbits(np.frombuffer(guide.mask(output), np.uint8), bitorder="little")
        allowed = bits.nonzero()[0].tolist()
        preferred = [symbol for symbol in allowed if symbol in b'\xff"}],a10']
        output.append(draw.choice(preferred if preferred and draw.random() < 0.8 else allowed))
    return json.loads(bytes(output[:-1]))


@pytest.mark.parametrize("schema", ENFORCED, ids=range(len(ENFORCED)))
def test_every_output_is_valid(schema):
    guide, kind = guide_for("json", schema), jsonschema.validators.validator_for(schema)
    validator = kind(schema, format_checker=kind.FORMAT_CHECKER)
    for seed in range(40):
        validator.validate(random_value(guide, seed))


@pytest.mark.parametrize("keyword", REFUSED)
def test_a_keyword_is_refused_by_name_at_any_depth(keyword):
    assert f"`{keyword}`" in (ROOT / "docs/constrained-output.md").read_text()
    schema = {keyword: REFUSED[keyword]}
    for outer in (schema, OBJECT | {"properties": {"enum": ARRAY | {"items": schema}}}):
        with pytest.raises(InputError, match=re.escape(keyword)):
            guide_for("json", outer)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "other.json"}, "other.json"),
        ({"pattern": "(?=a)"}, "look-around"),
        ({"patternProperties": {"a": INTEGER, "b": STRING}}, "not disjoint"),
        ({"properties": {"a": {}, "b": {}, "c": {}}, "maxProperties": 2}, "maxProperties"),
    ],
)
def test_other_refusals_name_their_cause(schema, cause):
    with pytest.raises(InputError, match=cause):
        guide_for("json", schema)


@given(st.integers(-(10**17), 10**17), st.integers(-30, 30))
def test_a_constant_is_written_exactly_or_refused(digits, exponent):
    number = digits if exponent % 3 == 0 else float(f"{digits}e{exponent}")
    try:
        guide = guide_for("json", {"const": number})
    except InputError:
        assert abs(digits) >= 10**15 or not -22 <= exponent <= 7
    else:
        assert type(number)(random_value(guide, 0)) == number


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= word "b"\nword ::= [ab]+', "[ab]+b"),
        ('# Two parts\nroot ::= first "bc" | ""\nfirst ::= "a" | "ab"', "(ab?bc)?"),
        ('root ::= "a" root "c" | "b"', "b|abc|aabcc"),
    ],
)
def test_gbnf_allows_the_texts_that_it_describes(grammar, pattern):
    guide = guide_for("grammar", grammar)
    for length in range(6):
        for text in map("".join, itertools.product("abc", repeat=length)):
            assert guide.forbids([*text.encode(), END]) != bool(re.fullmatch(pattern, text)), text


def test_a_schema_inside_a_grammar_is_held_to_the_same_rules():
    with pytest.raises(InputError, match="minProperties"):
        Lark().grammar('start: "x" rest\nrest: %json\n{"type": "object", "minProperties": 3}')
    assert Lark().grammar('start: "%json" rest\nrest: %json {"type": "object"}')
