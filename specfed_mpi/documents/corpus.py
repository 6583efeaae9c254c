"""Opens a file or a folder of documents, and finds the passage that best fits a question."""

import codecs
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from specfed_mpi.documents.cache import Cache, IndexFolder, cache_folder, read_record, write_record
from specfed_mpi.documents.faults import Faults, first_few
from specfed_mpi.documents.listing import list_files
from specfed_mpi.documents.passages import Passage, PassageStore
from specfed_mpi.documents.progress import ProgressLines
from specfed_mpi.errors import InputError, printable

__all__ = ["Corpus", "Passage", "open_corpus"]

# Raise this number with any change to how files are read, split, stored or searched.
INDEX_FORMAT = 1


class SearchMethod(Protocol):
    method: str  # names everything but the passages that a result depends on

    def build(
        self, passages: PassageStore, earlier: Path | None, entry: Path, progress: ProgressLines
    ) -> None:
        """Writes an index into `entry`. `earlier` is this method's index of older passages."""

    def load(self, entry: Path) -> None: ...

    def best(self, question: str) -> int | None:
        """Returns the best passage's number, and the lowest number among equals."""


class Corpus:
    """The documents as they were when opened. It holds them in memory and keeps no file open."""

    def __init__(
        self, passages: PassageStore, search: SearchMethod, cache: Cache, method: str
    ) -> None:
        self._passages, self._search, self._cache, self._method = passages, search, cache, method
        self._digests = passages.digests()
        self.passage_count = len(passages)
        self.file_count = len(self._digests)
        self.version = cache.sign("version", method, self._digests)
        cache.remember_version(self.version, {"method": method, "digests": self._digests})

    def search(self, question: str) -> Passage | None:
        """Returns the best passage, or None if nothing matches at all."""
        number = self._search.best(question)
        return None if number is None else self._passages[number]

    def changes_since(self, version: str) -> str:
        """Returns a sentence that names the files that were added, removed or changed."""
        if version == self.version:
            return "The documents have not changed."
        if (earlier := self._cache.recall_version(version)) is None:
            return (
                "The documents differ from those that the run began with, or this host does not "
                "have the cache that the run began with."
            )
        before, now = earlier["digests"], self._digests
        names_by_change = {
            "added": [name for name in now if name not in before],
            "removed": [name for name in before if name not in now],
            "changed": [name for name in now if before.get(name, now[name]) != now[name]],
        }
        clauses = [
            f"{first_few(names)} {'was' if len(names) == 1 else 'were'} {change}"
            for change, names in names_by_change.items()
            if names
        ]
        if earlier["method"] != self._method:
            clauses.append("the embedding model, the encoding or the software differs")
        return printable(f"The documents have changed: {'; '.join(clauses)}.")


def _search_with(embedding_model: str | None) -> SearchMethod:
    """Imports only the chosen search, because each one's libraries are slow to load."""
    if embedding_model:
        from specfed_mpi.documents.embeddings import EmbeddingSearch

        return EmbeddingSearch(embedding_model)
    from specfed_mpi.documents.keywords import KeywordSearch

    return KeywordSearch()


def _current_passages(
    path: str, encoding: str, cache: Cache, folder: IndexFolder, progress: ProgressLines
) -> tuple[PassageStore, str]:
    """Returns the passages, and the name that the cache has for their content."""
    faults, known_digests = Faults(path), read_record(folder.digests_path) or {}
    files, digests = list_files(Path(path).expanduser(), known_digests, faults, progress)
    if digests != known_digests:
        write_record(folder.digests_path, digests)
    method = cache.sign("passages", INDEX_FORMAT, encoding)
    entry = folder.find(method)
    passages = PassageStore.load(entry) if entry else PassageStore()
    is_stale = passages.digests() != {file.name: file.digest for file in files}
    if is_stale:
        passages = passages.updated(files, encoding, faults, progress)
    content = cache.sign("content", method, passages.digests())
    if is_stale:
        # This comes before any error, so that the good files are not read again after a repair.
        with folder.writing(method, content) as entry:
            passages.save(entry)
    faults.raise_if_any()
    if not passages:
        raise InputError(f"The folder {path} holds no documents. Hidden files do not count.")
    return passages, content


def open_corpus(
    path: str,
    *,
    embedding_model: str | None = None,
    encoding: str = "utf-8",
    on_progress: Callable[[str], None] = lambda line: None,
) -> Corpus:
    """Indexes what has changed since the last call. No error or progress line quotes a file."""
    if not os.path.exists(os.path.expanduser(path)):
        raise InputError(f"The documents {path} do not exist on this host, or cannot be reached.")
    try:
        encoding = codecs.lookup(encoding).name
    except LookupError:
        raise InputError(f"The encoding '{encoding}' is unknown.") from None
    root, cache_path = Path(path).expanduser().resolve(), cache_folder()
    if cache_path.resolve().is_relative_to(root):
        raise InputError(
            f"The documents {path} contain the folder for their index, {cache_path}. Name a "
            "folder that holds only documents, or set XDG_CACHE_HOME to a folder outside them."
        )
    progress, search = ProgressLines(on_progress), _search_with(embedding_model)
    try:
        cache = Cache(cache_path, progress)
        method = cache.sign("search", INDEX_FORMAT, encoding, search.method)
        with cache.index_folder(root) as folder:
            passages, content = _current_passages(path, encoding, cache, folder, progress)
            if not (entry := folder.find(method, content)):
                earlier = folder.find(method)
                with folder.writing(method, content) as entry:
                    search.build(passages, earlier, entry, progress)
            search.load(entry)
            folder.remove_all_but(content)
        return Corpus(passages, search, cache, method)
    except OSError as error:
        raise InputError(
            f"Cannot keep the documents' index in {cache_path} ({error.strerror or 'no space'}). "
            "Set XDG_CACHE_HOME to a folder that you can write to, with free space and file locks."
        ) from None
