"""Reads a multiple-choice row's choices, and finds which of them are right."""

import re
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.columns import MISSING, as_text, column, no_column
from specfed_mpi.prompts.conversations import decoded
from specfed_mpi.prompts.files import Row, is_blank, with_numbers

_LIKE_A_LABEL = re.compile(r"(?:option|choice|answer)?[ _]?\(?(?:[a-z]|\d+)[.)]?", re.IGNORECASE)


class Choices(NamedTuple):
    by_label: dict[str, str]  # The labels are the row's, or else letters.
    marked: list[str] | None = None  # These are right, if the column itself marks choices.


def _mark(value: Any) -> float | None:
    """A mark is true or false, or a score from 0 to 1. Some files hold their numbers as text."""
    with suppress(TypeError, ValueError, OverflowError):
        return mark if 0 <= (mark := float(value)) <= 1 else None
    return None


def _are_marks(values: Any) -> bool:
    return isinstance(values, list) and None not in map(_mark, values)


def _has_choices_as_keys(mapping: dict[str, Any], place: str) -> bool:
    """Tells {"yes": 1, "no": 0} from {"A": 0.5, "B": 0.25}, whose values are the choices."""
    values = with_numbers(list(mapping.values()))
    if not all(_LIKE_A_LABEL.fullmatch(str(key)) for key in mapping):
        numbers = [value for value in values if isinstance(value, int | float)]
        if numbers and _are_marks(numbers) and not _are_marks(values):
            raise InputError(f"{place} gives only some of its choices a mark from 0 to 1.")
        return _are_marks(values)
    if not all(value in (0, 1) for value in values):
        return False
    if len(set(values)) == len(values):  # If a value were repeated, it could not be a choice.
        raise InputError(
            f"{place} is {as_text(mapping)}, whose keys could be the labels or the choices. "
            "Give the choices as a list, and the right one with --reference-field."
        )
    return True


def _parts(value: Any, place: str) -> tuple[Any, Any, Any]:
    """Returns the choices' texts, their labels and their marks. The last two may be None."""
    if not isinstance(value, dict):
        return value, None, None
    if isinstance(value.get("text"), list):  # This is ARC's layout.
        return value["text"], value.get("label"), None
    if isinstance(value.get("choices"), list) and _are_marks(value.get("labels")):
        # This is TruthfulQA's layout.
        return value["choices"], None, value["labels"]
    if value and _has_choices_as_keys(value, place):
        return list(value), None, list(value.values())
    return list(value.values()), list(value), None


def read_choices(row: Row, name: str) -> Choices:
    if (value := column(row, name)) is MISSING:
        raise no_column(row, f"there is no column '{name}'")
    value = decoded(value, f"the column '{name}'", row.place) if isinstance(value, str) else value
    texts, labels, marks = _parts(value, f"{row.place}: '{name}'")
    if not isinstance(texts, list) or not texts or any(t in (None, "") for t in texts):
        raise InputError(f"{row.place}: '{name}' should be a list of choices, with none empty.")
    if any(isinstance(text, list | dict) for text in texts):
        raise InputError(f"{row.place}: the choices in '{name}' should be text.")
    texts = list(map(as_text, texts))
    letters = [ascii_uppercase[n : n + 1] or f"#{n}" for n in range(len(texts))]
    names = list(map(as_text, labels or letters))
    if not len(set(names)) == len(names) == len(marks or texts) == len(texts):
        raise InputError(f"{row.place}: each choice in '{name}' needs a label of its own.")
    by_label = dict(zip(names, texts, strict=True))
    if not marks:
        return Choices(by_label)
    scores = dict(zip(texts, map(float, marks), strict=True))
    best = max(scores.values())
    return Choices(by_label, [text for text, score in scores.items() if 0 < score == best])


def right_choices(choices: Choices, reference: Any, place: str) -> str | list[str] | None:
    """Returns the choice that the reference names, or else those with the highest mark."""
    if meant := meant_choice(reference, choices.by_label, place):
        return meant
    marked = choices.marked or []
    return marked[0] if len(marked) == 1 else marked or None


def meant_choice(reference: Any, choices: dict[str, str], place: str) -> str | None:
    """A reference is a choice's text, its label, or its number from 0."""
    if reference is MISSING or is_blank(reference):
        return None
    key, texts = as_text(reference).strip(), list(choices.values())
    by_text = {text for text in texts if text.strip() == key}
    by_label = {text for label, text in choices.items() if label.lower() == key.lower()}
    by_number = set(texts[int(key) : int(key) + 1]) if key.isdecimal() and not by_label else set()
    # JSON tells the number 1 from the text "1". A table cannot.
    meant = by_label | by_number | (set() if type(reference) is int and by_number else by_text)
    if len(meant) != 1:
        problem = f"could mean {' or '.join(map(repr, sorted(meant)))}" if meant else "is no choice"
        raise InputError(
            f"{place}: the reference {key!r} {problem}. Give a choice's text, its letter, or its "
            "number from 0."
        )
    return meant.pop()
