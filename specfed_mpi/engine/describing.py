"""The first step of a start: each rank finds its model and reads its configuration."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from specfed_mpi.engine.federation import Federation
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.settings import Settings
from specfed_mpi.system.launch import large_imports
from specfed_mpi.worker.host import WorkerHost

if TYPE_CHECKING:
    from specfed_mpi.engine.deployment import Deployment


def _wants_draft(settings: Settings) -> bool:
    has_use = not settings.is_scoring and bool(settings.gamma or settings.audit_k)
    return has_use and settings.draft != "none"


def describe(
    settings: Settings,
    federation: Federation,
    specs: list[ModelSpec],
    report: Callable[[str], None] = lambda line: None,
) -> Deployment:
    """`specs` has the draft's and then each worker's. `report` is given news of the sites.

    torch is imported only here, so that bad input is refused at once.
    """
    link, drafts, (draft_spec, *worker_specs) = federation.link, list[Any](), specs
    link.heartbeat.set_timeout(settings.timeout)
    federation.open_to_sites(settings, report)
    greeting = settings.timeout, f"rank 0 on {link.host} (the server)"
    machines = federation.call(WorkerHost.greet, [greeting] * len(federation.ranks))
    for rank, (machine, workers) in enumerate(zip(machines, federation.ranks, strict=True), 1):
        models = ", ".join(dict.fromkeys(settings.workers[worker] for worker in workers))
        link.names[rank] = f"rank {rank} on {machine.host} ({models})"

    def import_and_describe_draft() -> None:
        with large_imports():
            import specfed_mpi.engine.deployment  # noqa: F401

            if _wants_draft(settings):
                from specfed_mpi.models.loading import LocalModel

                drafts.append(LocalModel(draft_spec))

    arguments = federation.for_ranks(worker_specs)
    cards = federation.call(WorkerHost.describe, arguments, import_and_describe_draft)
    from specfed_mpi.engine.deployment import Deployment

    return Deployment(settings, federation, federation.from_ranks(cards), next(iter(drafts), None))
