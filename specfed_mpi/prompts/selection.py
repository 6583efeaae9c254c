"""Reads, checks and orders a run's prompts once, and keeps them on disk."""

import hashlib
import json
import tempfile
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.columns import MISSING, Layout, Prompt, look_up, no_column
from specfed_mpi.prompts.files import InputFile, Row
from specfed_mpi.prompts.references import aligned_references
from specfed_mpi.settings import Settings

_BUILT_IN = Path(__file__).with_name("builtin.txt")
_MAX_ROLE_PATTERNS = 64
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def _all_rows(settings: Settings) -> Iterator[Row]:
    if settings.prompt:
        return (Row(f"--prompt {n}", text) for n, text in enumerate(settings.prompt, 1))
    if settings.dataset:
        from specfed_mpi.prompts.data_sets import data_set_rows

        return data_set_rows(settings.dataset, settings)
    if not settings.prompts:
        return InputFile(_BUILT_IN).all_rows()
    path, quoting = Path(settings.prompts).expanduser(), settings.quoting == "on"
    return InputFile(path, settings.encoding, settings.skip_lines, quoting).all_rows()


def _template(settings: Settings) -> str:
    if not settings.template_file:
        return settings.template
    try:
        text = Path(settings.template_file).expanduser().read_text(settings.encoding)
    except (OSError, UnicodeError, LookupError) as error:
        raise InputError(f"--template-file {settings.template_file}: {error}") from None
    return text.removeprefix("\ufeff").removesuffix("\n")  # editors add both


def _references(settings: Settings, path: str) -> Iterator[str | list[str] | None]:
    for name in filter(None, (settings.prompts, path)):
        if Path(name).is_fifo():
            raise InputError(f"{name} is a pipe, but --references reads both files twice.")
    file = InputFile(Path(path).expanduser(), settings.encoding, 0, settings.quoting == "on")
    return aligned_references(_all_rows(settings), file, settings.reference_field)


def _prompts(settings: Settings) -> Iterator[tuple[Row, Prompt]]:
    template, layout = _template(settings), None
    references = _references(settings, settings.references) if settings.references else None
    # Single rows may lack these columns, but a name that no row has is a misspelling.
    unseen = {settings.id_field, None if references else settings.reference_field} - {None}
    rows = (row for row in _all_rows(settings) if row.value is not None)
    for index, row in enumerate(rows):
        layout = layout or Layout(settings, template, row)
        prompt = layout.prompt(index, row)
        if references:
            prompt.reference = next(references)
        unseen = {name for name in unseen if name and look_up(row.value, name) is MISSING}
        yield row, prompt
        if not unseen and settings.shuffle is None and index + 1 == settings.limit:
            return
    if not layout:
        raise InputError(
            f"{settings.prompts or settings.dataset} holds no prompts. "
            "A .csv or .tsv needs a header above its rows."
        )
    if unseen:
        raise no_column(row, f"no row has the column '{unseen.pop()}'")


def _shuffled(count: int, seed: int) -> "np.ndarray[tuple[int], np.dtype[np.intp]]":
    """By hash, so that the order never depends on a library's version."""
    keys = hashlib.shake_128(str(seed).encode()).digest(8 * count)
    return np.argsort(np.frombuffer(keys, "<u8"), kind="stable")


class Selection:
    """The prompts after --shuffle and --limit. Iterating gives this shard's."""

    def __init__(self, settings: Settings) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._shard, self._shards = settings.shard_of
        offsets, end = array("q"), 0
        for row, prompt in _prompts(settings):
            offsets.append(end)
            try:
                end += self._spool.write(_ENCODER.encode(vars(prompt)).encode() + b"\n")
            except UnicodeEncodeError:
                raise InputError(f"{row.place} holds half of a Unicode surrogate pair.") from None
            except OSError as error:
                raise InputError(
                    f"Cannot keep the prompts in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from None
        self._offsets = np.frombuffer(offsets, np.int64)
        if settings.shuffle is not None:
            self._offsets = self._offsets[_shuffled(len(offsets), settings.shuffle)]
        self._offsets = self._offsets[: settings.limit].copy()
        self.total = len(self._offsets)

    def _lines(self, start: int = 0, step: int = 1) -> Iterator[bytes]:
        for offset in self._offsets[start::step]:
            self._spool.seek(offset)
            yield self._spool.readline()

    def __len__(self) -> int:
        return len(range(self._shard, self.total, self._shards))

    def __iter__(self) -> Iterator[Prompt]:
        return (Prompt(**json.loads(line)) for line in self._lines(self._shard, self._shards))

    def digest(self, count: int) -> str:
        """Of the first `count` prompts of all shards."""
        digest = hashlib.sha256()
        for line in islice(self._lines(), count):
            digest.update(line)
        return digest.hexdigest()

    def one_of_each_shape(self) -> list[Prompt]:
        """A prompt for each sequence of roles, to try on the chat templates."""
        shapes: dict[tuple[str, ...], Prompt] = {}
        for prompt in self:
            if not prompt.is_empty and len(shapes) < _MAX_ROLE_PATTERNS:
                shapes.setdefault(tuple(turn["role"] for turn in prompt.messages(None)), prompt)
        return list(shapes.values())
