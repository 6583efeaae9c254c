"""Reads, checks and orders a run's prompts once, and keeps them on disk."""

import hashlib
import json
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from specfed_mpi.errors import InputError
from specfed_mpi.prompts.files import InputFile, Row
from specfed_mpi.prompts.layout import PROMPT_NAMES, Layout
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.prompts.references import aligned_references
from specfed_mpi.prompts.templates import Template
from specfed_mpi.settings import Settings, listed

_BUILT_IN = Path(__file__).with_name("builtin.txt")
_MAX_SHAPES = 64
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def read_templates(settings: Settings) -> list[str]:
    def read(name: str) -> str:
        try:
            text = Path(name).expanduser().read_text(settings.encoding)
        except (OSError, UnicodeError, LookupError) as error:
            raise InputError(f"--template-file {name}: {error}") from None
        return text.removeprefix("\ufeff").removesuffix("\n")  # Editors add both of these.

    files = settings.template_file
    return list(map(read, listed(files))) if files else listed(settings.template)


class _Source:
    """Reads a run's rows from wherever its settings point."""

    def __init__(self, settings: Settings, typed: list[Any] | None) -> None:
        self._settings, self._typed = settings, typed
        self._templates = read_templates(settings)
        self.layout = Layout(settings, self._templates)

    def _file(self, path: str, names: Iterable[str | None], **options: Any) -> InputFile:
        return InputFile(
            Path(path).expanduser(),
            self._settings.encoding,
            quoting=self._settings.quoting == "on",
            header_names=frozenset(name.lower() for name in names if name),
            **options,
        )

    def all_rows(self) -> Iterator[Row]:
        settings = self._settings
        if self._typed is not None:
            return (Row(f"prompts[{n}]", "" if v is None else v) for n, v in enumerate(self._typed))
        if settings.prompt:
            return (Row(f"--prompt {n}", text) for n, text in enumerate(settings.prompt, 1))
        if settings.dataset:
            from specfed_mpi.prompts.data_sets import data_set_rows

            return data_set_rows(settings.dataset, settings)
        if not settings.prompts:
            return InputFile(_BUILT_IN).all_rows()
        options = {"skip_lines": settings.skip_lines, "stated_format": settings.format}
        names = [
            *PROMPT_NAMES,
            settings.field,
            *(n for t in self._templates for n in Template(t).names),
        ]
        return self._file(settings.prompts, names, is_wary=True, **options).all_rows()

    def _references(self, path: str) -> Iterator[Any]:
        for name in filter(None, (self._settings.prompts, path)):
            if Path(name).is_fifo():
                raise InputError(f"{name} is a pipe, but --references reads both files twice.")
        field = self._settings.reference_field
        return aligned_references(self.all_rows(), self._file(path, [field]), field)

    def prompts(self, first_index: int) -> Iterator[tuple[Row, Prompt]]:
        settings, layout, row = self._settings, self.layout, None
        references = self._references(settings.references) if settings.references else None
        for count, row in enumerate((row for row in self.all_rows() if row.value is not None), 1):
            reference = next(references) if references else None
            yield row, layout.prompt(first_index + count - 1, row, reference)
            if (
                settings.shuffle is None
                and count >= (settings.limit or np.inf)
                and not layout.unseen
            ):
                return
        if row:
            layout.refuse_unseen(row)
        elif self._typed is None:
            raise InputError(
                f"{settings.prompts or settings.dataset} holds no prompts. "
                "A .csv or .tsv needs a header above its rows."
            )


def input_rows(settings: Settings) -> Iterator[Any]:
    """Yields the rows of the settings' file or data set, one for each prompt's index in turn."""
    return (row.value for row in _Source(settings, None).all_rows() if row.value is not None)


def _shuffled(count: int, seed: int) -> np.ndarray[tuple[int], np.dtype[np.intp]]:
    """The order comes from a hash, so that it never depends on a library's version."""
    keys = hashlib.shake_128(str(seed).encode()).digest(8 * count)
    return np.argsort(np.frombuffer(keys, "<u8"), kind="stable")


class Selection:
    """Holds the prompts after --shuffle and --limit. Iterating yields this shard's prompts."""

    def __init__(
        self, settings: Settings, typed: list[Any] | None = None, first_index: int = 0
    ) -> None:
        """`typed` holds the rows that a program hands over, in place of a file."""
        source, self.first_index = _Source(settings, typed), first_index
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._shard, self._shards = settings.shard_of
        self.routers: set[str] = set()  # Rows name these files.
        offsets, end = array("q"), 0
        self.has_requests, counts = False, array("q")
        for row, prompt in source.prompts(first_index):
            offsets.append(end)
            self.has_requests |= bool(prompt.request)
            if router := prompt.settings.get("router"):
                self.routers.add(router)
            counts.append(prompt.count_samples(settings))
            try:
                end += self._spool.write(_ENCODER.encode(prompt.stored()).encode() + b"\n")
            except UnicodeEncodeError:
                raise InputError(f"{row.place} holds half of a Unicode surrogate pair.") from None
            except OSError as error:
                raise InputError(
                    f"Cannot keep the prompts in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from None
        order = (
            slice(None) if settings.shuffle is None else _shuffled(len(offsets), settings.shuffle)
        )
        self._offsets, chosen = (
            np.array(each)[order][: settings.limit].copy() for each in (offsets, counts)
        )
        # This counts only the samples of this shard.
        self.samples = int(chosen[self._shard :: self._shards].sum())
        self.has_requests &= not settings.is_scoring
        self.total, self.notes = len(self._offsets), source.layout.notes()

    def _lines(self, start: int = 0, step: int = 1) -> Iterator[bytes]:
        for offset in self._offsets[start::step]:
            self._spool.seek(offset)
            yield self._spool.readline()

    def __len__(self) -> int:
        return len(range(self._shard, self.total, self._shards))

    def __iter__(self) -> Iterator[Prompt]:
        return (Prompt(**json.loads(line)) for line in self._lines(self._shard, self._shards))

    def digest(self, count: int) -> str:
        """Returns a hash of the first `count` prompts of all shards."""
        digest = hashlib.sha256()
        for line in islice(self._lines(), count):
            digest.update(line)
        return digest.hexdigest()

    def one_of_each_shape(self, settings: Settings) -> list[Prompt]:
        """Picks prompts that differ in their roles or settings, to try before any weights load."""
        shapes: dict[Any, Prompt] = {}
        for prompt in self:
            if not prompt.is_empty and len(shapes) < _MAX_SHAPES:
                shape = None  # All prompts of plain text have the same shape.
                if prompt.settings or prompt.is_raw or not isinstance(prompt.content, str):
                    shape = prompt.conversation(settings).shape, tuple(prompt.settings)
                shapes.setdefault(shape, prompt)
        return list(shapes.values())
