"""Reads a model as bytes. docs/tokenizers.md explains cuts, and how a round runs them."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.grammars.lexicon import ByteLexicon
from specfed_mpi.models.passes.cache import CachedSequence, Tokens, common_length
from specfed_mpi.models.passes.runner import Feed, Runner
from specfed_mpi.models.text.spelling import END, Speller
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

_LEAST_PROBABILITY = 1e-30  # Every token has at least this, so that any text can be read.
_PRODUCT_FLOOR = 1e-8  # Every valid byte has this in a product, or workers could rule out all.
_LONGEST_WAY = 12  # A model follows its best guesses for at most this many bytes.
# Long texts are read in strides, since each side cut takes a block of the cache. All the texts
# together advance by the first number of bytes, and each by at least the second.
_BYTES_AT_ONCE, _SHORTEST_STRIDE = 384, 12
_UNSETTLED = 8  # A correction may still change this many of a context's last tokens.


class _Way(NamedTuple):
    """A way is how a model would go on by itself, as far as its rows tell."""

    slot: int
    readings: list[Reading]  # There is one before each guess, and there may be one after the last.
    guesses: list[Guess]


def _stride(texts: int) -> int:
    return max(_BYTES_AT_ONCE // texts, _SHORTEST_STRIDE)


def _useful(contexts: list[Tokens], tokens: Tokens) -> int:
    return max(common_length(context, tokens) for context in contexts)


def _move_prompt_end(cached: CachedSequence, prompt: Tokens) -> None:
    """Makes the cache count other tokens as the prompt, if every branch starts with them.

    The cache compares the branches' tokens in each pass, but never the prompt's.
    """
    if len(prompt) != len(cached.prompt):
        wholes = [cached.prompt + branch.tokens for branch in cached.branches]
        if all(whole[: len(prompt)] == prompt for whole in wholes):
            cached.prompt = prompt
            for branch, whole in zip(cached.branches, wholes, strict=True):
                branch.tokens = whole[len(prompt) :]


class ByteReader(Reader):
    def __init__(
        self,
        runner: Runner,
        speller: Speller,
        alphabet: frozenset[int],
        tokens: NDArray[np.int64],
        context: int,
    ) -> None:
        """Every worker can read the bytes of `alphabet`. `tokens` names the runner's columns."""
        super().__init__(runner, tokens, ByteLexicon(alphabet), torch.device("cpu"))
        self._tools = Tools(speller, Cutter(speller, alphabet), SideCuts(speller))
        self._adjuster, self._context = LogitAdjuster(tokens), context
        self._columns = np.searchsorted(tokens, speller.order)
        self._texts: dict[int, ByteText] = {}
        self._scored: dict[int, list[torch.Tensor]] = {}  # Each scored text keeps its logits.
        speller.prepare()
        self._tools.cutter.prepare()

    def admit(self, slot: int, sequence: WorkerSequence) -> None:
        super().admit(slot, sequence)
        given = sequence.params.healed.encode()
        self._texts[slot] = ByteText(self._tools, sequence.prompt, given, sequence.guide)

    def commit(self, slot: int, symbols: Sequence[int]) -> None:
        """The slot's `ByteText` holds its bytes, in place of `WorkerSequence.committed`."""
        self._texts[slot].committed += bytes(symbols)
        self._texts[slot].trim()

    def release(self, slot: int) -> None:
        if cached := self.runner.cache.sequences.get(slot):
            # The cache keeps a long prompt's blocks for longer than an output's.
            _move_prompt_end(cached, self.sequences[slot].prompt)
        super().release(slot)
        self._texts.pop(slot, None)
        self._scored.pop(slot, None)

    def clear(self) -> None:
        super().clear()
        self._texts.clear()
        self._scored.clear()

    def _lead(self, slot: int) -> Tokens:
        """Returns the tokens between the end of the cache's prompt and the start of a context."""
        return self._texts[slot].prefix[len(self.runner.cache.sequences[slot].prompt) :]

    def _feeds(self, slot: int, wishes: Wishes) -> Iterator[tuple[Feed, list[Tokens]]]:
        """Yields feeds, the longest first, each with the contexts whose rows it gives."""
        text, left, cached = self._texts[slot], set(wishes), self.runner.cache.sequences[slot]
        # The server leaves room for a few more tokens than the tokenizer makes, but a context
        # may have any number. One that does not fit loses the first tokens of its output.
        all_fit = len(text.prefix) + max(map(len, wishes)) <= self._context
        _move_prompt_end(cached, text.prefix if all_fit else self.sequences[slot].prompt)
        lead, room = self._lead(slot), self._context - len(cached.prompt)
        others = [*text.rows, *wishes]
        settled = len(lead) + common_length(min(others), max(others)) - _UNSETTLED
        for longest in sorted(wishes, key=len, reverse=True):
            chain, context, excess = list[Tokens](), longest, len(lead) + len(longest) - room
            while context in left and (excess <= 0 or not chain):
                left.remove(context)
                chain.insert(0, context)
                context = context[:-1]
            if chain:
                fitting = (lead + longest)[max(excess, 0) :]
                yield Feed(slot, fitting, len(chain), max(settled, 0)), chain

    def _adjuster_context(self, slot: int, context: Tokens) -> Context:
        """Only penalties look at the trimmed tokens."""
        params, prompt = (sequence := self.sequences[slot]).params, sequence.prompt
        trimmed = self._texts[slot].prefix[len(prompt) :] if params.penalties else ()
        return Context(params, prompt, trimmed + context)

    @torch.inference_mode()
    def _run(self, wishes: dict[int, Wishes]) -> None:
        chains = [
            pair for slot in wishes if wishes[slot] for pair in self._feeds(slot, wishes[slot])
        ]
        places = iter([(feed.slot, context) for feed, chain in chains for context in chain])
        for logits in self.runner.passes([feed for feed, _ in chains]):
            rows = list(islice(places, len(logits)))
            logits = self._adjuster(logits, [self._adjuster_context(*row) for row in rows])
            shares = logits.softmax(-1).clamp_(min=_LEAST_PROBABILITY).cpu().numpy()
            for (slot, context), row in zip(rows, shares, strict=True):
                is_bad = np.isnan(row[0])  # One bad logit makes its whole row NaN.
                row = self._tools.cutter.bad_row if is_bad else row.take(self._columns)
                self._texts[slot].rows[context] = wishes[slot][context], row

    def _settle(self, slot: int, text: bytes) -> None:
        if len(text) > self._texts[slot].settled:
            lead, cache = self._lead(slot), self.runner.cache
            contexts = [lead + context for context in self._texts[slot].settle(text)]
            cache.prune(cache.sequences[slot], partial(_useful, contexts))

    def _read(self, goals: list[tuple[int, bytes, int]]) -> list[int]:
        """Returns how many bytes of each goal's text have been read.

        A goal is a slot, a text and the length that must be read. A pass runs what the whole text
        is likely to need, so one pass is mostly enough.
        """
        stride = _stride(len(goals))
        lengths, behind = [-1] * len(goals), list(range(len(goals)))
        while behind:
            wishes: dict[int, Wishes] = {}
            for slot, text, _ in (goals[number] for number in behind):
                state = self._texts[slot]
                end = state.settled + stride
                part = text if end >= len(state.committed) else text[:end]
                length = state.advance(part, wishes.setdefault(slot, {}))
                self._settle(slot, state.committed[: max(length, 0)])
            self._run(wishes)
            for number in behind:
                lengths[number] = self._texts[goals[number][0]].advance(goals[number][1])
            behind = [number for number in behind if lengths[number] < goals[number][2]]
        return lengths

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
        texts = ((slot, self._texts[slot], reading.text) for slot, reading in places)
        return Rows(logits, [At(s, len(text) - t.origin, t.output(text)) for s, t, text in texts])

    def _ways(self, starts: list[tuple[int, Reading]], guessing: Guessing) -> list[_Way]:
        going = ways = [_Way(slot, [reading], []) for slot, reading in starts]
        for step in range(1, _LONGEST_WAY + 1):
            if not going:
                break
            rows = self._rows([(way.slot, way.readings[-1]) for way in going])
            for way, guess in zip(going, self.apply(rows, guessing), strict=True):
                if not guess:
                    continue
                reading = way.readings[-1]
                # A cut that has not been run may favour any byte, so it counts as a rival.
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

    def draft(self, paths: list[Path], guessing: Guessing) -> list[list[Guess]]:
        texts = [(slot, self._texts[slot].committed + bytes(path)) for slot, path, _ in paths]
        self._read([(slot, text, len(text)) for slot, text in texts])
        starts = [(slot, self._texts[slot].readings[text]) for slot, text in texts]
        return [way.guesses for way in self._ways(starts, guessing)]

    def answer(
        self, paths: list[Path], answering: Answering, guessing: Guessing | None
    ) -> list[PathAnswers]:
        """Answers the positions that a pass covers, then those on the model's way from a fork."""
        assert guessing
        goals = []
        for slot, guessed, _ in paths:
            committed = self._texts[slot].committed
            goals.append((slot, committed + bytes(guessed), len(committed)))
        answered = [
            [(slot, self._texts[slot].readings[text[:n]]) for n in range(first, length + 1)]
            for (slot, text, _), path, length in zip(goals, paths, self._read(goals), strict=True)
            for first in [len(text) + 1 - path.wanted]
        ]
        if not (places := [place for along_path in answered for place in along_path]):
            return [PathAnswers([], Cover(0, 0, 0, []))] * len(paths)
        choices, forks = iter(self.apply(self._rows(places), guessing)), {}
        for number, along_path in enumerate(answered):
            text = goals[number][1]
            pairs = zip(along_path, islice(choices, len(along_path)), strict=True)
            agrees = [
                not guess or text[len(reading.text) :][:1] == bytes([guess.token])
                for (_, reading), guess in pairs
            ]
            if False in agrees:  # The fork is where the model first prefers another byte.
                forks[number] = agrees.index(False)
        starts = [answered[number][fork] for number, fork in forks.items()]
        ways, places, covers = dict(zip(forks, self._ways(starts, guessing), strict=True)), [], []
        for number, along_path in enumerate(answered):
            slot, readings, guesses = ways.get(number) or _Way(0, [], [])
            known = [(slot, reading) for reading in readings[1:] if reading.is_exact]
            way = [(guess.token, guess.evidence[1]) for guess in guesses]
            covers.append(Cover(len(along_path), forks.get(number, 0), len(known), way))
            places += along_path + known
        answers = iter(self.apply(self._rows(places), answering))
        return [PathAnswers(list(islice(answers, c.answered + c.known)), c) for c in covers]

    def read_texts(self, texts: dict[int, Tokens]) -> Iterator[torch.Tensor]:
        self._scored |= {slot: [] for slot in texts}
        stride = _stride(len(texts))
        for start in range(0, max(map(len, texts.values())), stride):
            pieces = {s: piece for s in texts if (piece := texts[s][start : start + stride])}
            parts = {s: self._texts[s].committed + bytes(piece) for s, piece in pieces.items()}
            self._read([(slot, part, len(part)) for slot, part in parts.items()])
            for slot, part in parts.items():
                state = self._texts[slot]
                read = [part[:n] for n in range(len(state.committed), len(part) + 1)]
                readings = [state.readings[text] for text in read]
                masses = list(
                    map(self._tools.cutter.in_hindsight, readings, readings[1:], strict=False)
                )
                self._scored[slot] += self._logits([slot] * len(masses), masses, read[:-1])
                self._settle(slot, part)
                self.commit(slot, pieces[slot])
        return (torch.stack(self._scored[slot]) for slot in texts)

    def _recalled(self, slot: int, position: int) -> Rows:
        if slot in self._scored:
            return Rows(self._scored[slot][position][None], [At(slot, position)])
        text = self._texts[slot]
        reading = text.readings[text.committed[: text.origin + position]]
        return self._rows([(slot, reading)])

    def recall(self, at: list[At]) -> Rows:
        found = [self._recalled(slot, position) for slot, position, _ in at]
        return Rows(torch.cat([rows.logits for rows in found]), [rows.at[0] for rows in found])
