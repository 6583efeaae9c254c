"""The first step of a start: each rank finds its model and reads its configuration."""

from typing import TYPE_CHECKING, Any

from specfed_mpi.engine.federation import Federation
from specfed_mpi.models.choice import Choice
from specfed_mpi.settings import Settings

if TYPE_CHECKING:
    from specfed_mpi.engine.deployment import Deployment


def describe(settings: Settings, federation: Federation, choices: list[Choice]) -> "Deployment":
    """choices: by rank. torch is imported only here, so that bad input is refused at once."""
    link, drafts = federation.link, list[Any]()
    greeting = [(settings.timeout, f"rank 0 on {link.host} (the server)")] * federation.size
    link.heartbeat.set_timeout(settings.timeout)
    for rank, machine in enumerate(federation.call("greet", greeting), 1):
        link.names[rank] = f"rank {rank} on {machine.host} ({settings.workers[rank - 1]})"

    def describe_draft() -> None:
        from specfed_mpi.models.loading import LocalModel

        drafts_at_all = (settings.gamma or settings.audit_k) and not settings.is_scoring
        if settings.draft != "none" and drafts_at_all:
            drafts.append(LocalModel(choices[0]))

    cards = federation.call("describe", [(choice,) for choice in choices[1:]], describe_draft)
    from specfed_mpi.engine.deployment import Deployment

    draft = drafts[0] if drafts else None
    return Deployment(settings, federation, cards, draft, choices[0].format_version)
