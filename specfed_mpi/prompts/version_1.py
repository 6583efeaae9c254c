"""Rows as a run of format version 1 read them, so that it ends with the tokens it began with.

Such a run has passed that release's checks, and its digest guards against any other input.
"""

import json
import re
from typing import Any

from specfed_mpi.prompts.columns import MISSING, column, look_up
from specfed_mpi.prompts.files import Row, is_blank
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.settings import Settings

_NAMES = (
    "prompt", "messages", "question", "instruction", "input", "text", "body.messages", "body.prompt"
)  # fmt: skip
_FIELD = re.compile(r"\{([^{}\n]+)\}")


def _text(value: Any) -> str:
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value is MISSING else str(value)


def _message(item: Any) -> dict[str, Any]:
    content = look_up(item, "content")
    if isinstance(content, list):
        content = "".join(_text(look_up(part, "text")) for part in content)
    extras = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
    return extras | {"role": _text(look_up(item, "role")), "content": _text(content)}


def _reference(value: Any) -> str | list[str] | None:
    if isinstance(value, list):
        return [_text(item) for item in value if not is_blank(item)] or None
    return None if value is MISSING or is_blank(value) else _text(value)


class Version1Layout:
    unseen: frozenset[str] = frozenset()

    def __init__(self, settings: Settings, templates: list[str]) -> None:
        self._settings, self._template = settings, templates[0]
        self._first: Row | None = None

    def _first_has(self, names: Any) -> list[str]:
        return [name for name in names if self._first and column(self._first, name) is not MISSING]

    def prompt(self, index: int, row: Row, reference: Any = MISSING) -> Prompt:
        row = row._replace(value=row.stored or row.value)
        settings, self._first = self._settings, self._first or row
        names = set(_FIELD.findall(self._template))
        texts = {name: _text(column(row, name)) for name in self._first_has(names - {"prompt"})}
        messages = []
        if "prompt" in names:
            taken = {name.lower() for name in (*texts, settings.reference_field or "")}
            field = settings.field or next(
                (n for n in self._first_has(_NAMES) if n not in taken), ""
            )
            value = look_up(row.value, field) if field else row.value
            if isinstance(value, list):
                messages = list(map(_message, value))
                value = messages[-1]["content"] if messages else None
            texts["prompt"] = _text(value)
        text = _FIELD.sub(lambda match: texts.get(match[1], match[0]), self._template)
        identifier = column(
            row, settings.id_field or [*self._first_has(["id", "custom_id"]), ""][0]
        )
        return Prompt(
            index,
            [*messages[:-1], messages[-1] | {"content": text}] if messages else text,
            _reference(reference if settings.references else column(row, settings.reference_field)),
            None if identifier is MISSING else identifier,
            all(map(is_blank, texts.values())),
        )

    def refuse_unseen(self, last: Row) -> None:
        """A missing column changes the digest."""

    def notes(self) -> list[str]:
        return ["This run has format version 1, so it goes on by the rules that it began with."]
