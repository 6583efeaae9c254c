"""A loaded model as the protocols read it: logits for the positions of many sequences.

A sequence is made of symbols, which are token ids or bytes. Each kind has its subclass.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specfed_mpi.errors import BadLogits
from specfed_mpi.grammars.guide import Guide
from specfed_mpi.grammars.lexicon import Lexicon
from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.models.passes.runner import Runner
from specfed_mpi.protocols.types import Draws, Guess, NoiseKey, SamplingParams
from specfed_mpi.system.resources import logit_limits
from specfed_mpi.transport.wire import Cover
from specfed_mpi.worker.adjusting import constrained

Guessing = Callable[[Draws], list[Guess]]
Answering = Callable[[Draws], list[bytes]]


class Path(NamedTuple):
    slot: int
    guessed: Tokens  # These symbols follow the committed ones.
    wanted: int  # This many positions are wanted, ending with the one after the last guess.


class PathAnswers(NamedTuple):
    answers: list[bytes | None]  # There is one for each position, and None for NaN logits.
    cover: Cover | None = None  # Without a cover, the positions are exactly those wanted.


class At(NamedTuple):
    """Names a position of a sequence."""

    slot: int
    position: int
    # These start with the symbols before the position. On bytes, only a grammar needs them.
    symbols: Tokens = ()


class Rows(NamedTuple):
    logits: torch.Tensor  # [positions, V]
    at: list[At]
    named: list[tuple[int, ...]] | None = None  # The server asks for these symbols, by position.


@dataclass(slots=True)
class WorkerSequence:
    """One worker's copy of a sequence."""

    params: SamplingParams
    sample: int
    prompt: Tokens
    worker: int = 0
    adapter: int = 0  # The runner has this number for the worker's adapter.
    committed: Tokens = ()
    guide: Guide | None = None


def unless_nan[Result](
    function: Callable[[list[int]], list[Result]], rows: list[int]
) -> list[Result | None]:
    """Calls `function` on the rows, and gives None for those whose logits are NaN.

    NaN shows only as a failure of the whole call, so the rows are then halved to find it.
    """
    try:
        return list(function(rows))
    except BadLogits:
        if not (half := len(rows) // 2):
            return [None]
    return unless_nan(function, rows[:half]) + unless_nan(function, rows[half:])


class Reader(ABC):
    def __init__(
        self,
        runner: Runner,
        tokens: NDArray[np.int64],
        lexicon: Lexicon,
        device: torch.device,
    ) -> None:
        """`tokens` names the runner's columns. The logits of the V symbols are on `device`."""
        self.runner, self.tokens, self._lexicon, ids = runner, tokens, lexicon, lexicon.ids
        self.ids, self.ids_on_device = ids, torch.from_numpy(ids).to(device)
        self.limits = logit_limits(device.type == "cuda")
        self.chunk_rows = max(self.limits.chunk // (4 * len(ids)), 1)
        self.sequences: dict[int, WorkerSequence] = {}

    def admit(self, slot: int, sequence: WorkerSequence) -> None:
        self.sequences[slot] = sequence
        if grammar := sequence.params.grammar:
            sequence.guide = Guide(self._lexicon, grammar)
        self.runner.cache.admit(slot, sequence.prompt, sequence.adapter)

    def read_prompt_piece(self, slot: int, tokens: int) -> bool:
        """Reads so many more tokens of a long prompt. Returns whether more pieces remain."""
        sequence = self.sequences[slot]
        return self.runner.read_prompt_piece(slot, sequence.prompt, tokens, sequence.adapter)

    def commit(self, slot: int, symbols: Sequence[int]) -> None:
        self.sequences[slot].committed += tuple(symbols)

    def release(self, slot: int) -> None:
        self.runner.cache.release(slot)
        self.sequences.pop(slot, None)

    def clear(self) -> None:
        self.sequences.clear()
        self.runner.clear()

    @abstractmethod
    def answer(
        self, paths: list[Path], answering: Answering, guessing: Guessing | None
    ) -> list[PathAnswers]:
        """Runs the model over the paths, and turns each position's logits into an answer."""

    @abstractmethod
    def draft(self, paths: list[Path], guessing: Guessing) -> list[list[Guess]]:
        """Gives a run of guesses after each path. A run is empty if the logits are NaN."""

    @abstractmethod
    def read_texts(self, texts: dict[int, Tokens]) -> Iterator[torch.Tensor]:
        """Commits each slot's text. Yields the logits before each symbol, as [positions, V]."""

    @abstractmethod
    def recall(self, at: list[At]) -> Rows:
        """Gives again committed positions that were read since the slot's last round began.

        The positions of a scored text count from its start.
        """

    def _adjusted(self, logits: torch.Tensor, at: list[At]) -> torch.Tensor:
        return logits

    @torch.inference_mode()
    def apply[Result](
        self, rows: Rows, function: Callable[[Draws], list[Result]]
    ) -> list[Result | None]:
        """Calls `function` on positions that are sampled alike, few enough to bound its memory.

        A position whose logits are NaN gets None.
        """
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for row, at in enumerate(rows.at):
            sampling, weights = (sequence := self.sequences[at.slot]).params[:2]
            # Only in a product does a worker's answer depend on the weights.
            used = weights if sampling.is_product else None
            groups[sampling, used, sequence.worker, sequence.guide is None].append(row)
        results: dict[int, Result | None] = {}
        for members in groups.values():
            for start in range(0, len(members), self.chunk_rows):
                chunk = members[start : start + self.chunk_rows]
                found = unless_nan(lambda some: function(self._draws(rows, some)), chunk)
                results.update(zip(chunk, found, strict=True))
        return [results[row] for row in range(len(rows.at))]

    def _draws(self, rows: Rows, chunk: list[int]) -> Draws:
        keys, at = [], [rows.at[row] for row in chunk]
        for slot, position, _ in at:
            params = (sequence := self.sequences[slot]).params
            keys.append(NoiseKey(params.seed, params.prompt, sequence.sample, position))
        is_slice = chunk[-1] - chunk[0] + 1 == len(chunk)
        logits = rows.logits[chunk[0] : chunk[-1] + 1] if is_slice else rows.logits[chunk]
        named = rows.named and [rows.named[row] for row in chunk]
        logits, ids = self._adjusted(logits, at), self.ids_on_device
        draws = Draws(params.sampling, logits, keys, ids, params.weights, sequence.worker, named)
        return constrained(draws, self._allowed(at)) if sequence.guide else draws

    def _allowed(self, at: list[At]) -> torch.Tensor:
        """Returns [positions, V]. Where llguidance fails nothing is allowed, which gives NaN."""
        masks, nothing = [], bytes(self._lexicon.mask_size)
        for slot, position, symbols in at:
            guide = self.sequences[slot].guide
            assert guide
            masks.append(guide.mask(symbols[:position]) or nothing)
        return self._lexicon.unpacked(masks, self.ids_on_device)
