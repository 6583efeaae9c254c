"""Fills a --template, which is text with {columns}, from a row."""

import re

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.columns import MISSING, as_text, column
from specfed_mpi.prompts.files import Row

_BRACED = re.compile(r"(\{+)([^{}\n]+)(\}+)")
# This matches words and paths, even with Python's format suffixes, but not JSON, {2} or {a, b}.
_LIKE_A_COLUMN = re.compile(r"""\s*[^\W\d][\w .\-\[\]'"]*(![rsa]|:\S+)?\s*""")


class Template:
    def __init__(self, text: str) -> None:
        self.names: set[str] = set()  # Some row must have each of these columns.
        # A name such as {2023} means a column only if the rows have one, and is otherwise text.
        self._optional: set[str] = set()
        self._parts: list[tuple[str, str | None]] = []  # Each part is text, then a name to fill.
        self._was_column: dict[str, bool] = {}
        end = 0
        for match in _BRACED.finditer(text):
            opening, name, closing = match.groups()
            is_word = bool(_LIKE_A_COLUMN.fullmatch(name))
            depth = min(len(opening), len(closing)) if is_word else 1
            if depth > 1 and name != name.strip():
                raise InputError(f"The template has {match[0]}. Write {{{name.strip()}}}.")
            dropped = -(-depth // 2)  # A doubled brace stands for one.
            before = text[end : match.start()] + opening[dropped:]
            end = match.end() - len(closing) + dropped
            if depth % 2:
                (self.names if is_word else self._optional).add(name)
                self._parts.append((before, name))
            else:
                self._parts.append((before + name, None))
        self._parts.append((text[end:], None))
        self.uses_prompt = "prompt" in self.names
        self.names.discard("prompt")
        self.columns = self.names | self._optional

    def fill(self, row: Row, prompt: str) -> tuple[str, list[str]]:
        """Returns the text and the values that went into it. Braces in a value stay as they are."""
        texts = {"prompt": prompt} if self.uses_prompt else {}
        for name in self.columns:
            value = column(row, name)
            if name in self.names or value is not MISSING:
                texts[name] = "" if value is MISSING else as_text(value)
            if self._was_column.setdefault(name, name in texts) != (name in texts):
                raise InputError(
                    f"{row.place}: only some rows have the column '{name}', so {{{name}}} in the "
                    "template could also be text. Rename the column."
                )
        text = "".join(
            before + (texts.get(name, f"{{{name}}}") if name else "")
            for before, name in self._parts
        )
        return text, list(texts.values())
