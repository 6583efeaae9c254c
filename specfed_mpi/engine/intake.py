"""Turns prompts into requests. A prompt that cannot run becomes a request with an error."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from specfed_mpi.engine.request import DRAFT, Request
from specfed_mpi.errors import InputError
from specfed_mpi.models.cache import Tokens
from specfed_mpi.models.card import Card
from specfed_mpi.models.chat import PromptEncoder
from specfed_mpi.models.text import Decoder
from specfed_mpi.models.vocabulary import Vocabulary
from specfed_mpi.prompts.conversations import Conversation
from specfed_mpi.prompts.layout import Prompt
from specfed_mpi.protocols.types import Penalties, Sampling, Terms
from specfed_mpi.settings import REQUEST_SETTINGS, Settings


class Intake:
    def __init__(
        self,
        settings: Settings,
        cards: dict[int, Card],
        vocabulary: Vocabulary,
        date: datetime,
        format_version: int | None = None,
    ) -> None:
        """cards: by worker, then the draft's. format_version: of the run being resumed."""
        self._settings, self._vocabulary = settings, vocabulary
        self._defaults = {name: getattr(settings, name) for name in REQUEST_SETTINGS}
        is_careful = format_version != 1
        self.encoders = {
            model: PromptEncoder(card, settings.chat == "auto", date, is_careful)
            for model, card in cards.items()
        }
        self._needs_everyone = bool(settings.audit_k) or format_version == 1
        self._decoder = Decoder(cards[0].tokenizer)

    def _workers(self, own: dict[str, Any]) -> list[int]:
        return [w for w, weight in enumerate(own["weights"]) if weight or self._needs_everyone]

    def render(self, prompt: Prompt) -> dict[str, str]:
        """By worker's name. Refuses what is wrong with a prompt's shape or settings."""
        own, conversation = self._defaults | prompt.settings, prompt.conversation(self._settings)
        self._penalties(own)
        encoders = (self.encoders[worker] for worker in self._workers(own))
        return {encoder.card.name: encoder.render(conversation) for encoder in encoders}

    def _penalties(self, own: dict[str, Any]) -> Penalties | None:
        bias = {int(token): amount for token, amount in own["logit_bias"].items()}
        if unknown := bias.keys() - self._vocabulary.members if bias else None:
            raise InputError(f"logit_bias names the token {min(unknown)}, which the workers lack.")
        kinds = (own[f"{kind}_penalty"] for kind in ("repetition", "presence", "frequency"))
        penalties = Penalties(next(kinds), next(kinds), next(kinds), tuple(sorted(bias.items())))
        return None if penalties == Penalties() else penalties

    def _healed(
        self, conversation: Conversation, workers: list[int]
    ) -> tuple[dict[int, list[int]], str]:
        """The continuation is common to all workers, so they heal a prompt alike or not at all."""
        if self._settings.heal == "on":
            found = {w: self.encoders[w].heal(conversation, self._decoder) for w in workers}
            ends = {healed and healed[1] for healed in found.values()}
            if len(ends) == 1 and (end := ends.pop()):
                return {worker: healed[0] for worker, healed in found.items() if healed}, end
        return {worker: self.encoders[worker].encode(conversation) for worker in workers}, ""

    def _request(self, prompt: Prompt, samples: list[int], own: dict[str, Any]) -> Request:
        if prompt.is_empty:
            raise InputError("The prompt is empty.")
        conversation = prompt.conversation(self._settings)
        tokens, healed = self._healed(conversation, self._workers(own))
        room = min(self.encoders[w].card.context - len(read) for w, read in tokens.items())
        if draft := self.encoders.get(DRAFT):
            with suppress(InputError):  # a prompt that the draft cannot read goes undrafted
                alike = healed and draft.heal(conversation, self._decoder)
                tokens[DRAFT] = alike[0] if alike else draft.encode(conversation)
        on_models = self._settings.temperature_on == "models"
        terms = Terms(
            Sampling(own["temperature"], on_models, own["top_k"], own["top_p"], own["min_p"]),
            tuple(own["weights"]),
            own["seed"],
            0 if "seed" in prompt.settings else prompt.index,
            self._penalties(own),
            healed,
        )
        distinct: dict[Tokens, Tokens] = {}  # so that equal prompts are one object
        shared = {m: distinct.setdefault(key := tuple(read), key) for m, read in tokens.items()}
        limit = own["max_new_tokens"]
        return Request(prompt, samples, terms, shared, limit, room, own["stop"], own["logprobs"])

    def requests(
        self, prompts: Iterable[Prompt], done: Container[tuple[int, int]] = ()
    ) -> Iterator[Request]:
        """done: (index, sample) of those to leave out."""
        for prompt in prompts:
            own = self._defaults | prompt.settings
            if samples := [n for n in range(own["samples"]) if (prompt.index, n) not in done]:
                try:
                    yield self._request(prompt, samples, own)
                except InputError as error:
                    yield Request(prompt, samples, error=str(error))
