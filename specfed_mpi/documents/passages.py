"""Holds a corpus's passages, and reads again only the files that have changed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from specfed_mpi.documents.cache import read_record, write_record
from specfed_mpi.documents.faults import Faults, Unusable
from specfed_mpi.documents.listing import DocumentFile, digest_of
from specfed_mpi.documents.progress import ProgressLines
from specfed_mpi.documents.readers import read_texts
from specfed_mpi.documents.splitting import split_passages

_encode_json = json.JSONEncoder(ensure_ascii=False).encode


class Passage(NamedTuple):
    name: str  # the file's path relative to the corpus, or a table row's id
    text: str


class _FileSpan(NamedTuple):
    digest: str
    start: int
    end: int


class PassageStore:
    """Each passage stays a line of JSON until it is asked for, so that loading is quick."""

    def __init__(self) -> None:
        self._lines: list[bytes] = []
        self._spans: dict[str, _FileSpan] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, number: int) -> Passage:
        return Passage(*json.loads(self._lines[number]))

    def texts(self, progress: ProgressLines, template: str) -> Iterator[str]:
        return (json.loads(line)[1] for line in progress.over(self._lines, template))

    def digests(self) -> dict[str, str]:
        return {name: span.digest for name, span in self._spans.items()}

    @classmethod
    def load(cls, entry: Path) -> PassageStore:
        store = cls()
        with (entry / "passages.jsonl").open("rb") as file:
            store._lines = file.readlines()
        store._spans = {name: _FileSpan(*s) for name, s in read_record(entry / "files").items()}
        return store

    def save(self, entry: Path) -> None:
        with (entry / "passages.jsonl").open("wb") as file:
            file.writelines(self._lines)
        write_record(entry / "files", self._spans)

    def updated(
        self, files: list[DocumentFile], encoding: str, faults: Faults, progress: ProgressLines
    ) -> PassageStore:
        """Returns the passages of `files`. A file that cannot be used goes to `faults`."""
        store = PassageStore()
        lines = store._lines
        for done, file in enumerate(files):
            start, known = len(lines), self._spans.get(file.name)
            try:
                if known and known.digest == file.digest:
                    lines += self._lines[known.start : known.end]
                else:
                    for line in _read_lines(file, encoding):
                        lines.append(line)
                        progress.report(
                            "Read {} passages, in file {} of {}", len(lines), done + 1, len(files)
                        )
                if len(lines) == start:
                    raise Unusable("Has no text.")
                store._spans[file.name] = _FileSpan(file.digest, start, len(lines))
            except Unusable as fault:
                faults.add(file.name, fault)
                del lines[start:]
        return store


def _read_lines(file: DocumentFile, encoding: str) -> Iterator[bytes]:
    try:
        for name, text in read_texts(file.name, Path(file.path), encoding):
            for passage in split_passages(text):
                yield f"[{_encode_json(name)},{_encode_json(passage)}]\n".encode()
        # Otherwise the new text would be kept under the old text's digest.
        if digest_of(file.path) != file.digest:
            raise Unusable("Changed while it was being read. Run the command again.")
    except UnicodeError:
        raise Unusable("Holds half of a surrogate pair, which is no character.") from None
    except OSError as error:
        raise Unusable.from_system(error) from None
