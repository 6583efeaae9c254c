"""Finds the number that a text gives as its answer."""

import re
from fractions import Fraction

# A minus sign counts unless it follows a digit or a letter. A comma must part groups of three.
_NUMBER = r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
_QUOTIENT = rf"(?>({_NUMBER})(?:/(\d+))?)"
# "#### 1. Add the apples" is a Markdown heading.
_HASHED = re.compile(rf"####[ *$]*{_QUOTIENT}(?![.):] +\S)")
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_LATEX_DECORATION = re.compile(r"\\(?:text|math)\w*|\\[$%!,]|[{}]")
_MOST_DIGITS = 100  # A model that loops can write more digits than Python converts.


def _value(top: str, bottom: str | None = None) -> Fraction | None:
    if len(top + (bottom or "")) > _MOST_DIGITS or not int(bottom or 1):
        return None
    return Fraction(re.sub("[$,]", "", top)) / int(bottom or 1)


def _boxed_value(box: str) -> Fraction | str | None:
    """A box with more than one number and its unit, such as a root, is compared as text."""
    plain = _LATEX_DECORATION.sub("", _LATEX_FRACTION.sub(r"\1/\2", box)).rpartition("=")[2]
    found = re.fullmatch(rf"[\s$]*{_QUOTIENT}[^\d\\]*", plain)
    return _value(*found.groups()) if found else "".join(box.split()) or None


def numeric_answer(text: str, is_cut: bool = False) -> Fraction | str | None:
    """Returns the marked answer, or else the last number of a text that came to its end."""
    text = text.replace("−", "-")
    if boxes := _BOXED.findall(text):
        return _boxed_value(boxes[-1])
    if marked := _HASHED.search(text):  # The first counts: a base model goes on to invent more.
        return _value(*marked.groups())
    numbers = [] if is_cut else re.findall(_NUMBER, text)
    return _value(numbers[-1]) if numbers else None
