"""Turns a row into a prompt: finds its columns and fills the template."""

import json
import re
from dataclasses import dataclass
from typing import Any

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.files import Row, is_blank
from specfed_mpi.settings import Settings

MISSING: Any = object()
_PROMPT_NAMES = (
    "prompt", "messages", "question", "instruction", "input", "text",
    "body.messages", "body.prompt",
)  # fmt: skip
_SAMPLING_KEYS = {
    "temperature", "top_p", "top_k", "min_p", "max_tokens", "max_completion_tokens", "n", "stop",
    "seed", "logit_bias", "frequency_penalty", "presence_penalty", "response_format", "tools",
}  # fmt: skip
_PLACEHOLDER = re.compile(r"\{([^{}\n]+)\}")


@dataclass
class Prompt:
    index: int
    content: str | list[dict[str, Any]]  # after the template
    reference: Any = None
    id: Any = None
    is_empty: bool = False

    def messages(self, system: str | None) -> list[dict[str, Any]]:
        content = self.content
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return [{"role": "system", "content": system}, *turns] if system else turns


def _child(value: Any, name: str) -> Any:
    if isinstance(value, list) and re.fullmatch(r"-?\d+", name):
        return value[int(name)] if -len(value) <= int(name) < len(value) else MISSING
    if not isinstance(value, dict):
        return MISSING
    if name in value:
        return value[name]
    alike = [key for key in value if key.strip().lower() == name.lower()]
    return value[alike[0]] if len(alike) == 1 else MISSING


def look_up(value: Any, name: str) -> Any:
    """A column by its name in any case, or by a dotted path."""
    found = _child(value, name)
    if found is MISSING and "." in name:
        head, rest = name.split(".", 1)
        return look_up(_child(value, head), rest)
    return found


def column_names(value: Any) -> list[str]:
    names = []
    for name, inner in value.items() if isinstance(value, dict) else ():
        names += [f"{name}.{part}" for part in column_names(inner)] or [name]
    return names


def no_column(row: Row, problem: str) -> InputError:
    if not isinstance(row.value, dict):
        return InputError(f"{row.place}: {problem}, because the row has no columns.")
    return InputError(
        f"{row.place}: {problem}. The columns are: {', '.join(column_names(row.value))[:500]}. "
        "If these come from a title above the header, add --skip-lines."
    )


def as_text(value: Any) -> str:
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def as_reference(value: Any) -> str | list[str] | None:
    if value is MISSING or is_blank(value):
        return None
    if isinstance(value, list):
        return [as_text(item) for item in value if not is_blank(item)] or None
    return as_text(value)


def _message(item: Any, place: str) -> dict[str, Any]:
    role, content = _child(item, "role"), _child(item, "content")
    if isinstance(content, list) and all(isinstance(_child(p, "text"), str) for p in content):
        content = "".join(_child(part, "text") for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise InputError(
            f"{place}: the prompt is a list, but not of messages with a role and text content. "
            "To take one element, add its number to --field, as in turns.0."
        )
    extras = {key: value for key, value in item.items() if value is not None}
    return extras | {"role": role, "content": content}


class Layout:
    """Which columns mean what, fixed by the first row."""

    def __init__(self, settings: Settings, template: str, first: Row) -> None:
        self._settings, self._template = settings, template
        names = set(_PLACEHOLDER.findall(template))
        self._uses_prompt = "prompt" in names
        self._columns = {n for n in names - {"prompt"} if self._column(first, n) is not MISSING}
        self._literals = names - self._columns - {"prompt"}
        if not self._uses_prompt and not self._columns:
            raise InputError("The template has no {prompt}, so every prompt would be the same.")
        self._field = settings.field or (self._obvious_field(first) if self._uses_prompt else None)
        if reference := None if settings.references else settings.reference_field:
            for name in {*self._columns, *filter(None, [self._field])}:
                shorter, longer = sorted((f"{name.lower()}.", f"{reference.lower()}."), key=len)
                if longer.startswith(shorter):
                    raise InputError(
                        f"The prompt uses the column '{name}', which holds the reference, so the "
                        "models would see the answer."
                    )
        ids = (name for name in ("id", "custom_id") if self._column(first, name) is not MISSING)
        self._id_field = settings.id_field or next(ids, None)

    @staticmethod
    def _column(row: Row, name: str | None) -> Any:
        return look_up(row.value, name) if name and isinstance(row.value, dict) else MISSING

    def _obvious_field(self, row: Row) -> str | None:
        if not isinstance(row.value, dict):
            return None
        taken = {name.lower() for name in (*self._columns, self._settings.reference_field or "")}
        found = [n for n in _PROMPT_NAMES if n not in taken and self._column(row, n) is not MISSING]
        if len(found) != 1:
            raise no_column(row, "name the prompt's column with --field")
        return found[0]

    def _required(self, row: Row, name: str) -> Any:
        if (value := look_up(row.value, name)) is MISSING:
            raise no_column(row, f"there is no column '{name}'")
        return value

    def _refuse_own_settings(self, row: Row) -> None:
        request = _child(row.value, "body")
        request = row.value if isinstance(_child(row.value, "messages"), list) else request
        keys = request.keys() & _SAMPLING_KEYS if isinstance(request, dict) else ()
        if own := sorted(key for key in keys if request[key] is not None):
            raise InputError(
                f"{row.place} sets {', '.join(own)} for itself, but a run has one set of "
                "sampling settings. Remove these keys and use flags."
            )

    def _conversation(self, items: list[Any], place: str) -> list[dict[str, Any]]:
        messages = [_message(item, place) for item in items]
        if messages[-1]["role"] == "assistant":
            raise InputError(
                f"{place}: the conversation ends with the assistant's message, so there is "
                "nothing to answer. Remove it, or take one turn, as in --field messages.0.content."
            )
        if self._settings.system and messages[0]["role"] == "system":
            raise InputError(f"{place} has its own system message. Drop it, or drop --system.")
        return messages

    def prompt(self, index: int, row: Row) -> Prompt:
        self._refuse_own_settings(row)
        for name in self._literals:
            if self._column(row, name) is not MISSING:
                raise InputError(
                    f"{row.place} has the template's column '{name}'; the first row lacks it."
                )
        texts = {name: as_text(self._required(row, name)) for name in self._columns}
        messages = None
        if self._uses_prompt:
            value = self._required(row, self._field) if self._field else row.value
            if isinstance(value, dict):
                raise no_column(row, "the prompt is not text; name a column with --field")
            if isinstance(value, list) and value:
                messages = self._conversation(value, row.place)
                value = messages[-1]["content"]
            texts["prompt"] = as_text(None if value == [] else value)
        # One pass, so that braces inside a prompt are never read as fields.
        text = _PLACEHOLDER.sub(lambda match: texts.get(match[1], match[0]), self._template)
        identifier = self._column(row, self._id_field)
        return Prompt(
            index,
            [*messages[:-1], messages[-1] | {"content": text}] if messages else text,
            as_reference(self._column(row, self._settings.reference_field)),
            None if identifier is MISSING else identifier,
            all(map(is_blank, texts.values())),
        )
