"""Lets prompts into the batch as places and cache memory come free."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.models.cache import BLOCK, blocks_for
from specfed_mpi.models.text import Decoder, PromptEncoder, TextStream
from specfed_mpi.prompts.columns import Prompt
from specfed_mpi.server.sequence import Sequence, View
from specfed_mpi.settings import Settings

_PROMPT_TOKENS_PER_ROUND = 1024  # keeps a round short, and so the answer to a signal quick


@dataclass
class SequenceMaker:
    settings: Settings
    workers: list[PromptEncoder]
    draft: PromptEncoder | None
    end_tokens: set[int]
    decoder: Decoder

    def _tokenize(self, prompt: Prompt) -> tuple[list[list[int]], list[int] | None, int]:
        """The workers' prompts, the draft's, and the most tokens that may follow."""
        if prompt.is_empty:
            raise InputError("The prompt is empty.")
        messages = prompt.messages(self.settings.system)
        prompts = [encoder.encode(messages) for encoder in self.workers]
        room = min(e.card.context - len(p) for e, p in zip(self.workers, prompts, strict=True))
        drafts = None
        with suppress(InputError):  # a prompt that the draft cannot read goes undrafted
            drafts = self.draft.encode(messages) if self.draft else None
        return prompts, drafts, min(room, self.settings.max_new_tokens)

    def sequences(
        self,
        prompts: Iterable[Prompt],
        done: set[tuple[int, int]],
        on_error: Callable[[Prompt, list[int], str], None],
    ) -> Iterator[Sequence]:
        for prompt in prompts:
            samples = [n for n in range(self.settings.samples) if (prompt.index, n) not in done]
            if not samples:
                continue
            try:
                tokens, drafts, limit = self._tokenize(prompt)
            except InputError as error:
                on_error(prompt, samples, str(error))
                continue
            for sample in samples:
                views, draft = list(map(View, tokens)), View(drafts) if drafts else None
                text = TextStream(self.decoder, self.settings.stop)
                yield Sequence(prompt, sample, views, draft, limit, self.end_tokens, text)


class Admission:
    """Reserves each sequence's greatest possible length, so that no cache can overflow."""

    def __init__(self, waiting: Iterator[Sequence], batch_size: int, blocks: int) -> None:
        self.active: list[Sequence] = []
        self._waiting, self._next = waiting, next(waiting, None)
        self._free_slots = list(reversed(range(batch_size)))
        self._blocks = self._free_blocks = blocks

    @staticmethod
    def _need(sequence: Sequence) -> int:
        return blocks_for(max(len(view.prompt) for view in sequence.views) + sequence.limit)

    def refill(self) -> None:
        budget = _PROMPT_TOKENS_PER_ROUND
        while (sequence := self._next) and self._free_slots and budget > 0:
            need = self._need(sequence)
            if need > self._blocks:
                raise JobEnd(
                    f"Prompt {sequence.prompt.index} needs a cache of {need * BLOCK} tokens, and "
                    f"there is room for {self._blocks * BLOCK}. Resume with more memory or "
                    "a larger --cache-tokens, or lower --max-new-tokens in a new run."
                )
            if need > self._free_blocks:
                return
            self._free_blocks -= need
            if not self.active or self.active[-1].prompt is not sequence.prompt:
                budget -= len(sequence.workers[0].prompt)
            sequence.slot, sequence.admitted_at = self._free_slots.pop(), time.perf_counter()
            self.active.append(sequence)
            self._next = next(self._waiting, None)

    def take_finished(self) -> list[Sequence]:
        finished = [sequence for sequence in self.active if sequence.finish_reason]
        for sequence in finished:
            self.active.remove(sequence)
            self._free_slots.append(sequence.slot)
            self._free_blocks += self._need(sequence)
        return finished
