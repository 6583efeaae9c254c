"""A worker's share of a request: run the model, and turn its logits into the protocol's reply."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import torch

from specfed_mpi.protocols import likelihoods
from specfed_mpi.protocols.base import WorkerHalf
from specfed_mpi.protocols.exact import Race
from specfed_mpi.protocols.noise import Stream, exponential
from specfed_mpi.protocols.types import WHOLE, Draws, Need, Place, Sampling
from specfed_mpi.transport.wire import Message, Operation, Question, Wire, encode_covers
from specfed_mpi.worker.byte_reader import ByteReader
from specfed_mpi.worker.reader import At, Path, Rows
from specfed_mpi.worker.reader_config import ReaderConfig
from specfed_mpi.worker.token_reader import TokenReader

if TYPE_CHECKING:  # a server without a draft is spared its imports
    from specfed_mpi.models.loading import LocalModel


@dataclass(frozen=True)
class Assignment:
    worker: int
    sharers: list[int]  # the workers that take turns on these cores, this one included
    reader_config: ReaderConfig
    wire: Wire
    protocol: WorkerHalf


def warm_up(function: Callable[[Draws], object], ids: torch.Tensor) -> None:
    """Compiles a protocol's kernels, which must not count against the time-out or the rounds."""
    logits = torch.zeros(1, len(ids), device=ids.device)
    function(Draws(Sampling(), logits, places := [Place(0, 0, 0, 0)], ids))
    exponential(places, Stream.RACE, torch.arange(1))


class Scorer:
    def __init__(self, model: "LocalModel", assignment: Assignment) -> None:
        self.reader = assignment.reader_config.reader(model)
        self._worker, self._wire = assignment.worker, assignment.wire
        self._protocol = assignment.protocol
        self._first_answer = partial(self._protocol.answer, width=1)
        warm_up(self._first_answer, self.reader.ids_on_device)

    def answer(self, message: Message) -> tuple[bytes, int]:
        """The reply, and the rows that the model ran for it."""
        reader, bit, before = self.reader, 1 << self._worker, self.reader.runner.rows_computed
        if message.starts_afresh:
            reader.clear()
        for slot in message.released:
            reader.release(slot)
        for slot, workers, params, sample, prompt in message.admitted:
            if workers & bit:
                reader.admit(slot, params, sample, prompt)
        paths, data = [], b""
        for slot, workers, committed, wanted, tokens in message.entries:
            if workers & bit:
                reader.commit(slot, tokens[:committed])
                paths += [Path(slot, tuple(tokens[committed:]), wanted)] if wanted else []
        if paths:
            data = self._score(paths)
        elif questions := [question for question in message.questions if question.workers & bit]:
            if message.operation == Operation.READ:
                data = self._read(questions)
            else:
                is_lookup = message.operation == Operation.LOOK_UP
                data = self._recall(questions, self._looked_up if is_lookup else self._wider)
        return data, reader.runner.rows_computed - before

    def _score(self, paths: list[Path]) -> bytes:
        reader, protocol = self.reader, self._protocol
        if isinstance(reader, TokenReader):
            passes = (reader.apply(rows, self._first_answer) for rows in reader.read(paths))
            return protocol.pack([answer for answers in passes for answer in answers])
        assert isinstance(reader, ByteReader) and isinstance(protocol, Race)
        rows, covers = reader.read(paths, protocol.guesses)
        answers = reader.apply(rows, self._first_answer) if rows else []
        return encode_covers(covers) + protocol.pack(answers)

    def _read(self, texts: list[Question]) -> bytes:
        """Each symbol's log-probability, with the top at its position."""
        needs = (
            Need(self._worker, text.width, (token,)) for text in texts for token in text.tokens
        )
        answers = []
        for passed in self.reader.read_texts({text.slot: text.tokens for text in texts}):
            for logits in passed.split(self.reader.chunk_rows):
                answers += self._looked_up(Rows(logits, []), list(islice(needs, len(logits))))
        return b"".join(answers)

    def _looked_up(self, rows: Rows, needs: list[Need]) -> list[bytes]:
        if needs[0].width == WHOLE:
            return list(map(self._wire.encode_whole, likelihoods.whole_logs(rows.logits)))
        found = likelihoods.look_up(rows.logits, self.reader.ids, needs)
        return list(map(self._wire.encode_candidates, found))

    def _wider(self, rows: Rows, needs: list[Need]) -> list[bytes]:
        rows = rows._replace(named=[need.tokens for need in needs])
        return self.reader.apply(rows, partial(self._protocol.answer, width=needs[0].width))

    def _recall(
        self, questions: list[Question], function: Callable[[Rows, list[Need]], list[bytes]]
    ) -> bytes:
        """Calls `function` on the questions' positions, in groups of one width."""
        by_width, answers, size = defaultdict(list), dict[int, bytes](), self.reader.chunk_rows
        for number, question in enumerate(questions):
            by_width[question.width].append(number)
        for width, numbers in by_width.items():
            for chunk in (numbers[start : start + size] for start in range(0, len(numbers), size)):
                own = [questions[number] for number in chunk]
                rows = self.reader.recall([At(one.slot, one.position) for one in own])
                needs = [Need(self._worker, width, tuple(one.tokens)) for one in own]
                answers.update(zip(chunk, function(rows, needs), strict=True))
        return b"".join(answers[number] for number in range(len(questions)))
