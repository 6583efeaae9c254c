"""Turns a row into a prompt. Rows need not have the same columns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.columns import (
    MISSING,
    as_reference,
    as_text,
    column,
    dotted,
    look_up,
    no_column,
)
from specfed_mpi.prompts.conversations import Conversation, Messages, read_messages
from specfed_mpi.prompts.files import Row, is_blank, with_numbers
from specfed_mpi.prompts.row_settings import SETTING_COLUMNS, own_settings
from specfed_mpi.prompts.templates import Template
from specfed_mpi.settings import Settings

_CONVERSATION_NAMES = ("messages", "conversations", "conversation", "body.messages")
PROMPT_NAMES = (
    "prompt", "question", "instruction", "input", "text", "body.prompt", *_CONVERSATION_NAMES
)  # fmt: skip
CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
_SYSTEM_ROLES = ("system", "developer")
_MOST_COLUMN_SETS = 1024


@dataclass
class Prompt:
    index: int
    content: str | Messages  # after the template
    reference: Any = None
    id: Any = None
    is_empty: bool = False
    is_raw: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # the row's own
    request: dict[str, Any] | None = None  # what OpenAI's batch format needs for its answer

    def stored(self) -> dict[str, Any]:
        """What a run's digest covers."""
        optional = ("is_raw", "settings", "request")
        return {name: v for name, v in vars(self).items() if v or name not in optional}

    def conversation(self, settings: Settings) -> Conversation:
        content, own = self.content, self.settings
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return Conversation(
            [{"role": "system", "content": settings.system}, *turns] if settings.system else turns,
            own.get("tools", settings.tools) or None,
            settings.chat_template_kwargs | own.get("chat_template_kwargs", {}),
            self.is_raw,
        )


class _Columns(NamedTuple):
    """What the columns of a row mean, which follows from their names."""

    candidates: list[str]  # for the prompt
    id: str | None
    system: str | None
    may_set: bool


class Layout:
    def __init__(self, settings: Settings, template: str) -> None:
        self._settings, self._template = settings, Template(template)
        self._reference = None if settings.references else settings.reference_field
        named = {self._reference, settings.id_field, *self._template.names}
        # Single rows may lack these columns, but a name that no row has is a misspelling.
        self.unseen = {name for name in named if name}
        self._named = {
            dotted(name).lower()
            for name in (*self.unseen, *self._template.columns, settings.field)
            if name
        }
        self._by_names: dict[tuple[str, ...], _Columns] = {}
        self._prefills, self._set, self._read = 0, set[str](), set(self._named)
        self._all_names: dict[str, None] = {}
        for name in filter(None, (*self._template.columns, settings.field)):
            self._refuse_reference(name)

    def _refuse_reference(self, name: str) -> None:
        if self._reference:
            paths = (f"{dotted(path).lower()}." for path in (name, self._reference))
            shorter, longer = sorted(paths, key=len)
            if longer.startswith(shorter):
                raise InputError(
                    f"The prompt uses the column '{name}', which holds the reference, so the "
                    "models would see the answer."
                )

    def refuse_unseen(self, last: Row) -> None:
        for name in sorted(self.unseen):
            problem = f"no row has the column '{name}'"
            if name in self._template.names:
                problem += f" (to keep the braces in the template, write {{{{{name}}}}})"
            raise no_column(last, problem)

    def _columns(self, row: Row) -> _Columns:
        if not isinstance(row.value, dict):
            return _Columns([], None, None, False)
        names = tuple(row.value)
        if names not in self._by_names:
            if len(self._by_names) == _MOST_COLUMN_SETS:
                self._by_names.clear()
            keys = {str(name).strip().lower() for name in names}
            free = keys - self._named - {self._settings.reference_field}
            candidates = [
                name
                for name in PROMPT_NAMES
                if name.partition(".")[0] in free and name not in self._named
            ]
            identifier = next((name for name in ("id", "custom_id") if name in keys), None)
            system = next((name for name in ("system", "system_prompt") if name in free), None)
            self._by_names[names] = _Columns(
                candidates,
                self._settings.id_field or identifier,
                system,
                bool(free & SETTING_COLUMNS),
            )
            if len(self._all_names) < _MOST_COLUMN_SETS:
                self._all_names |= dict.fromkeys(sorted(keys))
        return self._by_names[names]

    def _prompt_columns(self, row: Row, columns: _Columns) -> list[str]:
        if self._settings.field:
            return [self._settings.field]
        if not isinstance(row.value, dict):
            return []
        found = [name for name in columns.candidates if column(row, name) is not MISSING]
        if len(found) > 1:  # a table has every column in every row
            found = [name for name in found if not is_blank(column(row, name))] or found[:1]
        if len(found) != 1 and found != ["instruction", "input"]:  # the two halves of Alpaca's
            raise no_column(row, "name the prompt's column with --field")
        for name in found:
            self._refuse_reference(name)
        return found

    def _value(self, row: Row, names: list[str]) -> str | Messages:
        values = [look_up(row.value, name) for name in names] or [row.value]
        if (value := values[0]) is MISSING:
            raise no_column(row, f"there is no column '{names[0]}'")
        if isinstance(value, dict):
            raise no_column(row, "the prompt is not text; name a column with --field")
        if names == ["body.prompt"] and isinstance(value, list):
            if len(value) != 1 or not isinstance(value[0], str):
                raise InputError(f"{row.place}: body.prompt is a list. Give each text its own row.")
            return value[0]
        holds_messages = bool(names) and names[0].lower() in _CONVERSATION_NAMES
        if isinstance(value, list) or (holds_messages and as_text(value).lstrip().startswith("[")):
            return read_messages(value, row.place) or ""
        return "\n\n".join(map(as_text, values))

    def _content(self, row: Row, value: str | Messages) -> tuple[str | Messages, bool]:
        """Wraps the text, or the last message that is not a prefill. Also says if it is empty."""
        if isinstance(value, str):
            return self._template.fill(row, value)
        at = len(value) - 1 - (len(value) > 1 and value[-1]["role"] == "assistant")
        text, is_empty = self._template.fill(row, value[at]["content"])
        messages = [*value[:at], value[at] | {"content": text}, *value[at + 1 :]]
        return messages, is_empty and not any(m["content"].strip() for m in value)

    def _with_context(
        self, row: Row, content: str | Messages, system: str | None
    ) -> str | Messages:
        """Adds the columns that ShareGPT's and Alpaca's formats keep beside the prompt."""
        before: Messages = []
        if system and not is_blank(text := column(row, system)):
            before.append({"role": "system", "content": as_text(text)})
            self._read.add(system)
        history = row.value.get("history") if "history" not in self._named else None
        if history and isinstance(history, list) and "instruction" in row.value:
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
                raise InputError(f"{row.place}: history should hold [question, answer] pairs.")
            for pair in history:
                turns = zip(("user", "assistant"), pair, strict=True)
                before += [{"role": role, "content": as_text(text)} for role, text in turns]
            self._read.add("history")
        turns_now = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if before[:1] == turns_now[:1]:  # some data sets hold the system message both ways
            del before[0]
        return [*before, *turns_now] if before else content

    def _request(self, row: Row) -> dict[str, Any] | None:
        if not isinstance(body := row.value.get("body"), dict):
            return None
        implied = CHAT_URL if body.get("messages") else COMPLETION_URL
        url = str(row.value.get("url") or implied)
        is_known = url.endswith(("/chat/completions", "/completions"))
        if not is_known and "custom_id" in row.value:
            raise InputError(
                f"{row.place} is a request to {url}. Use {CHAT_URL} or {COMPLETION_URL}."
            )
        if not body.get("messages") and body.get("prompt") is None:
            return None
        self._read |= {"url", "method"}
        custom_id = as_text(row.value.get("custom_id"))
        return {"custom_id": custom_id, "url": implied, "model": body.get("model")}

    def prompt(self, index: int, row: Row) -> Prompt:
        settings, columns = self._settings, self._columns(row)
        if self.unseen:
            self.unseen = {name for name in self.unseen if column(row, name) is MISSING}
        has_columns = isinstance(row.value, dict)
        request = self._request(row) if has_columns else None
        uses_prompt = self._template.uses_prompt
        names = self._prompt_columns(row, columns) if uses_prompt else []
        content, is_empty = self._content(row, self._value(row, names) if uses_prompt else "")
        is_raw, own = names == ["body.prompt"], {}
        has_prefill = not isinstance(content, str) and content[-1]["role"] == "assistant"
        if has_columns and settings.row_settings == "on":
            content = self._with_context(row, content, columns.system)
            if columns.may_set or dict in map(type, row.value.values()):
                used = {*self._named, *names}
                own = own_settings(row.value, used, row.place, len(settings.workers), has_prefill)
                self._set |= own.keys()
        if settings.system and isinstance(content, list) and content[0]["role"] in _SYSTEM_ROLES:
            raise InputError(f"{row.place} has its own system message. Drop it, or drop --system.")
        self._read.update(names, [columns.id or ""])
        self._prefills += has_prefill
        identifier = column(row, columns.id)
        return Prompt(
            index,
            content,
            as_reference(column(row, settings.reference_field)),
            None if identifier is MISSING else with_numbers(identifier),
            is_empty,
            is_raw,
            own,
            request,
        )

    def notes(self) -> list[str]:
        """What was made of the rows, where that is not plain from the command."""
        read = {name.partition(".")[0] for name in self._read}
        read |= SETTING_COLUMNS - {"body"} if self._settings.row_settings == "on" else set()
        unread = [name for name in self._all_names if name and name not in read]
        notes = [
            self._set and f"Rows set their own {', '.join(sorted(self._set))}.",
            unread and f"These columns are not used: {', '.join(unread)[:300]}.",
            self._prefills
            and f"{self._prefills} conversations end with the assistant's message, "
            "which is continued. To have it answered afresh, remove it.",
        ]
        return [note for note in notes if isinstance(note, str)]
