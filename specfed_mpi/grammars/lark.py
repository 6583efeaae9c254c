"""Writes constraints in llguidance's dialect of Lark, and checks the result."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from llguidance import regex_to_lark

from specfed_mpi.errors import InputError
from specfed_mpi.grammars import GBNF_ROOT, LARK_START
from specfed_mpi.grammars.lexicon import Lexicon
from specfed_mpi.grammars.schemas import refuse_partly_enforced
from specfed_mpi.grammars.trial import MOST_SECONDS, is_safe_to_compile, lark_from_gbnf

MAX_GRAMMAR_BYTES = 2**18
_LONGEST_REASON = 400
_TOO_COSTLY = f"The constraint is nested too deeply, or takes over {MOST_SECONDS} s to compile."
# JSON is spaced as Python's json.dumps does it. Keys and punctuation are then forced text.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_WHOLE_SCHEMA = {"lenient": False, "coerce_one_of": False}
_JSON_BLOCK = re.compile(r"%json\s*")
# llguidance accepts this option of a rule, and leaves it to the sampler.
_RULE_TEMPERATURE = re.compile(r"^[ \t]*[?!]?[\w-]+ *\[[^]\n]{0,200}\btemperature *=", re.M)


def _check_size(grammar: str) -> None:
    if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
        raise InputError(
            f"The constraint takes {size:,} bytes, and the limit is {MAX_GRAMMAR_BYTES:,}."
        )


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def matching(regex: str) -> str:
    return f"/{regex_to_lark(regex)}/"


def symbols(ids: Iterable[int]) -> str:
    return " ".join(f"<[{id_}]>" for id_ in ids)


class Lark:
    """Collects the rules of one grammar. Each method returns an expression that uses them."""

    def __init__(self) -> None:
        self._rules: dict[str, str] = {}  # Each rule's text gives its name.
        self._nested: dict[str, dict[str, Any]] = {}

    def rule(self, expression: str, options: str = "") -> str:
        return self._rules.setdefault(f"{options}: {expression}", f"rule{len(self._rules)}")

    def mark(self, text: str) -> str:
        """Matches a text, and takes precedence over anything longer that starts with it."""
        return self.rule(literal(text), "[lazy]")

    def text_through(self, mark: str, character: str = "(?s:.)") -> str:
        """Matches any text up to the first `mark`, and the mark."""
        return self.rule(f"/{character}*/ {literal(mark)}", "[lazy]")

    def _nest(self, kind: str, source: Any) -> str:
        new = {"name": f"nested{len(self._nested)}", kind: source}
        return f"@{self._nested.setdefault(repr(source), new)['name']}"

    def json(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            schema = {"allOf": [schema]}
        refuse_partly_enforced(schema)
        options = schema.get("x-guidance")
        options = (options if isinstance(options, dict) else _SPACING) | _WHOLE_SCHEMA
        return self._nest("json_schema", schema | {"x-guidance": options})

    def grammar(self, source: str) -> str:
        """Takes a user's grammar in Lark or in llama.cpp's GBNF."""
        _check_size(source)
        if re.search(LARK_START, source, re.M):
            if _RULE_TEMPERATURE.search(source):
                raise InputError("The constraint cannot be enforced: a rule sets a temperature.")
            for block in _JSON_BLOCK.finditer(source):
                # llguidance reports a block that is malformed or nested too deeply.
                with suppress(json.JSONDecodeError, RecursionError):
                    refuse_partly_enforced(json.JSONDecoder().raw_decode(source, block.end())[0])
            return self._nest("lark_grammar", source)
        if not re.search(GBNF_ROOT, source, re.M):
            raise InputError(
                "The grammar is neither Lark nor GBNF: no rule is named start or root."
            )
        try:
            converted = lark_from_gbnf(source)
        except ValueError as error:
            raise InputError(f"The GBNF is malformed: {short_reason(str(error))}") from None
        if converted is None:
            raise InputError(_TOO_COSTLY)
        return self._nest("lark_grammar", converted)

    def finished(self, start: str) -> str:
        """Returns the plain text from which each rank compiles the grammar.

        With `no_forcing`, a mask allows every split of forced text into tokens. So it depends only
        on the vocabulary, and not on how one worker's tokenizer splits text.
        """
        rules = (name + text for text, name in self._rules.items())
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}", *rules]
        grammars = [{"lark_grammar": "\n".join(lines)}, *self._nested.values()]
        return json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))


def short_reason(error: str) -> str:
    """llguidance's errors go on to list our rules, which the user never wrote."""
    reason = re.split(r"\n *\d+ \||<non-verbose/>", error)[0]
    if reason.startswith("NoExtensionBias"):
        return "it allows no text."
    reason = re.sub(r"Enable 'coerce_one_of'.*? anyOf", "Try anyOf", reason)
    return " ".join(reason.split())[:_LONGEST_REASON]


def check(lexicon: Lexicon, grammar: str) -> None:
    """Refuses a grammar that llguidance cannot enforce in full."""
    _check_size(grammar)
    if not is_safe_to_compile(grammar, int(lexicon.ids[-1]) + 1):
        raise InputError(_TOO_COSTLY)
    matcher = lexicon.matcher(grammar)
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    if matcher.consume_token(int(bits.argmax())):
        matcher.rollback(1)  # Guesses need this, and some of Lark's options do not allow it.
    if problem := matcher.get_error() or next(iter(matcher.get_grammar_warnings()), ""):
        raise InputError(f"The constraint cannot be enforced: {short_reason(problem)}")
