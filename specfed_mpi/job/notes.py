"""Finds the notes that a user should read before a run. None of them stops the run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.sequences.request import DRAFT
from specfed_mpi.settings import Settings, flag

if TYPE_CHECKING:
    from specfed_mpi.engine.deployment import Deployment
    from specfed_mpi.intake.base import Intake
    from specfed_mpi.models.card import Card

# Each of these settings does nothing at the value given here.
_NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


def _unused_sampling(card: Card, settings: Settings) -> str:
    """Returns the flags that the model's generation config suggests and the user has not set."""
    return " ".join(
        f"{flag(name)} {value}"
        for name, neutral in _NEUTRAL.items()
        if (value := card.generation_config.get(name)) not in (None, neutral)
        and name not in settings.model_fields_set
        and (settings.temperature or name == "repetition_penalty")
    )


def notes(
    settings: Settings, deployment: Deployment, intake: Intake, examples: list[Prompt]
) -> Iterator[str]:
    yield from deployment.unit.notes
    generates = not settings.is_scoring
    if generates and settings.is_exact and settings.draft == "none" and settings.gamma != 0:
        yield "There is no draft model. One named with --draft can speed up small batches."
    has_filters = settings.top_k or settings.min_p or (settings.top_p or 1) < 1
    compresses = settings.audit_k or settings.protocol not in ("exact", "dense")
    if has_filters and compresses and settings.temperature:
        yield (
            "--top-k, --top-p and --min-p cut each model's tail before compression, which "
            "shrinks epsilon. The paper's K is --uplink-k (or --audit-k), not --top-k."
        )
    for model, card in deployment.cards.items():
        for warning in card.warnings:
            yield f"transformers warns of the tokenizer of {card.name}: {warning}"
        if generates and model != DRAFT and (flags := _unused_sampling(card, settings)):
            yield f"The generation config of {card.name} asks for {flags}, which is not used."
    if any(deployment.cards[w].tokenizer.chat_template for w in settings.sites):
        if settings.chat == "auto" and any(not (p.is_raw or p.token_ids) for p in examples):
            yield "Each site applies its private chat template, in place of the stand-in shown."
        return
    templates = "".join(e.template for model, e in intake.encoders.items() if model != DRAFT)
    for prompt in examples:
        for name in prompt.conversation(settings).arguments:
            if name not in templates:
                yield f"No worker's chat template reads the argument '{name}'."
