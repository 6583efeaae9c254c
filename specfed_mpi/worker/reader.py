"""A model as the protocols read it: each position's logits, on its own request's terms.

A sequence is symbols, which are token ids or bytes.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.passes.runner import Runner
from specfed_mpi.protocols.types import Draws, Guess, Place, Sampling, SamplingParams
from specfed_mpi.system.resources import logit_limits

Result = TypeVar("Result")
Guessing = Callable[[Draws], list[list[Guess]]]


class Path(NamedTuple):
    slot: int
    guessed: Tokens  # after the committed symbols
    wanted: int  # positions, ending with the one after the last guess


class At(NamedTuple):
    slot: int
    position: int
    symbols: Tokens = ()  # starts with those before it


class Rows(NamedTuple):
    logits: torch.Tensor  # [positions, V]
    at: list[At]
    named: list[tuple[int, ...]] | None = None  # by position, symbols that the server asks for


@dataclass(slots=True)
class WorkerSequence:
    params: SamplingParams
    sample: int
    prompt: Tokens
    committed: Tokens = ()


class Reader(ABC):
    def __init__(self, runner: Runner, ids: NDArray[np.int64], device: torch.device) -> None:
        """device: where the symbols' logits are."""
        self.runner, self.ids, self.ids_on_device = runner, ids, torch.from_numpy(ids).to(device)
        self.limits = logit_limits(device.type == "cuda")
        self.chunk_rows = max(self.limits.chunk // (4 * len(ids)), 1)
        self.sequences: dict[int, WorkerSequence] = {}

    def admit(self, slot: int, params: SamplingParams, sample: int, prompt: Sequence[int]) -> None:
        self.sequences[slot] = WorkerSequence(params, sample, tuple(prompt))
        self.runner.cache.admit(slot, self.sequences[slot].prompt)

    def commit(self, slot: int, symbols: list[int]) -> None:
        self.sequences[slot].committed += tuple(symbols)

    def release(self, slot: int) -> None:
        self.runner.cache.release(slot)
        self.sequences.pop(slot, None)

    def clear(self) -> None:
        self.sequences.clear()
        self.runner.clear()

    @abstractmethod
    def draft(self, paths: list[Path], guessing: Guessing) -> list[list[list[Guess]]]:
        """After each path, the guesses at one or more positions; each follows the last's best."""

    @abstractmethod
    def read_texts(self, texts: dict[int, list[int]]) -> Iterator[torch.Tensor]:
        """Pieces of [positions, V]: before each symbol of each slot's text, which is committed."""

    @abstractmethod
    def recall(self, at: list[At]) -> Rows:
        """Positions after committed symbols that were read since the slot's last round began."""

    def _adjusted(self, logits: torch.Tensor, at: list[At]) -> torch.Tensor:
        return logits

    @torch.inference_mode()
    def apply(self, rows: Rows, function: Callable[[Draws], list[Result]]) -> list[Result]:
        """Calls `function` on positions that are sampled alike, few enough to bound its memory."""
        groups: dict[tuple[Sampling, tuple[float, ...]], list[int]] = defaultdict(list)
        for row, at in enumerate(rows.at):
            groups[self.sequences[at.slot].params[:2]].append(row)
        results: dict[int, Result] = {}
        for members in groups.values():
            for start in range(0, len(members), self.chunk_rows):
                chunk = members[start : start + self.chunk_rows]
                results.update(zip(chunk, function(self._draws(rows, chunk)), strict=True))
        return [results[row] for row in range(len(rows.at))]

    def _draws(self, rows: Rows, chunk: list[int]) -> Draws:
        places, at = [], [rows.at[row] for row in chunk]
        for slot, position, _ in at:
            params = (sequence := self.sequences[slot]).params
            places.append(Place(params.seed, params.prompt, sequence.sample, position))
        is_slice = chunk[-1] - chunk[0] + 1 == len(chunk)
        logits = rows.logits[chunk[0] : chunk[-1] + 1] if is_slice else rows.logits[chunk]
        named = rows.named and [rows.named[row] for row in chunk]
        logits = self._adjusted(logits, at)
        return Draws(params.sampling, logits, places, self.ids_on_device, params.weights, named)
