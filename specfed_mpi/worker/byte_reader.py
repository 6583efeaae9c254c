"""Reads a model as bytes."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.models.passes.cache import Tokens, common_length
from specfed_mpi.models.passes.runner import Feed, Runner
from specfed_mpi.models.text.spelling import END, SYMBOLS, Speller
from specfed_mpi.protocols.types import Guess, evidence_of, lead_of
from specfed_mpi.transport.wire import Cover
from specfed_mpi.worker.adjusting import Context, LogitAdjuster
from specfed_mpi.worker.byte_text import ByteText, SideCuts, Tools, Wishes
from specfed_mpi.worker.cuts import Cutter, Masses, Reading
from specfed_mpi.worker.reader import (
    Answering,
    At,
    Guessing,
    Path,
    PathAnswers,
    Reader,
    Rows,
    WorkerSequence,
)

_LEAST_PROBABILITY = 1e-30  # of a token, so that any text can be read on
_PRODUCT_FLOOR = 1e-8  # of a byte, or the workers could rule out all of each other's
_LONGEST_WAY = 12  # bytes
_BYTES_AT_ONCE, _SHORTEST_STRIDE = 384, 12  # of long texts; each side cut takes a block of cache
_UNSETTLED = 8  # tokens that a correction may still change


class _Way(NamedTuple):
    """How a model would go on by itself, as far as its rows tell."""

    slot: int
    readings: list[Reading]  # before each guess, and maybe after the last
    guesses: list[Guess]


def _stride(texts: int) -> int:
    return max(_BYTES_AT_ONCE // texts, _SHORTEST_STRIDE)


def _useful(contexts: list[Tokens], tokens: Tokens) -> int:
    return max(common_length(context, tokens) for context in contexts)


class ByteReader(Reader):
    def __init__(
        self,
        runner: Runner,
        speller: Speller,
        alphabet: frozenset[int],
        tokens: NDArray[np.int64],
        context: int,
    ) -> None:
        """alphabet: the bytes that every worker can read. tokens: the runner's columns."""
        super().__init__(runner, tokens, np.arange(SYMBOLS), torch.device("cpu"))
        self._tools = Tools(speller, Cutter(speller, alphabet), SideCuts(speller))
        self._adjuster, self._context = LogitAdjuster(tokens), context
        self._columns = np.searchsorted(tokens, speller.order)
        self._texts: dict[int, ByteText] = {}
        self._scored: dict[int, list[torch.Tensor]] = {}  # given texts' logits
        speller.prepare()
        self._tools.cutter.prepare()

    def admit(self, slot: int, sequence: WorkerSequence) -> None:
        super().admit(slot, sequence)
        self._texts[slot] = ByteText(self._tools, sequence.prompt, sequence.params.healed.encode())

    def release(self, slot: int) -> None:
        super().release(slot)
        self._texts.pop(slot, None)
        self._scored.pop(slot, None)

    def clear(self) -> None:
        super().clear()
        self._texts.clear()
        self._scored.clear()

    def _committed(self, slot: int) -> bytes:
        return self._texts[slot].given + bytes(self.sequences[slot].committed)

    def _feeds(self, slot: int, wishes: Wishes) -> Iterator[tuple[Feed, list[Tokens]]]:
        """Chains of contexts, the longest first."""
        text, left = self._texts[slot], set(wishes)
        others = [*text.rows, *wishes]
        settled = min(common_length(others[0], other) for other in others) - _UNSETTLED
        room = self._context - len(text.prompt)
        for longest in sorted(wishes, key=len, reverse=True):
            chain, context = list[Tokens](), longest
            while context in left and (len(longest) <= room or not chain):
                left.remove(context)
                chain.insert(0, context)
                context = context[:-1]
            if (
                chain
            ):  # the server leaves room for more tokens than the tokenizer's own, not for any
                fitting = longest[max(len(longest) - room, 0) :]
                yield Feed(slot, fitting, len(chain), max(settled, 0)), chain

    @torch.inference_mode()
    def _run(self, wishes: dict[int, Wishes]) -> None:
        chains = [pair for slot, own in wishes.items() if own for pair in self._feeds(slot, own)]
        places = iter([(feed.slot, context) for feed, chain in chains for context in chain])
        for logits in self.runner.passes([feed for feed, _ in chains]):
            rows = list(islice(places, len(logits)))
            before = ((self.sequences[slot], context) for slot, context in rows)
            logits = self._adjuster(logits, [Context(s.params, s.prompt, c) for s, c in before])
            shares = logits.softmax(-1).clamp_(min=_LEAST_PROBABILITY).cpu().numpy()
            for (slot, context), row in zip(rows, shares, strict=True):
                is_bad = np.isnan(row[0])  # One bad logit makes its whole row NaN.
                row = self._tools.cutter.bad_row if is_bad else row.take(self._columns)
                self._texts[slot].rows[context] = wishes[slot][context], row

    def _settle(self, slot: int, text: bytes) -> None:
        if len(text) > self._texts[slot].base:
            contexts, cache = self._texts[slot].settle(text), self.runner.cache
            cache.prune(cache.sequences[slot], partial(_useful, contexts))

    def _reach(self, goals: list[tuple[int, bytes, int]]) -> list[int]:
        """For each (slot, text, length that must be read), how much of the text has been read.

        A pass runs what the whole text is likely to need, so one is mostly enough.
        """
        stride = _stride(len(goals))
        reached, behind = [-1] * len(goals), list(range(len(goals)))
        while behind:
            wishes: dict[int, Wishes] = {}
            for slot, text, _ in (goals[number] for number in behind):
                own, committed = self._texts[slot], self._committed(slot)
                part = text if own.base + stride >= len(committed) else text[: own.base + stride]
                length = own.advance(part, wishes.setdefault(slot, {}))
                self._settle(slot, committed[: max(length, 0)])
            self._run(wishes)
            for number in behind:
                reached[number] = self._texts[goals[number][0]].advance(goals[number][1])
            behind = [number for number in behind if reached[number] < goals[number][2]]
        return reached

    def _logits(self, slots: list[int], masses: list[Masses], texts: list[bytes]) -> torch.Tensor:
        shares = np.array(masses)
        shares /= shares.sum(1, keepdims=True)
        for row, (slot, text) in enumerate(zip(slots, texts, strict=True)):
            if self.sequences[slot].params.sampling.is_product:
                shares[row] += _PRODUCT_FLOOR * self._tools.cutter.mask(text)
        with np.errstate(divide="ignore"):
            return torch.from_numpy(np.log(shares).astype(np.float32))

    def _rows(self, places: list[tuple[int, Reading]]) -> Rows:
        slots, readings = [slot for slot, _ in places], [reading for _, reading in places]
        logits = self._logits(
            slots, [r.usable_masses for r in readings], [r.text for r in readings]
        )
        at = [At(slot, len(r.text) - len(self._texts[slot].given)) for slot, r in places]
        return Rows(logits, at)

    def _ways(self, starts: list[tuple[int, Reading]], guessing: Guessing) -> list[_Way]:
        going = ways = [_Way(slot, [reading], []) for slot, reading in starts]
        for step in range(1, _LONGEST_WAY + 1):
            if not going:
                break
            rows = self._rows([(way.slot, way.readings[-1]) for way in going])
            for way, guesses in zip(going, self.apply(rows, guessing), strict=True):
                if not guesses:
                    continue
                reading, guess = way.readings[-1], guesses[0]
                # A cut that has not been run is a rival of unknown byte.
                if rival := sum(cut.weight for cut in reading.unrun) / reading.total:
                    if rival >= guess.score:
                        continue
                    lead = evidence_of("draft", lead_of(guess.score, rival))
                    guess.evidence = min(guess.evidence, lead)
                way.guesses.append(guess)
                if guess.token != END:
                    way.readings.append(self._texts[way.slot].after(reading, guess.token))
            going = [way for way in going if len(way.readings) > step and way.readings[-1].total]
        return ways

    def draft(self, paths: list[Path], guessing: Guessing) -> list[list[list[Guess]]]:
        texts = [(slot, self._committed(slot) + bytes(guessed)) for slot, guessed, _ in paths]
        self._reach([(slot, text, len(text)) for slot, text in texts])
        starts = [(slot, self._texts[slot].readings[text]) for slot, text in texts]
        return [[[guess] for guess in way.guesses] for way in self._ways(starts, guessing)]

    def answer(
        self, paths: list[Path], answering: Answering, guessing: Guessing
    ) -> list[PathAnswers]:
        """Answers the positions that a pass reaches, and those on the model's own way."""
        goals = []
        for slot, guessed, _ in paths:
            committed = self._committed(slot)
            goals.append((slot, committed + bytes(guessed), len(committed)))
        answered = [
            [(slot, self._texts[slot].readings[text[:n]]) for n in range(first, reached + 1)]
            for (slot, text, _), path, reached in zip(goals, paths, self._reach(goals), strict=True)
            for first in [len(text) + 1 - path.wanted]
        ]
        if not (places := [place for own in answered for place in own]):
            return [PathAnswers([], Cover(0, 0, 0, []))] * len(paths)
        choices, forks = iter(self.apply(self._rows(places), guessing)), {}
        for number, own in enumerate(answered):
            text = goals[number][1]
            pairs = zip(own, islice(choices, len(own)), strict=True)
            agrees = [
                not guesses or text[len(reading.text) :][:1] == bytes([guesses[0].token])
                for (_, reading), guesses in pairs
            ]
            if False in agrees:
                forks[number] = agrees.index(False)
        starts = [answered[number][fork] for number, fork in forks.items()]
        ways, places, covers = dict(zip(forks, self._ways(starts, guessing), strict=True)), [], []
        for number, own in enumerate(answered):
            slot, readings, guesses = ways.get(number) or _Way(0, [], [])
            known = [(slot, reading) for reading in readings[1:] if reading.is_exact]
            way = [(guess.token, guess.evidence[1]) for guess in guesses]
            covers.append(Cover(len(own), forks.get(number, 0), len(known), way))
            places += own + known
        answers = iter(self.apply(self._rows(places), answering))
        return [PathAnswers(list(islice(answers, c.answered + c.known)), c) for c in covers]

    def read_texts(self, texts: dict[int, Tokens]) -> Iterator[torch.Tensor]:
        cutter, wholes = self._tools.cutter, {}
        for slot, text in texts.items():
            wholes[slot], self._scored[slot] = self._texts[slot].given + bytes(text), []
        stride = _stride(len(texts))
        while starts := {
            slot: start
            for slot, whole in wholes.items()
            if (start := len(self._committed(slot))) < len(whole)
        }:
            parts = {slot: wholes[slot][: start + stride] for slot, start in starts.items()}
            self._reach([(slot, part, len(part)) for slot, part in parts.items()])
            for slot, part in parts.items():
                read = [part[:n] for n in range(starts[slot], len(part) + 1)]
                readings = [self._texts[slot].readings[text] for text in read]
                masses = list(map(cutter.in_hindsight, readings, readings[1:]))
                self._scored[slot] += self._logits([slot] * len(masses), masses, read[:-1])
                self.commit(slot, list(part[starts[slot] :]))
                self._settle(slot, part)
        return (torch.stack(self._scored[slot]) for slot in texts)

    def _recalled(self, slot: int, position: int) -> torch.Tensor:
        if slot in self._scored:
            return self._scored[slot][position]
        text = self._texts[slot]
        reading = text.readings[self._committed(slot)[: len(text.given) + position]]
        return self._rows([(slot, reading)]).logits[0]

    def recall(self, at: list[At]) -> Rows:
        return Rows(torch.stack([self._recalled(slot, position) for slot, position, _ in at]), at)
