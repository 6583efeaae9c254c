"""Turns prompts and their texts into windows to score."""

from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import Any

from specfed_mpi.engine.byte_sequence import SLACK
from specfed_mpi.engine.intake import Intake
from specfed_mpi.engine.request import Request
from specfed_mpi.engine.scoring import ScoreRequest, Text, Window
from specfed_mpi.engine.units import ByteUnit
from specfed_mpi.errors import InputError
from specfed_mpi.prompts.prompt import Prompt

Contexts = dict[int, list[int]]  # by worker


class ScoreIntake:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake

    def _contexts(self, prompt: Prompt, workers: list[int]) -> tuple[Contexts, str]:
        """And the white space that a raw prompt hands over, since it starts the next token."""
        encoders, settings = self._intake.encoders, self._intake.settings
        if prompt.token_ids:
            return self._intake.given_tokens(prompt, workers, spare=0), ""
        if prompt.is_empty:
            return {worker: encoders[worker].start() for worker in workers}, ""
        whole = {worker: prompt.conversation(settings, worker) for worker in workers}
        parts = {worker: encoders[worker].without_end_space(own) for worker, own in whole.items()}
        spaces = {space for _, space in parts.values()}
        if settings.heal == "on" and len(spaces) == 1:
            return {w: encoders[w].encode(own) for w, (own, _) in parts.items()}, spaces.pop()
        return {worker: encoders[worker].encode(own) for worker, own in whole.items()}, ""

    def _windows(self, request: Request, contexts: Contexts, tokens: list[int]) -> Iterator[Window]:
        """The first follows the whole prompt. A later one follows as much as fits before it."""
        sizes = {worker: self._intake.encoders[worker].card.context for worker in contexts}
        start, end = 0, min(sizes[w] + 1 - len(context) for w, context in contexts.items())
        while start < len(tokens):
            own = tokens[start:end]
            before = {
                worker: tuple([*context, *tokens[:start]][len(own) - sizes[worker] - 1 :])
                for worker, context in contexts.items()
            }
            yield Window(replace(request, tokens=before), own, len(own) - 1, len(own))
            start, end = end, end + min(sizes.values())

    def _byte_windows(self, request: Request, text: str, unit: ByteUnit) -> Iterator[Window]:
        """Each ends where some worker's context is full. A later one follows half a context."""
        encoders, start, before = self._intake.encoders, 0, request
        encodings = {worker: unit.spellers[worker].encode(text) for worker in request.rooms}
        starts = {w: [first for first, _ in own.offsets] for w, own in encodings.items()}
        while start < len(text):
            lasts = {w: bisect_left(own, start) + before.rooms[w] for w, own in starts.items()}
            end = min(
                (starts[w][n] for w, n in lasts.items() if n < len(starts[w])), default=len(text)
            )
            if end < len(text):  # before a space, where every tokenizer starts a token
                end = max(text.rfind(" ", (start + end) // 2 + 1, end + 1), 0) or max(
                    end, start + 1
                )
            counts = [bisect_left(own, end) - bisect_left(own, start) for own in starts.values()]
            yield Window(before, list(text[start:end].encode()), max(counts) + SLACK, counts[0])
            before, start = replace(request, tokens={}, given={}, rooms={}), end
            for worker, prompt in request.tokens.items() if end < len(text) else ():
                size = encoders[worker].card.context
                read = unit.spellers[worker].encode(request.given[worker] + text[:end]).ids
                before.tokens[worker] = (*prompt, *read)[-(size // 2) :]
                before.rooms[worker] = size - len(before.tokens[worker]) - SLACK

    def _in_bytes(self, request: Request, content: str, unit: ByteUnit) -> Text:
        first, given = unit.spellers[0], request.prompt.reference_token_ids
        try:
            text = first.spell(given).decode() if given else content
        except UnicodeDecodeError:
            raise InputError("reference_token_ids start or end inside a character.") from None
        if unknown := set(text.encode()) - unit.members:
            raise InputError(f"The text has the byte 0x{min(unknown):02X}, which a worker lacks.")
        if not text:
            raise InputError("The text is empty.")
        return Text(content, first.encode(text).ids, list(self._byte_windows(request, text, unit)))

    def _texts(self, prompt: Prompt, contents: list[str], own: dict[str, Any]) -> Iterator[Text]:
        intake, workers = self._intake, self._intake.workers(own)
        if not contents and not prompt.reference_token_ids:
            raise InputError("There is no text to score.")
        if isinstance(intake.unit, ByteUnit):
            request = intake.on_bytes(prompt, [], own)
            yield from (self._in_bytes(request, text, intake.unit) for text in contents or [""])
            return
        contexts, space = self._contexts(prompt, workers)
        request = Request(prompt, [], intake.params(prompt, own), logprobs=own["logprobs"])
        encoder = intake.encoders[workers[0]]
        for content in contents or [""]:
            tokens = prompt.reference_token_ids or encoder.continuation(
                [] if prompt.is_empty else contexts[workers[0]], space + content, intake.decoder
            )
            if unknown := set(tokens) - intake.unit.members:
                raise InputError(f"The text has the token {min(unknown)}, which a worker lacks.")
            if not tokens:
                raise InputError(f"The text has no tokens for {encoder.card.name}.")
            yield Text(content, tokens, list(self._windows(request, contexts, tokens)))

    def score_requests(
        self, prompts: Iterable[Prompt], done: Container[tuple[int, int]]
    ) -> Iterator[ScoreRequest]:
        """done: (index, sample) of those to leave out."""
        for prompt in prompts:
            for sample in range(prompt.count_samples(self._intake.settings)):
                if (prompt.index, sample) not in done:
                    contents = prompt.choices or prompt.references[sample : sample + 1]
                    try:
                        texts = list(self._texts(prompt, contents, self._intake.own(prompt)))
                        yield ScoreRequest(prompt, sample, texts)
                    except InputError as error:
                        yield ScoreRequest(prompt, sample, error=str(error))
