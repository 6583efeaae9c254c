"""Has each worker open its documents. The server learns only their size and their version."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict

from specfed_mpi.engine.federation import Federation
from specfed_mpi.settings import Settings
from specfed_mpi.transport.set_up import DocumentsSummary
from specfed_mpi.worker.host import WorkerHost
from specfed_mpi.worker.indexing import documents_config


class WorkersDocuments:
    def __init__(self, settings: Settings, federation: Federation) -> None:
        self._configs = [documents_config(settings, w) for w in range(len(settings.workers))]
        self._settings, self._federation = settings, federation
        self._summaries: dict[int, DocumentsSummary | None] = {}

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
        found = {worker: one._asdict() for worker, one in self._summaries.items() if one}
        for worker, offer in self._federation.offers.items():
            if offer.model.documents:
                found[worker] = asdict(offer.model.documents)
        return [found.get(worker) for worker in range(len(self._configs))] if found else []

    def name_changes(self, earlier: list[dict[str, Any] | None]) -> str:
        """Asks the workers which files differ from an earlier `description`.

        No round may be in flight.
        """
        if not (earlier and any(self._configs)):
            return ""
        pairs = zip(earlier, self.description(), strict=True)
        versions = [old["version"] if old and old != new else None for old, new in pairs]
        federation = self._federation
        replies = federation.call(WorkerHost.name_changes, federation.for_ranks(versions))
        changes, paths = sorted(federation.from_ranks(replies).items()), self._settings.documents
        return "".join(
            f"\n  {paths[worker]}: {sentence}" for worker, sentence in changes if sentence
        )
