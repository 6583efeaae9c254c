"""A model as the protocols read it: each position's logits, on its own request's terms."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.models.runner import Feed, Runner
from specfed_mpi.protocols.penalties import penalise
from specfed_mpi.protocols.types import Draws, Place, Sampling, Terms
from specfed_mpi.system.resources import logit_limits

Result = TypeVar("Result")
At = tuple[int, int]  # slot, position in the continuation


class Rows(NamedTuple):
    logits: torch.Tensor  # [positions, V], as the model gave them
    at: list[At]
    named: list[tuple[int, ...]] | None = None  # by position, tokens that the server asks for


class Reader:
    def __init__(
        self,
        runner: Runner,
        ids: NDArray[np.int64],
        device: torch.device,
        misfits: Callable[[str], torch.Tensor],
    ) -> None:
        """misfits: [V], the tokens that do not start with a text."""
        self.runner, self.ids, self._misfits = runner, ids, misfits
        self._ids = torch.from_numpy(ids).to(device)
        self.limits = logit_limits(device.type == "cuda")
        self.chunk_rows = max(self.limits.chunk // (4 * len(ids)), 1)
        self._samples: dict[int, tuple[Terms, int]] = {}
        self._lines: dict[int, tuple[int, ...]] = {}

    def feed(self, slot: int, keep: int, tokens: list[int], wanted: int, settled: int) -> Feed:
        self._lines[slot] = (*self._lines[slot][:keep], *tokens)
        return Feed(slot, self._lines[slot], wanted, settled)

    def admit(
        self, slot: int, terms: Terms, sample: int, prompt: Sequence[int], continuation: list[int]
    ) -> None:
        self.runner.cache.admit(slot, prompt)
        self._lines[slot] = tuple(continuation)
        self._samples[slot] = terms, sample

    def release(self, slot: int) -> None:
        self.runner.cache.release(slot)
        self._samples.pop(slot, None)

    def clear(self) -> None:
        self.runner.clear()
        self._samples.clear()

    def read(self, feeds: list[Feed]) -> Iterator[Rows]:
        """The wanted positions in order, a pass at a time."""
        at, start = [], 0
        self.runner.rows_computed = 0
        for slot, tokens, wanted, _ in feeds:
            end = len(tokens) + 1
            at += [(slot, position) for position in range(end - wanted, end)]
        for logits in self.runner.passes(feeds):
            yield Rows(logits, at[start : (start := start + len(logits))])

    def read_again(self, at: list[At]) -> torch.Tensor:
        return self.runner.logits([Feed(slot, self._lines[slot][:n], 1) for slot, n in at])

    @torch.inference_mode()
    def apply(self, rows: Rows, function: Callable[[Draws], list[Result]]) -> list[Result]:
        """Calls `function` on positions that are sampled alike, few enough to bound its memory."""
        groups: dict[tuple[Sampling, tuple[float, ...]], list[int]] = defaultdict(list)
        for row, (slot, _) in enumerate(rows.at):
            groups[self._samples[slot][0][:2]].append(row)
        results: dict[int, Result] = {}
        for members in groups.values():
            for start in range(0, len(members), self.chunk_rows):
                chunk = members[start : start + self.chunk_rows]
                results.update(zip(chunk, function(self._draws(rows, chunk)), strict=True))
        return [results[row] for row in range(len(rows.at))]

    def _draws(self, rows: Rows, chunk: list[int]) -> Draws:
        places, changed = [], []
        for number, row in enumerate(chunk):
            slot, position = rows.at[row]
            terms, sample = self._samples[slot]
            places.append(Place(terms.seed, terms.prompt, sample, position))
            if terms.penalties or (terms.healed and not position):
                changed.append((number, slot, position, terms))
        is_slice = not changed and chunk[-1] - chunk[0] + 1 == len(chunk)
        logits = rows.logits[chunk[0] : chunk[-1] + 1] if is_slice else rows.logits[chunk]
        for number, slot, position, terms in changed:
            if terms.penalties:
                prompt = list(self.runner.cache.sequences[slot].prompt)
                output = list(self._lines[slot][:position])
                penalise(logits[number], terms.penalties, self.ids, prompt, output)
            if terms.healed and not position:
                misfits = self._misfits(terms.healed).to(logits.device)
                logits[number].masked_fill_(misfits, -torch.inf)
        named = rows.named and [rows.named[row] for row in chunk]
        return Draws(terms.sampling, logits, places, self._ids, terms.weights, named)
