"""Lets a worker write on: it follows its best tokens, and answers each position on the way.

The worker remembers those answers. So each round can take it further along its own path, although
the server has not yet heard where the last round left it.
"""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from specfed_mpi.models.passes.cache import Tokens
from specfed_mpi.transport.messages import Writing, Written
from specfed_mpi.transport.wire import Wire
from specfed_mpi.worker.reader import Path, PathAnswers, Reader


class _Known(NamedTuple):
    answer: bytes | None  # This is None where the logits were NaN.
    best: int | None  # The worker's path goes on with this token, or else ends here.


class Outcome(NamedTuple):
    answers: list[PathAnswers]  # Each path that the server asked about has an entry.
    written: dict[int, Written]  # These are keyed by slot.
    passes: int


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

    def _tip(self, slot: int, room: int) -> Tokens | None:
        """Finds the first position on the worker's own path that has no answer yet."""
        known, at = self._known[slot], Tokens()
        while at in known:
            if (best := known[at].best) is None or len(at) >= room:
                return None
            at += (best,)
        return at

    def _unknown_part(self, path: Path) -> Path:
        is_known = [at in self._known[path.slot] for at in _positions(path)]
        return path._replace(wanted=path.wanted - [*is_known, False].index(False))

    def _run(self, paths: list[Path]) -> None:
        for path, (answers, _) in zip(paths, self._read(paths), strict=True):
            for at, answer in zip(_positions(path), answers, strict=True):
                scores = self._wire.decode_candidates(answer)[0].scores if answer else {}
                best = next(iter(scores), None)
                goes_on = best is not None and best not in self._end_tokens
                self._known[path.slot][at] = _Known(answer, best if goes_on else None)

    def _written(self, slot: int, tips: list[Tokens]) -> Written:
        if not tips:
            return Written((), b"")
        lengths = range(len(tips[0]), len(tips[-1]) + 1)
        answers = (self._known[slot][tips[-1][:length]].answer or b"" for length in lengths)
        return Written(tips[0], b"".join(answers))

    def answer(self, paths: list[Path], writings: dict[int, Writing]) -> Outcome:
        """Answers the server's paths, and writes on in the same pass and in further ones."""
        if not writings:
            return Outcome(self._read(paths) if paths else [], {}, 0)
        for slot in {path.slot for path in paths} | writings.keys():
            self._follow_commits(slot)
        due = [part for part in map(self._unknown_part, paths) if part.wanted]
        tips, passes = {slot: list[Tokens]() for slot in writings}, 0
        while True:
            covered = {(path.slot, at) for path in due for at in _positions(path)}
            for slot, writing in writings.items():
                tip = self._tip(slot, writing.room) if passes < writing.passes else None
                if tip is not None and (slot, tip) not in covered:
                    due.append(Path(slot, tip, 1))
                    tips[slot].append(tip)
            if not due:
                break
            self._run(due)
            due, passes = [], passes + 1
        answers = [[self._known[p.slot][at].answer for at in _positions(p)] for p in paths]
        written = {slot: self._written(slot, tips[slot]) for slot in writings}
        return Outcome(list(map(PathAnswers, answers)), written, passes)
