"""A worker's share of a round: run the model, and turn its logits into the protocol's reply."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from weakref import WeakValueDictionary

import torch

from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.text import Misfits
from specfed_mpi.models.vocabulary import ModelView
from specfed_mpi.protocols import likelihoods
from specfed_mpi.protocols.base import WorkerHalf
from specfed_mpi.protocols.types import WHOLE, Draws, Need, Place, Sampling
from specfed_mpi.transport.wire import Question, Round, Wire
from specfed_mpi.worker.reader import At, Reader, Rows


@dataclass(frozen=True)
class Assignment:
    worker: int
    sharers: list[int]  # the workers that take turns on these cores, this one included
    blocks: int
    states: int
    view: ModelView
    wire: Wire
    protocol: WorkerHalf


def warm_up(function: Callable[[Draws], object], ids: torch.Tensor) -> None:
    """Compiles a protocol's kernels, which must not count against the time-out or the rounds."""
    logits = torch.zeros(1, len(ids), device=ids.device)
    function(Draws(Sampling(), logits, [Place(0, 0, 0, 0)], ids))


class _HeldLogits:
    """Kept for later questions, within a limit. Those that did not fit are computed again."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._rows: dict[int, dict[int, tuple[torch.Tensor, int]]] = {}  # by slot and position
        self._alive = WeakValueDictionary[int, torch.Tensor]()  # a pass lives while any row does

    def keep_only(self, slot: int, first: int = 0, last: int = -1) -> None:
        if held := self._rows.pop(slot, None):
            self._rows[slot] = {at: row for at, row in held.items() if first <= at <= last}

    def add(self, rows: Rows) -> None:
        size = sum(logits.nbytes for logits in self._alive.values()) + rows.logits.nbytes
        if size <= self._reader.limits.held:
            self._alive[id(rows.logits)] = rows.logits
            for row, (slot, position) in enumerate(rows.at):
                self._rows.setdefault(slot, {})[position] = rows.logits, row

    def get(self, at: list[At]) -> Rows:
        held = [self._rows.get(slot, {}).get(position) for slot, position in at]
        lost = [place for place, row in zip(at, held, strict=True) if not row]
        again = iter(self._reader.read_again(lost) if lost else ())
        return Rows(torch.stack([row[0][row[1]] if row else next(again) for row in held]), at)


class Scorer:
    def __init__(self, model: LocalModel, assignment: Assignment) -> None:
        runner = model.runner(assignment.view, assignment.blocks, assignment.states)
        ids = assignment.view.ids
        self.reader = Reader(runner, ids, model.device, Misfits(model.card.tokenizer, ids))
        self._worker, self._wire = assignment.worker, assignment.wire
        self._protocol, self._held = assignment.protocol, _HeldLogits(self.reader)
        self._first_answer = partial(self._protocol.answer, width=1)
        warm_up(self._first_answer, torch.from_numpy(ids).to(model.device))

    def score(self, message: Round) -> tuple[bytes, int]:
        """The reply, and the rows that the model ran for it."""
        if message.starts_afresh:
            self.reader.clear()
            self._held = _HeldLogits(self.reader)
        for slot in message.released:
            self.reader.release(slot)
            self._held.keep_only(slot)
        for slot, workers, *sequence in message.admitted:
            if workers >> self._worker & 1:
                self.reader.admit(slot, *sequence)  # type: ignore[arg-type]
        if message.texts:
            return self._read([text for text in message.texts if text.workers >> self._worker & 1])
        feeds = []
        for slot, workers, settled, keep, wanted, tokens in message.entries:
            if workers >> self._worker & 1:
                self._held.keep_only(slot, settled, keep)
                feeds.append(self.reader.feed(slot, keep, tokens, wanted, settled))
        if not feeds:
            return b"", 0
        answers = []
        for rows in self.reader.read(feeds):
            self._held.add(rows)
            answers += self.reader.apply(rows, self._first_answer)
        return self._protocol.pack(answers), self.reader.runner.rows_computed

    def _read(self, texts: list[Question]) -> tuple[bytes, int]:
        """Each token's log-probability, with the top at its position."""
        feeds = [
            self.reader.feed(t.slot, 0, t.tokens[:-1], len(t.tokens), len(t.tokens) - 1)
            for t in texts
        ]
        needs = (
            Need(self._worker, text.width, (token,)) for text in texts for token in text.tokens
        )
        answers, size = [], self.reader.chunk_rows
        for rows in self.reader.read(feeds) if feeds else ():
            self._held.add(rows)
            for logits in rows.logits.split(size):
                answers += self._logs(logits, list(islice(needs, len(logits))))
        return b"".join(answers), self.reader.runner.rows_computed * bool(feeds)

    def _logs(self, logits: torch.Tensor, needs: list[Need]) -> list[bytes]:
        if needs[0].width == WHOLE:
            return list(map(self._wire.encode_whole, likelihoods.whole_logs(logits)))
        found = likelihoods.look_up(logits, self.reader.ids, needs)
        return list(map(self._wire.encode_candidates, found))

    def _answer(
        self, questions: list[Question], function: Callable[[Rows, list[Need]], list[bytes]]
    ) -> bytes:
        """Calls `function` on this worker's questions, in groups of one width."""
        own = [question for question in questions if question.workers >> self._worker & 1]
        by_width, answers, size = defaultdict(list), dict[int, bytes](), self.reader.chunk_rows
        for number, question in enumerate(own):
            by_width[question.width].append(number)
        for width, numbers in by_width.items():
            for chunk in (numbers[start : start + size] for start in range(0, len(numbers), size)):
                rows = self._held.get([(own[n].slot, own[n].position) for n in chunk])
                needs = [Need(self._worker, width, tuple(own[n].tokens)) for n in chunk]
                answers.update(zip(chunk, function(rows, needs), strict=True))
        return b"".join(answers[number] for number in range(len(own)))

    def ask_again(self, questions: list[Question]) -> bytes:
        def wider(rows: Rows, needs: list[Need]) -> list[bytes]:
            rows = rows._replace(named=[need.tokens for need in needs])
            return self.reader.apply(rows, partial(self._protocol.answer, width=needs[0].width))

        return self._answer(questions, wider)

    def look_up(self, questions: list[Question]) -> bytes:
        return self._answer(questions, lambda rows, needs: self._logs(rows.logits, needs))
