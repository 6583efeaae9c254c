"""Opens the documents of a rank's workers in a thread, so that the server can show progress."""

import threading
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from specfed_mpi.errors import JobEnd
from specfed_mpi.settings import Settings
from specfed_mpi.transport.set_up import DocumentsConfig, DocumentsSummary, IndexingState

if TYPE_CHECKING:
    from specfed_mpi.documents.corpus import Corpus

_REPORT_SECONDS = 3.0


def documents_config(settings: Settings, worker: int) -> DocumentsConfig | None:
    options = settings.passage_template, settings.embedding_model, settings.encoding
    return DocumentsConfig(path, *options) if (path := settings.documents_of(worker)) else None


class Indexing:
    def __init__(self, configs: list[DocumentsConfig | None]) -> None:
        """`configs` has an entry for each worker on the rank."""
        self._configs, self._progress = configs, list[str]()
        self._done = Future[None]()
        self.corpora: list[Corpus | None] = []
        self.has_documents = any(configs)
        if configs:
            threading.Thread(target=self._open_all, daemon=True).start()

    def _open(self, config: DocumentsConfig) -> Corpus:
        from specfed_mpi.documents.corpus import open_corpus

        return open_corpus(
            config.path,
            embedding_model=config.embedding_model,
            encoding=config.encoding,
            on_progress=lambda line: self._progress.append(f"{config.path}: {line}"),
        )

    def _open_all(self) -> None:
        try:
            self.corpora = [config and self._open(config) for config in self._configs]
        except JobEnd as error:
            self._done.set_exception(error)
        except BaseException as error:  # A library's message might quote a document.
            self._done.set_exception(JobEnd(f"Indexing failed with a {type(error).__name__}."))
        else:
            self._done.set_result(None)

    def wait_briefly(self) -> IndexingState:
        """Raises the error of a corpus that cannot be opened."""
        if not wait([self._done], _REPORT_SECONDS).done:
            lines, self._progress = self._progress[-1:], []
            return IndexingState(lines, None)
        self._done.result()
        summaries = [
            DocumentsSummary(one.version, one.file_count, one.passage_count) if one else None
            for one in self.corpora
        ]
        return IndexingState([], summaries)

    def sources_of(self, place: int) -> tuple[Corpus | None, str]:
        """Returns a worker's corpus, if it has one, and the template for its passages."""
        config = self._configs[place] if self._configs else None
        return (self.corpora[place], config.template) if config else (None, "")
