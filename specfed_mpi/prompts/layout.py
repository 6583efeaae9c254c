"""Turns a row into a prompt. Rows need not have the same columns."""

from dataclasses import replace
from typing import Any, NamedTuple

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.choices import read_choices, right_choices
from specfed_mpi.prompts.columns import (
    MISSING,
    as_reference,
    as_text,
    column,
    dotted,
    look_up,
    no_column,
)
from specfed_mpi.prompts.conversations import Messages, read_messages
from specfed_mpi.prompts.files import Row, is_blank, with_numbers
from specfed_mpi.prompts.prompt import Content, Prompt
from specfed_mpi.prompts.row_settings import SETTING_COLUMNS, row_settings, setting_name
from specfed_mpi.prompts.templates import Template
from specfed_mpi.settings import Settings, listed

_CONVERSATION_NAMES = ("messages", "conversations", "conversation", "body.messages")
PROMPT_NAMES = (
    "prompt", "question", "instruction", "input", "text", "body.prompt", *_CONVERSATION_NAMES
)  # fmt: skip
CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
_SYSTEM_ROLES = ("system", "developer")
_MOST_COLUMN_SETS = 1024


class _Columns(NamedTuple):
    """Says what the columns of a row mean, which follows from their names."""

    candidates: list[str]  # Any of these columns may hold the prompt.
    id: str | None
    system: str | None
    may_set: bool


def _refuse_reference(in_prompt: list[str], reference: str | None) -> None:
    for name in in_prompt if reference else ():
        paths = (f"{dotted(str(path)).lower()}." for path in (name, reference))
        shorter, longer = sorted(paths, key=len)
        if longer.startswith(shorter):
            raise InputError(
                f"The prompt uses the column '{name}', which holds the reference, so the "
                "models would see the answer."
            )


def _are_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)


def _only_prompt(value: Any, place: str) -> Any:
    """The prompt of OpenAI's completions is a text or token ids, or a list of several such."""
    if not isinstance(value, list) or _are_token_ids(value):
        return value
    if len(value) != 1 or not (isinstance(value[0], str) or _are_token_ids(value[0])):
        raise InputError(f"{place}: body.prompt is a list. Give each text its own row.")
    return value[0]


class Layout:
    def __init__(self, settings: Settings, templates: list[str]) -> None:
        """There is one template, or one for each worker."""
        self._settings, self._templates = settings, list(map(Template, templates))
        self._template_names = {name for each in self._templates for name in each.names}
        in_templates = {name for each in self._templates for name in each.columns}
        self._in_prompt = list(filter(None, (*in_templates, settings.field)))
        self._reference = None if settings.references else settings.reference_field
        named = {self._reference, settings.id_field, settings.choices_field, *self._template_names}
        # Single rows may lack these columns, but a name that no row has is a misspelling.
        self.unseen = {name for name in named if name}
        self._named = {
            dotted(name).lower() for name in (*self.unseen, *in_templates, settings.field) if name
        }
        self._by_names: dict[tuple[str, ...], _Columns] = {}
        self._prefills, self._set, self._read = 0, set[str](), set(self._named)
        self._all_names: dict[str, None] = {}
        _refuse_reference(self._in_prompt, self._reference)

    def refuse_unseen(self, last: Row) -> None:
        for name in sorted(self.unseen):
            problem = f"no row has the column '{name}'"
            if name in self._template_names:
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
                not SETTING_COLUMNS.isdisjoint(map(setting_name, free)),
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
        if len(found) > 1:  # A table has every column in every row, so some may be blank.
            found = [name for name in found if not is_blank(column(row, name))] or found[:1]
        # Alpaca's format splits a prompt into `instruction` and `input`.
        if len(found) != 1 and found != ["instruction", "input"]:
            raise no_column(row, "name the prompt's column with --field")
        _refuse_reference(found, self._reference)
        return found

    def _value(self, row: Row, names: list[str]) -> str | Messages:
        values = [look_up(row.value, name) for name in names] or [row.value]
        if (value := values[0]) is MISSING:
            raise no_column(row, f"there is no column '{names[0]}'")
        if isinstance(value, dict):
            raise no_column(row, "the prompt is not text; name a column with --field")
        if names == ["body.prompt"] and isinstance(value, list):
            return _only_prompt(value, row.place) or ""
        holds_messages = bool(names) and names[0].lower() in _CONVERSATION_NAMES
        if isinstance(value, list) or (holds_messages and as_text(value).lstrip().startswith("[")):
            return read_messages(value, row.place) or ""
        return "\n\n".join(map(as_text, values))

    def _contents(self, row: Row, value: Content) -> tuple[list[Content], bool]:
        """Each template wraps the text, or the last message that is not a prefill.

        Returns each template's result, and whether everything that went into them was blank.
        """
        messages = [] if isinstance(value, str) else value
        at = len(messages) - 1 - (len(messages) > 1 and messages[-1]["role"] == "assistant")
        text = value if isinstance(value, str) else value[at]["content"]
        texts, fields = zip(*(each.fill(row, text) for each in self._templates), strict=True)
        if not any(fields):
            raise InputError("The template has no {prompt}, so every prompt would be the same.")
        parts = [*(part for each in fields for part in each), *(m["content"] for m in messages)]
        contents: list[Content] = [
            [*messages[:at], messages[at] | {"content": filled}, *messages[at + 1 :]]
            if messages
            else filled
            for filled in texts
        ]
        return contents, all(map(is_blank, parts))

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
        # Some data sets hold the system message both as a column and as a turn.
        if before[:1] == turns_now[:1]:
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

    def _token_ids(self, row: Row) -> list[list[int]] | None:
        """Reads vLLM's key, for a row that has no text. It may hold a list for each worker."""
        if self._settings.field or not (given := row.value.get("prompt_token_ids")):
            return None
        lists = given if isinstance(given, list) and isinstance(given[0], list) else [given]
        reference = row.value.get("reference_token_ids") or []
        are_ids = all(map(_are_token_ids, (*lists, reference)))
        if not are_ids or len(lists) not in (1, len(self._settings.workers)):
            raise InputError(f"{row.place}: token ids should be one list, or one per worker.")
        self._read |= {"prompt_token_ids", "reference_token_ids"}
        return list(lists)

    def _of_token_ids(self, index: int, row: Row, lists: list[list[int]]) -> Prompt:
        if self._settings.system or {"template", "template_file"} & self._settings.model_fields_set:
            raise InputError(f"{row.place} is token ids, which take no template or system message.")
        return Prompt(index, "", token_ids=lists)

    def _read_text(self, index: int, row: Row, columns: _Columns) -> tuple[Prompt, list[str]]:
        """Returns the prompt, and the columns that its text came from."""
        has_columns, settings = isinstance(row.value, dict), self._settings
        if has_columns and not columns.candidates and (token_ids := self._token_ids(row)):
            prompt = self._of_token_ids(index, row, token_ids)
            return replace(prompt, reference_token_ids=row.value.get("reference_token_ids")), []
        request = self._request(row) if has_columns else None
        uses_prompt = any(template.uses_prompt for template in self._templates)
        names = self._prompt_columns(row, columns) if uses_prompt else []
        if names == ["body.prompt"]:
            given = _only_prompt(column(row, "body.prompt"), row.place)
            if given and _are_token_ids(given):
                return replace(self._of_token_ids(index, row, [given]), request=request), names
        contents, is_empty = self._contents(row, self._value(row, names) if uses_prompt else "")
        if has_columns and settings.row_settings == "on":
            contents = [self._with_context(row, content, columns.system) for content in contents]
        has_system = isinstance(first := contents[0], list) and first[0]["role"] in _SYSTEM_ROLES
        if has_system and any(listed(settings.system)):
            raise InputError(f"{row.place} has its own system message. Drop it, or drop --system.")
        is_raw, each = names == ["body.prompt"], contents if len(contents) > 1 else None
        return Prompt(index, first, None, None, is_empty, is_raw, {}, request, each), names

    def _add_reference(self, prompt: Prompt, row: Row, given: Any) -> None:
        settings = self._settings
        if settings.choices_field:
            choices = read_choices(row, settings.choices_field)
            if choices.marked is not None:  # A prompt may list the choices, but not their marks.
                shown = [name for name in self._in_prompt if ".choices." not in f"{dotted(name)}."]
                _refuse_reference(shown, settings.choices_field)
            prompt.choices = list(choices.by_label.values())
            prompt.reference = right_choices(choices, given, row.place)
        elif settings.score and not (
            settings.references or settings.reference_field or prompt.token_ids
        ):
            if not isinstance(prompt.content, str) or prompt.contents or settings.system:
                raise InputError(
                    f"{row.place}: without references, --score takes one text for all workers."
                )
            prompt.reference, prompt.content, prompt.is_empty = prompt.content or None, "", True
        elif settings.score and isinstance(given, str):  # White space has a likelihood too.
            prompt.reference = given or None
        else:
            prompt.reference = as_reference(given)

    def prompt(self, index: int, row: Row, reference: Any = MISSING) -> Prompt:
        """`reference` is given if the references have a file of their own."""
        settings, columns = self._settings, self._columns(row)
        if self.unseen:
            self.unseen = {name for name in self.unseen if column(row, name) is MISSING}
        prompt, names = self._read_text(index, row, columns)
        has_prefill = isinstance(prompt.content, list) and prompt.content[-1]["role"] == "assistant"
        may_set = isinstance(row.value, dict) and settings.row_settings == "on"
        if may_set and (columns.may_set or dict in map(type, row.value.values())):
            used = {*self._named, *names}
            prompt.settings = row_settings(row.value, used, row.place, settings, has_prefill)
            self._set |= prompt.settings.keys()
        self._read.update(names, [columns.id or ""])
        self._prefills += has_prefill
        if (identifier := column(row, columns.id)) is not MISSING:
            prompt.id = with_numbers(identifier)
        given = reference if settings.references else column(row, settings.reference_field)
        self._add_reference(prompt, row, given)
        return prompt

    def notes(self) -> list[str]:
        """Says what was made of the rows, where that is not plain from the command."""
        read = {name.partition(".")[0] for name in self._read}
        read |= SETTING_COLUMNS - {"body"} if self._settings.row_settings == "on" else set()
        unread = [
            name for name in self._all_names if name and not {name, setting_name(name)} & read
        ]
        notes = [
            self._set and f"Rows set their own {', '.join(sorted(self._set))}.",
            unread and f"These columns are not used: {', '.join(unread)[:300]}.",
            self._prefills
            and f"A last message from the assistant is continued, in {self._prefills} of the rows. "
            "To have it written afresh, remove it.",
        ]
        return [note for note in notes if isinstance(note, str)]
