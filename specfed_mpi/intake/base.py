"""What tokens and bytes have in common: a prompt's settings, its weights and its question."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from typing import NamedTuple

from msgspec import json

from specfed_mpi.errors import InputError
from specfed_mpi.grammars.lexicon import Lexicon
from specfed_mpi.intake.constraints import Constraints, RowSettings
from specfed_mpi.models.card import Card
from specfed_mpi.models.text.chat import PromptEncoder
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.protocols.types import Penalties, Sampling, SamplingParams
from specfed_mpi.router import read_router
from specfed_mpi.sequences.request import Request, Retrieval
from specfed_mpi.sequences.scoring import ScoreRequest, Text
from specfed_mpi.settings import CONSTRAINTS, REQUEST_SETTINGS, Settings
from specfed_mpi.transport.messages import SearchPrompt

_OF_A_GRAMMAR = {*CONSTRAINTS, "tools", "tool_choice", "parallel_tool_calls"}


class RunSettings(NamedTuple):
    """What all the prompts of a job or a library call share."""

    settings: Settings
    date: datetime  # Chat templates see this date.
    imposed: RowSettings | None = None  # These settings beat even a row's.
    on_progress: Callable[[], None] = lambda: None  # A long text must not look like a hang.


class Intake(ABC):
    def __init__(self, run: RunSettings, cards: dict[int, Card], lexicon: Lexicon) -> None:
        """`cards` has each worker's card, and the draft's."""
        self.settings, self._date, self._on_progress = run.settings, run.date, run.on_progress
        self._defaults = {name: getattr(run.settings, name) for name in REQUEST_SETTINGS}
        if not run.settings.weighting:
            has_documents = any(card.has_documents for card in cards.values())
            self._defaults["weighting"] = "prompt" if has_documents else "fixed"
        self._imposed, self._uses_templates = run.imposed or {}, run.settings.chat == "auto"
        self.encoders = {
            model: PromptEncoder(card, self._uses_templates, run.date)
            for model, card in cards.items()
        }
        self._constraints = Constraints(run.settings, cards, lexicon)
        self.router_at = cache(partial(read_router, workers=run.settings.workers))

    @abstractmethod
    def _request(self, prompt: Prompt, samples: list[int], row: RowSettings) -> Request: ...

    @abstractmethod
    def _texts(self, prompt: Prompt, contents: list[str], row: RowSettings) -> Iterator[Text]: ...

    @abstractmethod
    def _check_penalties(self, penalties: Penalties, row: RowSettings) -> None: ...

    def _row_settings(self, prompt: Prompt) -> RowSettings:
        row = self._defaults | prompt.settings | self._imposed
        has_weights = "weights" in prompt.settings or "weights" in self._imposed
        if row["router"] and not has_weights:
            row["weights"] = self.router_at(row["router"]).weights(prompt.content)
        if row["weighting"] == "prompt" and (min(row["weights"]) < 0 or self.settings.audit_k):
            raise InputError(
                "Weighting by the prompt works with neither negative weights nor --audit-k. "
                "Add --weighting fixed."
            )
        return row

    def _workers(self, row: RowSettings) -> list[int]:
        """An audit reads every worker, and any other run only those that have a weight."""
        return [w for w, weight in enumerate(row["weights"]) if weight or self.settings.audit_k]

    def _heaviest(self, row: RowSettings) -> int:
        """The draft reads this worker's prompt."""
        return max(self._workers(row), key=row["weights"].__getitem__)

    def render(self, prompt: Prompt) -> dict[str, str]:
        """Gives the text that each worker reads. Refuses a wrong shape or wrong settings."""
        self._params(prompt, row := self._row_settings(prompt))
        # A row's own constraint fails that row alone.
        if not self.settings.is_scoring and prompt.settings.keys().isdisjoint(_OF_A_GRAMMAR):
            self._constrain(Request(prompt, []), row)
        return {
            self.settings.worker_name(w): self.encoders[w].render(
                prompt.conversation(self.settings, w)
            )
            for w in self._workers(row)
            if not prompt.token_ids
        }

    def _penalties(self, row: RowSettings) -> Penalties | None:
        bias = sorted((int(token), amount) for token, amount in row["logit_bias"].items())
        kinds = (row[f"{kind}_penalty"] for kind in ("repetition", "presence", "frequency"))
        penalties = Penalties(next(kinds), next(kinds), next(kinds), tuple(bias))
        if penalties == Penalties():
            return None
        self._check_penalties(penalties, row)
        return penalties

    def _params(self, prompt: Prompt, row: RowSettings, healed: str = "") -> SamplingParams:
        is_product = row["combine"] == "product"
        # Tempering a product's models is the same as tempering the product.
        on_models = self.settings.temperature_on == "models" and not is_product
        filters = row["top_k"], row["top_p"], row["min_p"]
        return SamplingParams(
            Sampling(row["temperature"], on_models, *filters, is_product),
            tuple(row["weights"]),
            row["seed"],
            0 if "seed" in prompt.settings else prompt.index,
            self._penalties(row),
            healed,
            score_temperature=self.settings.score_temperature,
        )

    def _given_tokens(self, prompt: Prompt, worker: int, spare: int) -> list[int]:
        given = prompt.token_ids or []
        return self.encoders[worker].checked(given[worker % len(given)], spare)

    def _needs_private_template(self, prompt: Prompt, worker: int) -> bool:
        encoder = self.encoders[worker]
        is_chat = not (prompt.is_raw or prompt.token_ids or prompt.is_empty)
        return encoder.card.is_site and bool(encoder.template) and is_chat

    def _retrieval(self, prompt: Prompt, row: RowSettings) -> Retrieval | None:
        """Names the workers that build their prompts: to search, weigh or apply a template."""
        settings, must_weigh = self.settings, row["weighting"] == "prompt"
        workers = self._workers(row)
        owners = [
            w for w in workers if settings.documents_of(w) or self.encoders[w].card.has_documents
        ]
        askers = workers if must_weigh else owners
        workers = [w for w in workers if w in askers or self._needs_private_template(prompt, w)]
        if not workers:
            return None
        conversations = {worker: prompt.conversation(settings, worker) for worker in workers}
        if prompt.token_ids or not all(conversations[w].question.strip() for w in askers):
            raise InputError(
                "Documents and weighting by the prompt need a question: a prompt of text, or a "
                "message from the user."
            )
        prompts = {
            worker: json.encode(SearchPrompt(conversation, self._uses_templates, self._date))
            for worker, conversation in conversations.items()
        }
        return Retrieval(prompts, bool(owners), must_weigh)

    def _reply_space(self, request: Request, row: RowSettings) -> str:
        """Returns white space that a constrained reply must start with, and that is then cut."""
        return ""

    def _constrain(self, request: Request, row: RowSettings) -> None:
        prompt, workers = (
            request.prompt,
            sorted(self._workers(row), key=lambda w: -row["weights"][w]),
        )
        is_chat = bool(self.encoders[workers[0]].template) and not (
            prompt.is_raw or prompt.token_ids
        )
        conversation, tokens = prompt.conversation(self.settings, workers[0]), request.tokens
        request.reply = self._constraints.reply_format(
            row, workers, conversation, is_chat, tokens.get(workers[0], ())
        )
        grammar, healed, request.choices = self._constraints.grammar(
            row, request.reply, request.params.healed, lambda: self._reply_space(request, row)
        )
        if grammar:
            request.params = request.params._replace(grammar=grammar, healed=healed)

    def _complete(self, parts: list[Request], prompt: Prompt, row: RowSettings) -> None:
        retrieval = self._retrieval(prompt, row)
        varies = row["router"] or row["weighting"] == "prompt" or "weights" in prompt.settings
        for part in parts:
            part.retrieval, part.has_own_weights = retrieval, bool(varies)

    def requests(
        self, prompts: Iterable[Prompt], done: Container[tuple[int, int]] = ()
    ) -> Iterator[Request]:
        """Leaves out the samples whose (index, sample) is in `done`."""
        for prompt in prompts:
            count = prompt.count_samples(self.settings)
            if samples := [n for n in range(count) if (prompt.index, n) not in done]:
                try:
                    if prompt.is_empty:
                        raise InputError("The prompt is empty.")
                    request = self._request(prompt, samples, row := self._row_settings(prompt))
                    self._constrain(request, row)
                    self._complete([request], prompt, row)
                except InputError as error:
                    request = Request(prompt, samples, error=str(error))
                yield request

    def _score_request(self, prompt: Prompt, sample: int) -> ScoreRequest:
        contents, row = (
            prompt.choices or prompt.references[sample : sample + 1],
            self._row_settings(prompt),
        )
        if not contents and not prompt.reference_token_ids:
            raise InputError("There is no text to score.")
        read = prompt
        if prompt.is_empty:  # It may still hold white space, a template's text or a system message.
            conversations = (prompt.conversation(self.settings, w) for w in self._workers(row))
            has_text = any(m["content"] for one in conversations for m in one.messages)
            read = replace(prompt, is_empty=not has_text)
        request = ScoreRequest(prompt, sample, list(self._texts(read, contents or [""], row)))
        self._complete(request.parts, read, row)
        if request.parts[0].retrieval and len(request.windows) > len(request.texts):
            raise InputError(
                "With documents, weighting by the prompt or a site's chat template, a text must "
                "fit the context whole."
            )
        return request

    def score_requests(
        self, prompts: Iterable[Prompt], done: Container[tuple[int, int]] = ()
    ) -> Iterator[ScoreRequest]:
        """Leaves out the samples whose (index, sample) is in `done`."""
        for prompt in prompts:
            for sample in range(prompt.count_samples(self.settings)):
                if (prompt.index, sample) not in done:
                    try:
                        request = self._score_request(prompt, sample)
                    except InputError as error:
                        request = ScoreRequest(prompt, sample, error=str(error))
                    yield request
