"""Scores given texts: one pass, with no drafts."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from specfed_mpi.engine.request import Request
from specfed_mpi.engine.scheduler import Scheduler
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.stepping import OpenInquiry, RoundReport, Step, Stepper
from specfed_mpi.engine.workers import Ask, Workers
from specfed_mpi.models.text import Decoder, TextStream
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.protocols.likelihoods import Likelihoods, inquiry_for
from specfed_mpi.protocols.types import Need


@dataclass(eq=False)
class Window:
    """As much of a text as fits the context, after what precedes it."""

    request: Request
    tokens: list[int]
    found: list[Likelihoods] = field(default_factory=list)
    is_greedy: bool = False


@dataclass(eq=False)
class Text:
    content: str
    windows: list[Window]

    @property
    def tokens(self) -> list[int]:
        return [token for window in self.windows for token in window.tokens]

    @property
    def found(self) -> list[Likelihoods]:
        return [one for window in self.windows for one in window.found]

    @property
    def logprob(self) -> float:
        return math.fsum(one.logprob for one in self.found)

    @property
    def worker_logprobs(self) -> list[float | None]:
        columns = zip(*(one.workers for one in self.found), strict=True)
        return [None if None in own else math.fsum(own) for own in columns]


@dataclass(eq=False)
class Sheet:
    """One row of the output: a reference, or a prompt's choices."""

    prompt: Prompt
    sample: int
    texts: list[Text] = field(default_factory=list)
    error: str | None = None
    open_windows: int = 0
    began: float = 0.0


class _Passage(Sequence):
    """A window, as the scheduler sees it: a sequence that has all but its last token."""

    def __init__(self, sheet: Sheet, window: Window, decoder: Decoder) -> None:
        super().__init__(window.request, sheet.sample, set(), TextStream(decoder, []))
        self.sheet, self.window = sheet, window
        self.tokens, self.limit = window.tokens[:-1], len(window.tokens)


class ScoringEngine(Stepper[Sheet, Sheet]):
    def __init__(
        self,
        new_scheduler: Callable[[], Scheduler],
        workers: Workers,
        ids: NDArray[np.int64],
        decoder: Decoder,
    ) -> None:
        super().__init__(new_scheduler, workers)
        self._ids, self._decoder = ids, decoder

    def _sequences(self, task: Sheet) -> Iterator[Sequence]:
        windows = [window for text in task.texts for window in text.windows]
        windows = windows or [Window(Request(task.prompt, [], error=task.error), [])]
        task.open_windows = len(windows)
        return (_Passage(task, window, self._decoder) for window in windows)

    def step(self) -> Step[Sheet]:
        passages = [sequence for sequence in self._schedule() if isinstance(sequence, _Passage)]
        report, sheets = self._score(passages) if passages else None, []
        for passage in self._retire():
            assert isinstance(passage, _Passage)
            sheet = passage.sheet
            sheet.error, sheet.began = (
                sheet.error or passage.error,
                sheet.began or passage.admitted_at,
            )
            sheet.open_windows -= 1
            sheets += [] if sheet.open_windows else [sheet]
        return Step(sheets, report)

    def _score(self, passages: list[_Passage]) -> RoundReport:
        # Each worker also sends its own likeliest token, which mostly settles `is_greedy`.
        asks = [
            Ask(p, 0, [Need(w, 1, tuple(p.window.tokens)) for w in p.workers]) for p in passages
        ]
        flight = self._workers.submit_texts(asks)
        self._workers.collect(flight)
        report, answered, inquiries = RoundReport(len(passages), flight), time.perf_counter(), []
        for passage in passages:
            inquiries += self._inquiries(passage)
        for (sequence, _, _), found in zip(
            inquiries, self._resolve(inquiries, report), strict=True
        ):
            assert isinstance(sequence, _Passage)
            sequence.window.found.append(found)
        for passage in passages:
            window, passage.finish_reason = passage.window, "stop"
            pairs = zip(window.tokens, window.found, strict=True)
            window.is_greedy = all(found.top and found.top[0][0] == token for token, found in pairs)
        report.committed_tokens = len(inquiries)
        report.verify_seconds = time.perf_counter() - answered
        return report

    def _inquiries(self, passage: _Passage) -> list[OpenInquiry]:
        request, inquiries = passage.request, []
        for position, token in enumerate(passage.window.tokens):
            inquiry = inquiry_for(request.terms, token, request.logprobs or 0, self._ids)
            inquiry.hear({w: view.answers[position] for w, view in passage.workers.items()})
            inquiries.append(OpenInquiry(passage, position, inquiry))
        if not any(one.inquiry.is_surely_beaten() for one in inquiries):
            for one in inquiries:
                one.inquiry.top = max(one.inquiry.top, 1)
        return inquiries
