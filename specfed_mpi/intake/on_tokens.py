"""Makes requests for workers that share one vocabulary."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from specfed_mpi.errors import InputError
from specfed_mpi.grammars.lexicon import Lexicon
from specfed_mpi.intake.base import Intake, RunSettings
from specfed_mpi.intake.constraints import RowSettings
from specfed_mpi.models.card import Card
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.text.decoding import Decoder
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.protocols.types import Penalties
from specfed_mpi.sequences.request import DRAFT, Request
from specfed_mpi.sequences.scoring import Text, Window

Contexts = dict[int, list[int]]  # Each worker's number gives its tokens of the prompt.


class TokenIntake(Intake):
    def __init__(
        self,
        run: RunSettings,
        cards: dict[int, Card],
        lexicon: Lexicon,
        members: set[int],
        translate: Callable[[int], Tokens] | None,
    ) -> None:
        """`members` are the ensemble's ids. `translate` gives the draft's tokens for one."""
        super().__init__(run, cards, lexicon)
        self._members, self._translate = members, translate
        self._decoder = Decoder(cards[0].tokenizer)
        self._draft_decoder = Decoder(cards.get(DRAFT, cards[0]).tokenizer)

    def _check_penalties(self, penalties: Penalties, row: RowSettings) -> None:
        for token, _ in penalties.bias:
            if token not in self._members:
                raise InputError(f"logit_bias names the token {token}, which the workers lack.")

    def _rooms(self, contexts: Contexts) -> dict[int, int]:
        return {w: self.encoders[w].card.context - len(tokens) for w, tokens in contexts.items()}

    def _prompt_tokens(self, prompt: Prompt, workers: list[int]) -> tuple[Contexts, str]:
        """Also returns the healed text. All workers write one continuation, so all heal or none."""
        if prompt.token_ids:
            return {worker: self._given_tokens(prompt, worker, spare=1) for worker in workers}, ""
        read = {worker: prompt.conversation(self.settings, worker) for worker in workers}
        if self.settings.heal == "on":
            found = {w: self.encoders[w].heal(read[w], self._decoder) for w in workers}
            ends = {healed and healed[1] for healed in found.values()}
            if len(ends) == 1 and (end := ends.pop()):
                return {worker: healed[0] for worker, healed in found.items() if healed}, end
        return {worker: self.encoders[worker].encode(read[worker]) for worker in workers}, ""

    def _draft_tokens(self, prompt: Prompt, worker: int, is_healed: bool) -> list[int]:
        """The draft reads what this worker reads, through the draft's chat template."""
        draft, conversation = self.encoders[DRAFT], prompt.conversation(self.settings, worker)
        if prompt.token_ids and self._translate:
            given = prompt.token_ids[worker % len(prompt.token_ids)]
            return draft.checked([one for token in given for one in self._translate(token)])
        healed = is_healed and draft.heal(conversation, self._draft_decoder)
        return healed[0] if healed else draft.encode(conversation)

    def _request(self, prompt: Prompt, samples: list[int], row: RowSettings) -> Request:
        tokens, healed = self._prompt_tokens(prompt, self._workers(row))
        request = Request(
            prompt, samples, self._params(prompt, row, healed), {}, row["max_new_tokens"]
        )
        request.stops, request.logprobs, request.rooms = (
            row["stop"],
            row["logprobs"],
            self._rooms(tokens),
        )
        if DRAFT in self.encoders:
            with suppress(InputError):  # A prompt that the draft cannot read goes undrafted.
                tokens[DRAFT] = self._draft_tokens(prompt, self._heaviest(row), bool(healed))
        distinct: dict[Tokens, Tokens] = {}  # Equal prompts become one object, to save memory.
        request.tokens = {m: distinct.setdefault(key := tuple(t), key) for m, t in tokens.items()}
        return request

    def _spell(self, tokens: list[int]) -> bytes:
        return self._decoder(tokens).encode()

    def _reply_space(self, request: Request, row: RowSettings) -> str:
        """A SentencePiece model starts its reply with a space, and should be left to do so."""
        if request.prompt.token_ids or not request.tokens:
            return ""
        spaces = {
            self.encoders[w].space_before_text(
                request.prompt.conversation(self.settings, w), list(request.tokens[w]), self._spell
            )
            for w in self._workers(row)
        }
        return spaces.pop() if len(spaces) == 1 else ""

    def _contexts(self, prompt: Prompt, workers: list[int]) -> tuple[Contexts, set[str]]:
        """Returns the prompt's tokens, and the white space that workers expect before the text.

        That space comes from a template or from a raw prompt's end, and starts the next token.
        """
        encoders, settings = self.encoders, self.settings
        if prompt.token_ids:
            return {worker: self._given_tokens(prompt, worker, spare=0) for worker in workers}, {""}
        if prompt.is_empty:
            return {worker: encoders[worker].start() for worker in workers}, {""}
        conversations = {worker: prompt.conversation(settings, worker) for worker in workers}
        parts = {w: encoders[w].without_end_space(conversations[w]) for w in workers}
        end_spaces, end_space = {space for _, space in parts.values()}, ""
        if settings.heal == "on" and len(end_spaces) == 1:
            conversations, end_space = {w: parts[w][0] for w in workers}, end_spaces.pop()
        contexts = {w: encoders[w].encode(conversations[w]) for w in workers}
        spaces = (
            encoders[w].space_before_text(conversations[w], contexts[w], self._spell)
            for w in workers
        )
        return contexts, {space + end_space for space in spaces}

    def _windows(self, request: Request, contexts: Contexts, tokens: list[int]) -> Iterator[Window]:
        """The first window follows the whole prompt. A later one follows as much as fits."""
        sizes = {worker: self.encoders[worker].card.context for worker in contexts}
        wholes = {worker: (*context, *tokens) for worker, context in contexts.items()}
        start, end = 0, min(sizes[w] + 1 - len(context) for w, context in contexts.items())
        while start < len(tokens):
            self._on_progress()
            scored, before = tokens[start:end], {}
            for worker, context in contexts.items():
                stop, room = len(context) + start, sizes[worker] + 1 - len(scored)
                before[worker] = wholes[worker][max(stop - room, 0) : stop]
            yield Window(replace(request, tokens=before), scored, len(scored) - 1, len(scored))
            start, end = end, end + min(sizes.values())

    def _in_tokens(
        self, prompt: Prompt, text: str, contexts: Contexts, spaces: set[str]
    ) -> list[int]:
        worker = next(iter(contexts))
        encoder, context = (
            self.encoders[worker],
            [] if prompt.is_empty else contexts[worker],
        )
        tokens, *others = (
            prompt.reference_token_ids or encoder.continuation(context, space + text, self._decoder)
            for space in spaces
        )
        if any(other != tokens for other in others):
            raise InputError(
                "The workers' chat templates put different white space before a reply, so the "
                "text has no tokens that suit them all. Add --unit byte."
            )
        if unknown := set(tokens) - self._members:
            raise InputError(f"The text has the token {min(unknown)}, which a worker lacks.")
        if not tokens:
            raise InputError(f"The text has no tokens for {encoder.card.name}.")
        return tokens

    def _texts(self, prompt: Prompt, contents: list[str], row: RowSettings) -> Iterator[Text]:
        contexts, spaces = self._contexts(prompt, self._workers(row))
        request = Request(prompt, [], self._params(prompt, row), logprobs=row["logprobs"])
        request.rooms = self._rooms(contexts)
        for content in contents:
            tokens = self._in_tokens(prompt, content, contexts, spaces)
            yield Text(content, tokens, list(self._windows(request, contexts, tokens)))
