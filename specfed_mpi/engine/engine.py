"""The engine: requests in, finished sequences out. It knows no files and prints nothing."""

import time
from collections.abc import Callable, Iterator

from specfed_mpi.drafting.policy import Policy
from specfed_mpi.engine.request import Request
from specfed_mpi.engine.scheduler import Scheduler
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.stepping import OpenInquiry, RoundReport, Step, Stepper
from specfed_mpi.engine.workers import Ask, Workers
from specfed_mpi.models.text import Decoder, TextStream
from specfed_mpi.models.vocabulary import Vocabulary
from specfed_mpi.protocols.base import ServerHalf
from specfed_mpi.protocols.likelihoods import inquiry_for
from specfed_mpi.protocols.types import Verdict
from specfed_mpi.transport.wire import Operation


class Engine(Stepper[Request, Sequence]):
    def __init__(
        self,
        new_scheduler: Callable[[], Scheduler],
        workers: Workers,
        policy: Policy,
        protocol: ServerHalf,
        vocabulary: Vocabulary,
        decoder: Decoder,
    ) -> None:
        super().__init__(new_scheduler, workers)
        self.policy, self._protocol = policy, protocol
        self._vocabulary, self._decoder = vocabulary, decoder

    def step(self) -> Step[Sequence]:
        if not (sequences := self._schedule()):
            return Step(self._retire(), None)
        began = time.perf_counter()
        plan = self.policy.plan(sequences)
        drafted = time.perf_counter()
        flight = self._workers.submit(plan)
        self._workers.collect(flight)
        self.policy.learn_costs(flight)
        answered = time.perf_counter()
        report = RoundReport(len(sequences), flight, max(plan.depths.values()), drafted - began)
        known = [len(sequence.positions) for sequence in sequences]
        self._verify_and_commit(sequences, report)
        self._look_up_likelihoods(sequences, known, report)
        report.committed_tokens = sum(len(s.positions) for s in sequences) - sum(known)
        report.verify_seconds = time.perf_counter() - answered
        return Step(self._retire(), report)

    def _sequences(self, task: Request) -> Iterator[Sequence]:
        for sample in task.samples:
            text = TextStream(self._decoder, task.stops, task.terms.healed)
            yield Sequence(task, sample, self._vocabulary.end_tokens, text)

    def cancel(self) -> None:
        super().cancel()
        self.policy.start_afresh()

    def _release(self, slots: list[int]) -> None:
        super()._release(slots)
        self.policy.release(slots)

    def _commit_proven(self, sequence: Sequence) -> Ask | None:
        """Commits tokens until the answers run out, or fall short at a position."""
        while ballot := sequence.ballot():
            outcome = self._protocol.decide(ballot)
            if not isinstance(outcome, Verdict):
                return Ask(sequence, len(sequence.tokens), outcome)
            if guess := sequence.commit(outcome):
                self.policy.learn_guess(guess, outcome.token)
        return None

    def _verify_and_commit(self, sequences: list[Sequence], report: RoundReport) -> None:
        for sequence in sequences:
            sequence.accepted_run = 0
        waiting = sequences[::-1]
        while waiting:
            asks, room = [], self._workers.whole_answers_at_once
            while waiting and room:
                if ask := self._commit_proven(waiting.pop()):
                    asks.append(ask)
                    room -= ask.is_for_whole
            if asks:
                flight, answers = self._workers.ask(Operation.ASK_AGAIN, asks)
                for ask, later in zip(asks, answers, strict=True):
                    ask.sequence.widen(later)
                    waiting.append(ask.sequence)
                report.later_flights.append(flight)
                report.second_asks += len(asks)

    def _look_up_likelihoods(
        self, sequences: list[Sequence], known: list[int], report: RoundReport
    ) -> None:
        """known: each sequence's positions before this round."""
        ids = self._vocabulary.ids
        inquiries = [
            OpenInquiry(s, at, inquiry_for(s.request.terms, s.tokens[at], top, ids))
            for s, first in zip(sequences, known, strict=True)
            if (top := s.request.logprobs) is not None
            for at in range(first + s.respelled, len(s.tokens))
        ]
        for (sequence, at, _), found in zip(
            inquiries, self._resolve(inquiries, report), strict=True
        ):
            sequence.positions[at - sequence.respelled].likelihoods = found
