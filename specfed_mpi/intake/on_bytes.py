"""Makes requests for workers that agree on bytes, each reading with its tokenizer."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache

from specfed_mpi.errors import InputError
from specfed_mpi.grammars.lexicon import Lexicon
from specfed_mpi.intake.base import Intake, RunSettings
from specfed_mpi.intake.constraints import RowSettings
from specfed_mpi.models.card import Card
from specfed_mpi.models.text.spelling import Speller
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.protocols.types import Penalties
from specfed_mpi.sequences.byte_sequence import SLACK
from specfed_mpi.sequences.request import DRAFT, Request
from specfed_mpi.sequences.scoring import Text, Window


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


class ByteIntake(Intake):
    def __init__(
        self,
        run: RunSettings,
        cards: dict[int, Card],
        lexicon: Lexicon,
        members: set[int],
        spellers: dict[int, Speller],
    ) -> None:
        """`members` are the bytes that all workers have. Equal tokenizers share a speller."""
        super().__init__(run, cards, lexicon)
        self._members, self._spellers = members, spellers
        self._has_one_tokenizer = len({one for m, one in spellers.items() if m != DRAFT}) == 1

    def _check_penalties(self, penalties: Penalties, row: RowSettings) -> None:
        if penalties.bias:
            raise InputError("logit_bias names token ids, which mean nothing on bytes (--unit).")
        if row["logprobs"] is not None:
            raise InputError(
                "logprobs are taken before penalties, and on bytes (--unit) a penalty changes how "
                "the text is read. Use one or the other."
            )

    def _prompt_tokens(self, prompt: Prompt, model: int, worker: int) -> tuple[list[int], str]:
        """Returns a model's tokens of a worker's prompt, and the white space to write first."""
        encoder, speller = self.encoders[model], self._spellers[model]
        if prompt.token_ids:
            if len(prompt.token_ids) == 1 and not self._has_one_tokenizer:
                raise InputError(
                    "The workers' tokenizers differ, so give prompt_token_ids for each."
                )
            tokens = self._given_tokens(prompt, worker, spare=0)
            if speller is not self._spellers[worker]:
                text = self._spellers[worker].spell(tokens).decode(errors="ignore")
                tokens = speller.encode(text).ids
            return encoder.checked(tokens, spare=0), ""
        conversation = None if prompt.is_empty else prompt.conversation(self.settings, worker)
        space = ""
        if conversation and self.settings.heal == "on":
            conversation, space = encoder.without_end_space(conversation)
        tokens = encoder.encode(conversation) if conversation else encoder.start()
        return tokens, encoder.space_before_text(conversation, tokens, speller.spell) + space

    def _request(self, prompt: Prompt, samples: list[int], row: RowSettings) -> Request:
        request = Request(prompt, samples, self._params(prompt, row), {}, row["max_new_tokens"])
        request.stops, request.logprobs = row["stop"], row["logprobs"]
        for worker in (workers := self._workers(row)):
            tokens, given = self._prompt_tokens(prompt, worker, worker)
            spare = len(self._spellers[worker].encode(given)) + SLACK
            self.encoders[worker].checked(tokens, spare + 1)
            request.tokens[worker], request.given[worker] = tuple(tokens), given
            request.rooms[worker] = self.encoders[worker].card.context - len(tokens) - spare
        if DRAFT in self.encoders and samples:
            with suppress(InputError):  # A prompt that the draft cannot read goes undrafted.
                tokens, request.given[DRAFT] = self._prompt_tokens(
                    prompt, DRAFT, self._heaviest(row)
                )
                request.tokens[DRAFT] = tuple(tokens)
        request.spelled = self._spellers[workers[0]].spell(request.tokens[workers[0]])
        return request

    def _windows(self, request: Request, text: str) -> Iterator[Window]:
        """A window ends where some worker's context is full. A later one follows half a context."""

        @cache
        def encoded(speller: Speller, given: str) -> _EncodedText:
            self._on_progress()
            return _EncodedText(speller, given + text)

        splits = {worker: encoded(self._spellers[worker], "") for worker in request.rooms}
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
                size, given = self.encoders[worker].card.context, request.given[worker]
                read = encoded(self._spellers[worker], given).last_tokens(
                    len(given) + end, size // 2
                )
                before.tokens[worker] = (*prompt, *read)[-(size // 2) :]
                before.rooms[worker] = size - len(before.tokens[worker]) - SLACK

    def _normalised(self, text: str, workers: Iterable[int]) -> str:
        """A model has seen only text that passed its normaliser, which also runs on tokens."""
        readings = {}
        for speller, worker in {self._spellers[worker]: worker for worker in workers}.items():
            self._on_progress()
            readings[worker] = speller.normalised(text)
        if len(set(readings.values())) > 1:
            worker = next(worker for worker, reading in readings.items() if reading != text)
            raise InputError(
                f"The tokenizer of {self.encoders[worker].card.name} changes this text, "
                "and another worker's reads it differently. Normalise the text first, most "
                "often to Unicode's NFC."
            )
        return readings.popitem()[1]

    def _in_bytes(self, request: Request, content: str) -> Text:
        first, given = self._spellers[0], request.prompt.reference_token_ids
        try:
            text = first.spell(given).decode() if given else content
        except UnicodeDecodeError:
            raise InputError("reference_token_ids start or end inside a character.") from None
        if unknown := set(text.encode()) - self._members:
            raise InputError(f"The text has the byte 0x{min(unknown):02X}, which a worker lacks.")
        if not (text := text if given else self._normalised(text, request.tokens)):
            raise InputError("The text is empty.")
        return Text(content, first.encode(text).ids, list(self._windows(request, text)))

    def _texts(self, prompt: Prompt, contents: list[str], row: RowSettings) -> Iterator[Text]:
        request = self._request(prompt, [], row)
        return (self._in_bytes(request, content) for content in contents)
