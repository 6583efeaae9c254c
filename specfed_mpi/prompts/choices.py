"""A multiple-choice row's choices, and which of them its reference means."""

from string import ascii_uppercase
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.columns import MISSING, as_text, column, no_column
from specfed_mpi.prompts.conversations import decoded
from specfed_mpi.prompts.files import Row, is_blank


def read_choices(row: Row, name: str) -> dict[str, str]:
    """By label: the row's own, or else letters."""
    if (value := column(row, name)) is MISSING:
        raise no_column(row, f"there is no column '{name}'")
    value = decoded(value, f"the column '{name}'", row.place) if isinstance(value, str) else value
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC's layout
        texts, labels = value["text"], value.get("label")
    elif isinstance(value, dict):
        texts, labels = list(value.values()), list(value)
    else:
        texts, labels = value, None
    if not isinstance(texts, list) or not texts or any(t in (None, "") for t in texts):
        raise InputError(f"{row.place}: '{name}' should be a list of choices, with none empty.")
    if any(isinstance(text, list | dict) for text in texts):
        raise InputError(f"{row.place}: the choices in '{name}' should be text.")
    letters = (ascii_uppercase[n : n + 1] or f"#{n}" for n in range(len(texts)))
    labelled = dict(zip(map(as_text, labels or letters), map(as_text, texts), strict=False))
    if len(labelled) != len(texts):
        raise InputError(f"{row.place}: each choice in '{name}' needs a label of its own.")
    return labelled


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
