"""Has each worker open its documents. The server learns only their size and their version."""

from collections.abc import Callable
from typing import Any

from specfed_mpi.engine.federation import Federation
from specfed_mpi.settings import Settings
from specfed_mpi.transport.set_up import DocumentsConfig, DocumentsSummary
from specfed_mpi.worker.host import WorkerHost


class WorkersDocuments:
    def __init__(self, settings: Settings, federation: Federation) -> None:
        options = settings.passage_template, settings.embedding_model, settings.encoding
        paths = map(settings.documents_of, range(len(settings.workers)))
        self._configs = [DocumentsConfig(path, *options) if path else None for path in paths]
        self._settings, self._federation = settings, federation
        self._summaries: list[DocumentsSummary | None] = []

    def open(self, report: Callable[[str], None]) -> None:
        """Waits until every worker has its index, and passes on their lines of progress."""
        federation = self._federation
        if any(self._configs):
            federation.call(WorkerHost.open_documents, federation.for_ranks(self._configs))
        while any(self._configs) and not self._summaries:
            states = federation.call(WorkerHost.await_documents)
            for line in (line for state in states for line in state.progress):
                report(line)
            finished = [state.summaries for state in states if state.summaries is not None]
            if len(finished) == len(states):
                self._summaries = federation.from_ranks(finished)

    def description(self) -> list[dict[str, Any] | None]:
        """Has an entry for each worker, or none at all if no worker has documents."""
        return [summary and summary._asdict() for summary in self._summaries]

    def name_changes(self, earlier: list[dict[str, Any] | None]) -> str:
        """Asks the workers which files differ from an earlier `description`.

        No round may be in flight.
        """
        pairs = zip(earlier, self.description(), strict=True)
        versions = [old["version"] if old and old != new else None for old, new in pairs]
        federation = self._federation
        replies = federation.call(WorkerHost.name_changes, federation.for_ranks(versions))
        changes = zip(self._settings.documents, federation.from_ranks(replies), strict=True)
        return "".join(f"\n  {path}: {sentence}" for path, sentence in changes if sentence)
