"""Constrained output on llguidance. docs/constrained-output.md has the definition."""

# A line that matches one of these shows the syntax of a grammar.
LARK_START = r"^\s*[?!]?start\s*:(?!:)"
GBNF_ROOT = r"^\s*root\s*::="
