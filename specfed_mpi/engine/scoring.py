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
from specfed_mpi.engine.stepping import OpenInquiry, Round, RoundReport, Step, Stepper, Wait
from specfed_mpi.engine.workers import Ask, Workers
from specfed_mpi.prompts.prompt import Prompt
from specfed_mpi.protocols.likelihoods import Likelihoods, inquiry_for
from specfed_mpi.protocols.types import Answers, Need


@dataclass(eq=False)
class Window:
    """As much of a text as fits the context, after what precedes it."""

    request: Request
    tokens: list[int]  # symbols
    held: int  # the most tokens that they take in a cache
    counted: int  # the first worker's tokens
    found: list[Likelihoods] = field(default_factory=list)
    is_greedy: bool = False


@dataclass(eq=False)
class Text:
    content: str
    token_ids: list[int]
    windows: list[Window]

    @property
    def symbols(self) -> list[int]:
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
class ScoreRequest:
    """One row of the output: a reference, or a prompt's choices."""

    prompt: Prompt
    sample: int
    texts: list[Text] = field(default_factory=list)
    error: str | None = None
    open_windows: int = 0
    began: float = 0.0


class _Passage(Sequence):
    """A window, as the scheduler sees it: a sequence that has all but its last token."""

    def __init__(self, score_request: ScoreRequest, window: Window) -> None:
        super().__init__(window.request, score_request.sample, set())
        self.score_request, self.window = score_request, window
        self.held, self.limit = window.held, window.held + 1


class ScoringEngine(Stepper[ScoreRequest, ScoreRequest]):
    def __init__(
        self,
        new_scheduler: Callable[[], Scheduler],
        workers: Workers,
        ids: NDArray[np.int64],
    ) -> None:
        super().__init__(new_scheduler, workers)
        self._ids = ids

    def _sequences(self, task: ScoreRequest) -> Iterator[Sequence]:
        windows = [window for text in task.texts for window in text.windows]
        windows = windows or [Window(Request(task.prompt, [], error=task.error), [], 0, 0)]
        task.open_windows = len(windows)
        return (_Passage(task, window) for window in windows)

    def step(self) -> Step[ScoreRequest]:
        passages = [sequence for sequence in self._schedule() if isinstance(sequence, _Passage)]
        report, score_requests = None, []
        if passages:
            self._launch(self._score(passages))
            while not (report := self._resume()):
                pass
        for passage in self._retire():
            assert isinstance(passage, _Passage)
            score_request = passage.score_request
            score_request.error, score_request.began = (
                score_request.error or passage.error,
                score_request.began or passage.admitted_at,
            )
            score_request.open_windows -= 1
            score_requests += [] if score_request.open_windows else [score_request]
        return Step(score_requests, report)

    def _score(self, passages: list[_Passage]) -> Round:
        # Each worker also sends its own likeliest token, which mostly settles `is_greedy`.
        asks = [
            Ask(p, 0, [Need(w, 1, tuple(p.window.tokens)) for w in p.workers]) for p in passages
        ]
        flight = self._workers.submit_texts(asks)
        yield Wait(flight, set(passages))
        answers = self._workers.text_answers(flight, asks)
        report, answered, inquiries = RoundReport(len(passages), flight), time.perf_counter(), []
        for passage, own in zip(passages, answers, strict=True):
            inquiries += self._inquiries(passage, own)
        results = yield from self._resolve(inquiries, report, set(passages))
        for (sequence, _, _), found in zip(inquiries, results, strict=True):
            assert isinstance(sequence, _Passage)
            sequence.window.found.append(found)
        for passage in passages:
            window, passage.finish_reason = passage.window, "stop"
            pairs = zip(window.tokens, window.found, strict=True)
            window.is_greedy = all(found.top and found.top[0][0] == token for token, found in pairs)
        report.committed_tokens = sum(passage.window.counted for passage in passages)
        report.verify_seconds = time.perf_counter() - answered
        return report

    def _inquiries(self, passage: _Passage, answers: list[Answers]) -> list[OpenInquiry]:
        request, inquiries = passage.request, []
        for position, token in enumerate(passage.window.tokens):
            inquiry = inquiry_for(request.params, token, request.logprobs or 0, self._ids)
            inquiry.hear(answers[position])
            inquiries.append(OpenInquiry(passage, position, inquiry))
        if not any(one.inquiry.is_surely_beaten() for one in inquiries):
            for one in inquiries:
                one.inquiry.top = max(one.inquiry.top, 1)
        return inquiries
