"""Reads a model as tokens."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from weakref import WeakValueDictionary

import torch

from specfed_mpi.grammars.lexicon import Lexicon
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.passes.runner import Feed, Runner
from specfed_mpi.protocols.types import Guess
from specfed_mpi.worker.adjusting import Context, LogitAdjuster
from specfed_mpi.worker.reader import Answering, At, Guessing, Path, PathAnswers, Reader, Rows

Held = tuple[Tokens, torch.Tensor, int]  # These are a path's tokens, a pass's logits and a row.


class TokenReader(Reader):
    def __init__(
        self,
        runner: Runner,
        lexicon: Lexicon,
        device: torch.device,
        misfits: Callable[[str], torch.Tensor],
        translate: Callable[[int], Tokens] | None,
        context: int,
    ) -> None:
        """`misfits` gives the mask [V] of the tokens that do not start with a text.

        A draft has `translate`, which gives its tokens for one of the workers' tokens.
        """
        super().__init__(runner, lexicon.ids, lexicon, device)
        self._adjuster = LogitAdjuster(lexicon.ids, misfits)
        self._translate, self._context = translate, context
        self._translated: dict[int, Tokens] = {}
        # Logits are held for later questions, by slot and position. The rest are computed again.
        self._held: dict[int, dict[int, list[Held]]] = {}
        self._text_starts: dict[int, int] = {}  # A scored text follows this many committed tokens.
        self._alive = WeakValueDictionary[int, torch.Tensor]()  # A pass lives while any row does.

    def release(self, slot: int) -> None:
        super().release(slot)
        self._held.pop(slot, None)
        self._translated.pop(slot, None)
        self._text_starts.pop(slot, None)

    def clear(self) -> None:
        super().clear()
        self._held.clear()
        self._translated.clear()
        self._text_starts.clear()

    def _passes(self, feeds: list[Feed], at: list[At]) -> Iterator[Rows]:
        start = 0
        for logits in self.runner.passes(feeds):
            yield Rows(logits, at[start : (start := start + len(logits))])

    def _hold(self, rows: Rows) -> Rows:
        size = sum(logits.nbytes for logits in self._alive.values()) + rows.logits.nbytes
        if size <= self.limits.held:
            self._alive[id(rows.logits)] = rows.logits
            for row, (slot, position, tokens) in enumerate(rows.at):
                held = self._held.setdefault(slot, {})
                held.setdefault(position, []).append((tokens, rows.logits, row))
        return rows

    def _read(self, feeds: list[Feed]) -> Iterator[Rows]:
        at = [
            At(slot, position, tokens)
            for slot, tokens, wanted, _ in feeds
            for position in range(len(tokens) + 1 - wanted, len(tokens) + 1)
        ]
        return map(self._hold, self._passes(feeds, at))

    def answer(
        self, paths: list[Path], answering: Answering, guessing: Guessing | None
    ) -> list[PathAnswers]:
        feeds = []
        for slot, guessed, wanted in paths:
            committed = self.sequences[slot].committed
            if held := self._held.get(slot):
                self._held[slot] = {at: rows for at, rows in held.items() if at >= len(committed)}
            feeds.append(Feed(slot, committed + guessed, wanted, len(committed)))
        answers = iter([one for rows in self._read(feeds) for one in self.apply(rows, answering)])
        return [PathAnswers(list(islice(answers, path.wanted))) for path in paths]

    def read_texts(self, texts: dict[int, Tokens]) -> Iterator[torch.Tensor]:
        feeds = []
        for slot, text in texts.items():
            self._held.pop(slot, None)  # No question about an earlier piece can follow.
            self._text_starts[slot] = len(self.sequences[slot].committed)
            self.commit(slot, text)
            read = self.sequences[slot].committed[:-1]
            feeds.append(Feed(slot, read, len(text), len(read)))
        return (rows.logits for rows in self._read(feeds))

    def recall(self, at: list[At]) -> Rows:
        places = [(slot, position + self._text_starts.get(slot, 0)) for slot, position, _ in at]
        at, found = [At(slot, n, self.sequences[slot].committed[:n]) for slot, n in places], {}
        for number, (slot, position, committed) in enumerate(at):
            for tokens, logits, row in self._held.get(slot, {}).get(position, ()):
                if tokens[:position] == committed:
                    found[number] = logits[row]
        if lost := [number for number in range(len(at)) if number not in found]:
            again = self.runner.logits([Feed(at[n].slot, at[n].symbols, 1) for n in lost])
            found.update(zip(lost, again, strict=True))
        return Rows(torch.stack([found[number] for number in range(len(at))]), at)

    def commit(self, slot: int, symbols: Sequence[int]) -> None:
        super().commit(slot, symbols)
        if self._translate:
            tokens = chain.from_iterable(map(self._translate, symbols))
            self._translated[slot] = (*self._translated.get(slot, ()), *tokens)

    def draft(self, paths: list[Path], guessing: Guessing) -> list[list[Guess]]:
        assert self._translate
        feeds, at = [], []
        for slot, guessed, _ in paths:
            sequence, settled = self.sequences[slot], self._translated[slot]
            tokens = (*settled, *chain.from_iterable(map(self._translate, guessed)))
            feeds.append(
                Feed(slot, tokens[: self._context - len(sequence.prompt)], 1, len(settled))
            )
            at.append(
                At(slot, len(sequence.committed) + len(guessed), sequence.committed + guessed)
            )
        found = (one for rows in self._passes(feeds, at) for one in self.apply(rows, guessing))
        return [[guess] if guess else [] for guess in found]

    def _adjusted(self, logits: torch.Tensor, at: list[At]) -> torch.Tensor:
        contexts = []
        for slot, position, tokens in at:
            sequence = self.sequences[slot]
            contexts.append(Context(sequence.params, sequence.prompt, tokens[:position]))
        return self._adjuster(logits, contexts)
