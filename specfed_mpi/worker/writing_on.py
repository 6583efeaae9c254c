"""Lets a worker write on: it follows its best tokens, and answers each position on the way.

The worker remembers those answers. So each round can take it further, although the server has not
yet heard where the last round left it. A worker that can be outvoted also follows its runners-up.
"""

import math
from collections.abc import Callable, Container, Iterable
from heapq import nlargest
from typing import NamedTuple

from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.protocols.types import SamplingParams
from specfed_mpi.transport.messages import Writing, Written
from specfed_mpi.transport.wire import Wire
from specfed_mpi.worker.reader import Path, PathAnswers, Reader

# A token's odds of being the ensemble's are taken to be this power of its score, where the best
# score is 1. The tokens that an answer leaves out have the second number's odds together.
_SHARPNESS, _UNLISTED_ODDS = 1.2, 0.05
_LEAST_CHANCE = 0.02  # A worker that follows several paths gives up one that is less likely.


class _Known(NamedTuple):
    answer: bytes | None  # This is None where the logits were NaN.
    chances: dict[int, float]  # Each token may be the ensemble's. The worker's best comes first.


class Outcome(NamedTuple):
    answers: list[PathAnswers]  # Each path that the server asked about has an entry.
    written: dict[int, list[Written]]  # These are keyed by slot.
    passes: int


def _chances(scores: dict[int, float], params: SamplingParams) -> dict[int, float]:
    are_logs, best = params.sampling.is_product or params.grammar, max(scores.values(), default=0)
    odds = {
        token: (math.exp(score - best) if are_logs else score / best) ** _SHARPNESS
        for token, score in scores.items()
    }
    total = sum(odds.values()) + _UNLISTED_ODDS
    return {token: value / total for token, value in odds.items()}


def _positions(path: Path) -> list[Tokens]:
    """Names each wanted position by the guesses that lead to it."""
    end = len(path.guessed) + 1
    return [path.guessed[:length] for length in range(end - path.wanted, end)]


class Writer:
    def __init__(
        self,
        reader: Reader,
        read: Callable[[list[Path]], list[PathAnswers]],
        wire: Wire,
        end_tokens: Container[int],
    ) -> None:
        """`read` runs one pass of the reader's model, and answers the paths."""
        self._reader, self._read, self._wire, self._end_tokens = reader, read, wire, end_tokens
        # By slot, these are the answered positions, each under the guesses that lead to it.
        self._known: dict[int, dict[Tokens, _Known]] = {}
        self._committed: dict[int, int] = {}  # Those guesses follow this many committed tokens.

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._known.pop(slot, None)
            self._committed.pop(slot, None)

    def _follow_commits(self, slot: int) -> None:
        committed = self._reader.sequences[slot].committed
        new, self._committed[slot] = committed[self._committed.get(slot, 0) :], len(committed)
        known = self._known.get(slot, {}).items()
        self._known[slot] = {at[len(new) :]: one for at, one in known if at[: len(new)] == new}

    def _tips(self, slot: int, writing: Writing) -> list[Tokens]:
        """Finds the likeliest positions that have no answer yet, and gives the likeliest first."""
        known, places, tips = self._known[slot], [(1.0, Tokens())], []
        while places:
            chance, at = places.pop()
            if at not in known:
                tips.append((chance, at))
            elif len(at) < writing.room:
                tokens = known[at].chances
                if writing.width == 1:
                    tokens = dict.fromkeys(list(tokens)[:1], 1.0)
                places += [
                    (chance * share, (*at, token))
                    for token, share in tokens.items()
                    if chance * share >= _LEAST_CHANCE and token not in self._end_tokens
                ]
        return [at for _, at in nlargest(writing.width, tips)]

    def _unknown_part(self, path: Path) -> Path:
        is_known = [at in self._known[path.slot] for at in _positions(path)]
        return path._replace(wanted=path.wanted - [*is_known, False].index(False))

    def _run(self, paths: list[Path]) -> None:
        for path, (answers, _) in zip(paths, self._read(paths), strict=True):
            params = self._reader.sequences[path.slot].params
            for at, answer in zip(_positions(path), answers, strict=True):
                scores = self._wire.decode_candidates(answer)[0].scores if answer else {}
                self._known[path.slot][at] = _Known(answer, _chances(scores, params))

    def _runs(self, slot: int, tips: list[Tokens]) -> list[Written]:
        """Joins into one run the positions that follow each other by their best tokens."""
        runs: dict[Tokens, Written] = {}  # The key is the position that would extend the run.
        for at in tips:
            answer, chances = self._known[slot][at]
            if answer and chances:
                start, earlier = runs.pop(at, (at, b""))
                runs[*at, next(iter(chances))] = Written(start, earlier + answer)
        return list(runs.values())

    def answer(self, paths: list[Path], writings: dict[int, Writing]) -> Outcome:
        """Answers the server's paths, and writes on in the same pass and in further ones."""
        if not writings:
            return Outcome(self._read(paths) if paths else [], {}, 0)
        for slot in {path.slot for path in paths} | writings.keys():
            self._follow_commits(slot)
        due = [part for part in map(self._unknown_part, paths) if part.wanted]
        added, passes = {slot: list[Tokens]() for slot in writings}, 0
        while True:
            for slot, writing in writings.items():
                asked = {at for path in due if path.slot == slot for at in _positions(path)}
                tips = self._tips(slot, writing) if passes < writing.passes else []
                # The server's positions take their share of the pass's rows.
                tips = [at for at in tips if at not in asked][: max(writing.width - len(asked), 1)]
                due += [Path(slot, at, 1) for at in tips]
                added[slot] += tips
            if not due:
                break
            self._run(due)
            due, passes = [], passes + 1
        answers = [[self._known[p.slot][at].answer for at in _positions(p)] for p in paths]
        written = {slot: self._runs(slot, added[slot]) for slot in writings}
        return Outcome(list(map(PathAnswers, answers)), written, passes)
