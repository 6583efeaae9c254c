"""Turns prompts and their texts into windows to score."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from specfed_mpi.engine.byte_sequence import SLACK
from specfed_mpi.engine.intake import Intake
from specfed_mpi.engine.request import Request
from specfed_mpi.engine.scoring import ScoreRequest, Text, Window
from specfed_mpi.engine.units import ByteUnit
from specfed_mpi.errors import InputError
from specfed_mpi.models.text.spelling import Speller
from specfed_mpi.prompts.prompt import Prompt

Contexts = dict[int, list[int]]  # Each worker's number gives its tokens of the prompt.


class _EncodedText:
    """A text is encoded once, so that a window's cost does not depend on its place."""

    def __init__(self, speller: Speller, text: str) -> None:
        self._speller, self._text = speller, text
        encoding = speller.encode(text)
        self.ids, offsets = encoding.ids, encoding.offsets
        self.starts = [start for start, _ in offsets]  # These offsets count characters.
        self._ends = [end for _, end in offsets]

    def count_before(self, offset: int) -> int:
        """Counts the tokens that start before a character."""
        return bisect_left(self.starts, offset)

    def last_tokens(self, end: int, count: int) -> list[int]:
        """Returns at least the last `count` tokens of `text[:end]`, or else all of them."""
        whole = min(bisect_right(self._ends, end), len(self.ids) - 1)
        earliest = max(whole - 2 * count, 0)  # What is encoded again may take fewer tokens.
        while whole > earliest and self._ends[whole - 1] > self.starts[whole]:
            whole -= 1  # The two tokens share a character.
        rest = self._speller.encode(self._text[self.starts[whole] : end]).ids
        return [*self.ids[earliest:whole], *rest]


class ScoreIntake:
    def __init__(self, intake: Intake, on_progress: Callable[[], None] = lambda: None) -> None:
        """`on_progress` is called for each window, so that a long text is not taken for a hang."""
        self._intake, self._on_progress = intake, on_progress

    def _contexts(self, prompt: Prompt, workers: list[int]) -> tuple[Contexts, set[str]]:
        """Returns the prompt's tokens, and the white space that workers expect before the text.

        That space comes from a template or from a raw prompt's end, and starts the next token.
        """
        encoders, settings = self._intake.encoders, self._intake.settings
        if prompt.token_ids:
            return self._intake.given_tokens(prompt, workers, spare=0), {""}
        if prompt.is_empty:
            return {worker: encoders[worker].start() for worker in workers}, {""}
        conversations = {worker: prompt.conversation(settings, worker) for worker in workers}
        parts = {w: encoders[w].without_end_space(conversations[w]) for w in workers}
        end_spaces, end_space = {space for _, space in parts.values()}, ""
        if settings.heal == "on" and len(end_spaces) == 1:
            conversations, end_space = {w: parts[w][0] for w in workers}, end_spaces.pop()
        contexts = {w: encoders[w].encode(conversations[w]) for w in workers}

        def spell(tokens: list[int]) -> bytes:
            return self._intake.decoder(tokens).encode()

        spaces = (
            encoders[w].space_before_text(conversations[w], contexts[w], spell) for w in workers
        )
        return contexts, {space + end_space for space in spaces}

    def _windows(self, request: Request, contexts: Contexts, tokens: list[int]) -> Iterator[Window]:
        """The first window follows the whole prompt. A later one follows as much as fits."""
        sizes = {worker: self._intake.encoders[worker].card.context for worker in contexts}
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

    def _byte_windows(self, request: Request, text: str, unit: ByteUnit) -> Iterator[Window]:
        """A window ends where some worker's context is full. A later one follows half a context."""

        @cache
        def encoded(speller: Speller, given: str) -> _EncodedText:
            self._on_progress()
            return _EncodedText(speller, given + text)

        splits = {worker: encoded(unit.spellers[worker], "") for worker in request.rooms}
        start, before = 0, request
        while start < len(text):
            self._on_progress()
            end = len(text)
            for worker, split in splits.items():
                if (beyond := split.count_before(start) + before.rooms[worker]) < len(split.ids):
                    end = min(end, split.starts[beyond])
            if end < len(text):  # Every tokenizer starts a token at a space.
                space = text.rfind(" ", (start + end) // 2 + 1, end + 1)
                end = space if space > 0 else max(end, start + 1)
            counts = [s.count_before(end) - s.count_before(start) for s in splits.values()]
            yield Window(before, list(text[start:end].encode()), max(counts) + SLACK, counts[0])
            before, start = replace(request, tokens={}, given={}, rooms={}), end
            for worker, prompt in request.tokens.items() if end < len(text) else ():
                size, given = self._intake.encoders[worker].card.context, request.given[worker]
                read = encoded(unit.spellers[worker], given).last_tokens(
                    len(given) + end, size // 2
                )
                before.tokens[worker] = (*prompt, *read)[-(size // 2) :]
                before.rooms[worker] = size - len(before.tokens[worker]) - SLACK

    def _normalised(self, text: str, workers: Iterable[int], unit: ByteUnit) -> str:
        """A model has seen only text that passed its normaliser, which also runs on tokens."""
        readings = {}
        for speller, worker in {unit.spellers[worker]: worker for worker in workers}.items():
            self._on_progress()
            readings[worker] = speller.normalised(text)
        if len(set(readings.values())) > 1:
            worker = next(worker for worker, reading in readings.items() if reading != text)
            raise InputError(
                f"The tokenizer of {self._intake.encoders[worker].card.name} changes this text, "
                "and another worker's reads it differently. Normalise the text first, most "
                "often to Unicode's NFC."
            )
        return readings.popitem()[1]

    def _in_bytes(self, request: Request, content: str, unit: ByteUnit) -> Text:
        first, given = unit.spellers[0], request.prompt.reference_token_ids
        try:
            text = first.spell(given).decode() if given else content
        except UnicodeDecodeError:
            raise InputError("reference_token_ids start or end inside a character.") from None
        if unknown := set(text.encode()) - unit.members:
            raise InputError(f"The text has the byte 0x{min(unknown):02X}, which a worker lacks.")
        if not (text := text if given else self._normalised(text, request.tokens, unit)):
            raise InputError("The text is empty.")
        return Text(content, first.encode(text).ids, list(self._byte_windows(request, text, unit)))

    def _in_tokens(
        self, prompt: Prompt, text: str, contexts: Contexts, spaces: set[str]
    ) -> list[int]:
        worker = next(iter(contexts))
        encoder, context = (
            self._intake.encoders[worker],
            [] if prompt.is_empty else contexts[worker],
        )
        tokens, *others = (
            prompt.reference_token_ids
            or encoder.continuation(context, space + text, self._intake.decoder)
            for space in spaces
        )
        if any(other != tokens for other in others):
            raise InputError(
                "The workers' chat templates put different white space before a reply, so the "
                "text has no tokens that suit them all. Add --unit byte."
            )
        if unknown := set(tokens) - self._intake.unit.members:
            raise InputError(f"The text has the token {min(unknown)}, which a worker lacks.")
        if not tokens:
            raise InputError(f"The text has no tokens for {encoder.card.name}.")
        return tokens

    def _texts(
        self, prompt: Prompt, contents: list[str], settings: dict[str, Any]
    ) -> Iterator[Text]:
        intake, workers = self._intake, self._intake.workers(settings)
        if not contents and not prompt.reference_token_ids:
            raise InputError("There is no text to score.")
        if prompt.is_empty:  # It may still hold white space, a template's text or a system message.
            messages = (
                m for w in workers for m in prompt.conversation(intake.settings, w).messages
            )
            prompt = replace(prompt, is_empty=not any(message["content"] for message in messages))
        if isinstance(intake.unit, ByteUnit):
            request = intake.on_bytes(prompt, [], settings)
            yield from (self._in_bytes(request, text, intake.unit) for text in contents or [""])
            return
        contexts, spaces = self._contexts(prompt, workers)
        request = Request(
            prompt, [], intake.params(prompt, settings), logprobs=settings["logprobs"]
        )
        for content in contents or [""]:
            tokens = self._in_tokens(prompt, content, contexts, spaces)
            yield Text(content, tokens, list(self._windows(request, contexts, tokens)))

    def score_requests(
        self, prompts: Iterable[Prompt], done: Container[tuple[int, int]]
    ) -> Iterator[ScoreRequest]:
        """Leaves out the samples whose (index, sample) is in `done`."""
        for prompt in prompts:
            for sample in range(prompt.count_samples(self._intake.settings)):
                if (prompt.index, sample) not in done:
                    contents = prompt.choices or prompt.references[sample : sample + 1]
                    try:
                        texts = list(self._texts(prompt, contents, self._intake.own(prompt)))
                        yield ScoreRequest(prompt, sample, texts)
                    except InputError as error:
                        yield ScoreRequest(prompt, sample, error=str(error))
