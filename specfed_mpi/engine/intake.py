"""Turns prompts into requests. A prompt that cannot run becomes a request with an error."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from specfed_mpi.engine.byte_sequence import SLACK
from specfed_mpi.engine.request import DRAFT, Request
from specfed_mpi.engine.units import ByteUnit, Unit
from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.text.chat import PromptEncoder
from specfed_mpi.models.text.decoding import Decoder
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.protocols.types import Penalties, Sampling, SamplingParams
from specfed_mpi.settings import REQUEST_SETTINGS, Settings

Own = dict[str, Any]  # a request's settings


class Intake:
    def __init__(
        self,
        settings: Settings,
        cards: dict[int, Card],
        unit: Unit,
        date: datetime,
        imposed: Own | None = None,
    ) -> None:
        """cards: by worker, then the draft's.

        imposed: settings that beat even a row's own.
        """
        self.settings, self.unit, self._imposed = settings, unit, imposed or {}
        self._defaults = {name: getattr(settings, name) for name in REQUEST_SETTINGS}
        self.encoders = {
            model: PromptEncoder(card, settings.chat == "auto", date)
            for model, card in cards.items()
        }
        self._needs_everyone = bool(settings.audit_k)
        self.decoder = unit.decoder
        self._draft_decoder = Decoder(cards.get(DRAFT, cards[0]).tokenizer)

    def own(self, prompt: Prompt) -> Own:
        return self._defaults | prompt.settings | self._imposed

    def workers(self, own: Own) -> list[int]:
        return [w for w, weight in enumerate(own["weights"]) if weight or self._needs_everyone]

    def render(self, prompt: Prompt) -> dict[str, str]:
        """By worker's name and rank. Refuses what is wrong with a prompt's shape or settings."""
        self.params(prompt, own := self.own(prompt))
        if prompt.token_ids:
            return {}
        return {
            f"{self.encoders[w].card.name} (rank {w + 1})": self.encoders[w].render(
                prompt.conversation(self.settings, w)
            )
            for w in self.workers(own)
        }

    def _penalties(self, own: Own) -> Penalties | None:
        bias = {int(token): amount for token, amount in own["logit_bias"].items()}
        if bias and isinstance(self.unit, ByteUnit):
            raise InputError("logit_bias names token ids, which mean nothing on bytes (--unit).")
        if unknown := bias.keys() - self.unit.members if bias else None:
            raise InputError(f"logit_bias names the token {min(unknown)}, which the workers lack.")
        kinds = (own[f"{kind}_penalty"] for kind in ("repetition", "presence", "frequency"))
        penalties = Penalties(next(kinds), next(kinds), next(kinds), tuple(sorted(bias.items())))
        if penalties == Penalties():
            return None
        if own["logprobs"] is not None and isinstance(self.unit, ByteUnit):
            raise InputError(
                "logprobs are taken before penalties, and on bytes (--unit) a penalty changes how "
                "the text is read. Use one or the other."
            )
        return penalties

    def params(self, prompt: Prompt, own: Own, healed: str = "") -> SamplingParams:
        is_product = own["combine"] == "product"
        on_models = self.settings.temperature_on == "models" and not is_product  # the same there
        filters = own["top_k"], own["top_p"], own["min_p"]
        return SamplingParams(
            Sampling(own["temperature"], on_models, *filters, is_product),
            tuple(own["weights"]),
            own["seed"],
            0 if "seed" in prompt.settings else prompt.index,
            self._penalties(own),
            healed,
        )

    def given_tokens(
        self, prompt: Prompt, workers: list[int], spare: int = 1
    ) -> dict[int, list[int]]:
        given, unit = prompt.token_ids or [], self.unit
        if isinstance(unit, ByteUnit) and len(given) == 1 and unit.has_several_tokenizers:
            raise InputError("The workers' tokenizers differ, so give prompt_token_ids for each.")
        return {w: self.encoders[w].checked(given[w % len(given)], spare) for w in workers}

    def _tokens(self, prompt: Prompt, workers: list[int]) -> tuple[dict[int, list[int]], str]:
        """The continuation is common to all workers, so they heal a prompt alike or not at all."""
        if prompt.token_ids:
            return self.given_tokens(prompt, workers), ""
        read = {worker: prompt.conversation(self.settings, worker) for worker in workers}
        if self.settings.heal == "on":
            found = {w: self.encoders[w].heal(read[w], self.decoder) for w in workers}
            ends = {healed and healed[1] for healed in found.values()}
            if len(ends) == 1 and (end := ends.pop()):
                return {worker: healed[0] for worker, healed in found.items() if healed}, end
        return {worker: self.encoders[worker].encode(read[worker]) for worker in workers}, ""

    def _draft_tokens(self, prompt: Prompt, worker: int, is_healed: bool) -> list[int]:
        """The draft reads what this worker reads, through its own template."""
        draft, conversation = self.encoders[DRAFT], prompt.conversation(self.settings, worker)
        if prompt.token_ids:
            assert not isinstance(self.unit, ByteUnit)
            given = prompt.token_ids[worker % len(prompt.token_ids)]
            return draft.checked([own for token in given for own in self.unit.translate(token)])
        healed = is_healed and draft.heal(conversation, self._draft_decoder)
        return healed[0] if healed else draft.encode(conversation)

    def _before_bytes(self, prompt: Prompt, model: int, worker: int) -> tuple[list[int], str]:
        """A model's tokens of a worker's prompt, and the white space that it must write first."""
        assert isinstance(self.unit, ByteUnit)
        encoder, spell = self.encoders[model], self.unit.spellers[model].spell
        if prompt.token_ids:
            tokens = self.given_tokens(prompt, [worker], spare=0)[worker]
            if self.unit.spellers[model] is not self.unit.spellers[worker]:
                text = self.unit.spellers[worker].spell(tokens).decode(errors="ignore")
                tokens = self.unit.spellers[model].encode(text).ids
            return encoder.checked(tokens, spare=0), ""
        conversation, space = (
            None if prompt.is_empty else prompt.conversation(self.settings, worker),
            "",
        )
        if conversation and self.settings.heal == "on":
            conversation, space = encoder.without_end_space(conversation)
        tokens = encoder.encode(conversation) if conversation else encoder.start()
        return tokens, encoder.space_before_text(conversation, tokens, spell) + space

    def on_bytes(self, prompt: Prompt, samples: list[int], own: Own) -> Request:
        assert isinstance(self.unit, ByteUnit)
        request = Request(prompt, samples, self.params(prompt, own), {}, own["max_new_tokens"])
        request.stops, request.logprobs = own["stop"], own["logprobs"]
        for worker in (workers := self.workers(own)):
            tokens, given = self._before_bytes(prompt, worker, worker)
            spare = len(self.unit.spellers[worker].encode(given)) + SLACK
            self.encoders[worker].checked(tokens, spare + 1)
            request.tokens[worker], request.given[worker] = tuple(tokens), given
            request.rooms[worker] = self.encoders[worker].card.context - len(tokens) - spare
        if DRAFT in self.encoders and samples:
            with suppress(InputError):
                heaviest = max(workers, key=own["weights"].__getitem__)
                tokens, request.given[DRAFT] = self._before_bytes(prompt, DRAFT, heaviest)
                request.tokens[DRAFT] = tuple(tokens)
        request.spelled = self.unit.spellers[workers[0]].spell(request.tokens[workers[0]])
        return request

    def _request(self, prompt: Prompt, samples: list[int], own: Own) -> Request:
        if prompt.is_empty:
            raise InputError("The prompt is empty.")
        if isinstance(self.unit, ByteUnit):
            return self.on_bytes(prompt, samples, own)
        tokens, healed = self._tokens(prompt, self.workers(own))
        room = min(self.encoders[w].card.context - len(read) for w, read in tokens.items())
        if DRAFT in self.encoders:
            with suppress(InputError):  # a prompt that the draft cannot read goes undrafted
                heaviest = max(tokens, key=own["weights"].__getitem__)
                tokens[DRAFT] = self._draft_tokens(prompt, heaviest, bool(healed))
        distinct: dict[Tokens, Tokens] = {}  # so that equal prompts are one object
        shared = {m: distinct.setdefault(key := tuple(read), key) for m, read in tokens.items()}
        params, limit = self.params(prompt, own, healed), own["max_new_tokens"]
        return Request(prompt, samples, params, shared, limit, room, own["stop"], own["logprobs"])

    def requests(
        self, prompts: Iterable[Prompt], done: Container[tuple[int, int]] = ()
    ) -> Iterator[Request]:
        """done: (index, sample) of those to leave out."""
        for prompt in prompts:
            own = self.own(prompt)
            if samples := [n for n in range(own["samples"]) if (prompt.index, n) not in done]:
                try:
                    yield self._request(prompt, samples, own)
                except InputError as error:
                    yield Request(prompt, samples, error=str(error))
