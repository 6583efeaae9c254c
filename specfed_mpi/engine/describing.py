"""The first step of a start: each rank finds its model and reads its configuration."""

from typing import TYPE_CHECKING, Any

from specfed_mpi.engine.federation import Federation
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.settings import DEFAULT_DRAFT, DEFAULT_WORKERS, Settings
from specfed_mpi.system.launch import large_imports
from specfed_mpi.system.machine import Machine, this_machine

if TYPE_CHECKING:
    from specfed_mpi.engine.deployment import Deployment

_THIN_BATCH = 8  # sequences. A CPU has no rows to spare for more.
_PAYING_TOKENS = 1000  # in thin batches, over which the default draft saves what it takes to load


def wants_draft(settings: Settings, machines: list[Machine], samples: int | None) -> bool:
    """machines: by rank. samples: of the whole job, if known."""
    if settings.draft == "none" or settings.is_scoring or not (settings.gamma or settings.audit_k):
        return False
    is_default = (settings.draft, settings.workers) == (DEFAULT_DRAFT, DEFAULT_WORKERS)
    is_optional = settings.is_exact and settings.gamma == "auto" and not settings.audit_k
    if samples is None or not (is_default and is_optional):
        return True
    # The smaller default worker guesses nearly as cheaply as the draft. With a core for each rank,
    # though, the draft loads while the workers do, and costs no time.
    if machines[0].cores >= len(machines) or len({(m.host, m.cpus) for m in machines}) > 1:
        return True
    is_thin = settings.batch_size != "auto" and settings.batch_size <= _THIN_BATCH
    thin_samples = samples if is_thin else min(samples, _THIN_BATCH)  # or the job's last few
    return thin_samples * settings.max_new_tokens >= _PAYING_TOKENS


def describe(
    settings: Settings, federation: Federation, specs: list[ModelSpec], samples: int | None = None
) -> "Deployment":
    """choices: by rank. torch is imported only here, so that bad input is refused at once."""
    link, drafts = federation.link, list[Any]()
    greeting = [(settings.timeout, f"rank 0 on {link.host} (the server)")] * federation.size
    link.heartbeat.set_timeout(settings.timeout)
    machines = [this_machine(), *federation.call("greet", greeting)]
    for rank, name in enumerate(settings.workers, 1):
        link.names[rank] = f"rank {rank} on {machines[rank].host} ({name})"

    def import_and_describe_draft() -> None:
        with large_imports():
            import specfed_mpi.engine.deployment  # noqa: F401

            if wants_draft(settings, machines, samples):
                from specfed_mpi.models.loading import LocalModel

                drafts.append(LocalModel(specs[0]))

    cards = federation.call("describe", [(c,) for c in specs[1:]], import_and_describe_draft)
    from specfed_mpi.engine.deployment import Deployment

    draft = drafts[0] if drafts else None
    return Deployment(settings, federation, cards, draft)
