"""The engine: requests in, finished sequences out. It knows no files and prints nothing."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from specfed_mpi.drafting.policy import Policy
from specfed_mpi.engine.request import Request
from specfed_mpi.engine.scheduler import Scheduler
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.workers import Ask, Flight, Plan, Workers
from specfed_mpi.models.text import Decoder, TextStream
from specfed_mpi.protocols.base import ServerHalf
from specfed_mpi.protocols.likelihoods import Inquiry, Likelihoods
from specfed_mpi.protocols.types import Verdict
from specfed_mpi.transport.wire import Operation


@dataclass
class RoundReport:
    batch_size: int
    plan: Plan
    flight: Flight
    draft_seconds: float
    verify_seconds: float = 0.0
    committed_tokens: int = 0
    second_asks: int = 0
    later_flights: list[Flight] = field(default_factory=list)


@dataclass
class Step:
    finished: list[Sequence]
    round: RoundReport | None  # None if no sequence could run


class Engine:
    def __init__(
        self,
        new_scheduler: Callable[[], Scheduler],
        policy: Policy,
        workers: Workers,
        protocol: ServerHalf,
        end_tokens: set[int],
        decoder: Decoder,
    ) -> None:
        self._new_scheduler, self.scheduler = new_scheduler, new_scheduler()
        self.policy, self._workers, self._protocol = policy, workers, protocol
        self._end_tokens, self.decoder = end_tokens, decoder

    def _sequences(self, requests: Iterable[Request]) -> Iterator[Sequence]:
        for request in requests:
            for sample in request.samples:
                text = TextStream(self.decoder, request.stops, request.terms.healed)
                yield Sequence(request, sample, self._end_tokens, text)

    def add(self, requests: Iterable[Request]) -> None:
        """They are read only as places come free."""
        self.scheduler.add(self._sequences(requests))

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle

    def cancel(self) -> None:
        """Drops all requests. This is safe wherever an error has cut a step short."""
        self.scheduler = self._new_scheduler()
        self.policy.start_afresh()
        self._workers.start_afresh()

    def step(self) -> Step:
        sequences = self.scheduler.schedule()
        vacated = self.scheduler.take_vacated()
        self.policy.release(vacated)
        self._workers.release(vacated)
        if not sequences:
            return Step(self.scheduler.take_finished(), None)

        began = time.perf_counter()
        plan = self.policy.plan(sequences)
        drafted = time.perf_counter()
        flight = self._workers.submit(plan)
        self._workers.collect(flight)
        self.policy.learn_costs(flight)

        report, answered = (
            RoundReport(len(sequences), plan, flight, drafted - began),
            time.perf_counter(),
        )
        known = [len(sequence.positions) for sequence in sequences]
        self._verify(sequences, report)
        self._look_up_likelihoods(sequences, known, report)
        report.committed_tokens = sum(len(s.positions) for s in sequences) - sum(known)
        report.verify_seconds = time.perf_counter() - answered
        return Step(self.scheduler.take_finished(), report)

    def _commit_proven(self, sequence: Sequence) -> Ask | None:
        """Commits tokens until the answers run out, or fall short at a position."""
        while ballot := sequence.ballot():
            outcome = self._protocol.decide(ballot)
            if not isinstance(outcome, Verdict):
                return Ask(sequence, len(sequence.tokens), outcome)
            if guess := sequence.commit(outcome):
                self.policy.learn_guess(guess, outcome.token)
        return None

    def _verify(self, sequences: list[Sequence], report: RoundReport) -> None:
        for sequence in sequences:
            sequence.accepted_run = 0
        while asks := [ask for sequence in sequences if (ask := self._commit_proven(sequence))]:
            flight, answers = self._workers.ask(Operation.ASK_AGAIN, asks)
            sequences = [ask.sequence for ask in asks]
            for sequence, later in zip(sequences, answers, strict=True):
                sequence.widen(later)
            report.later_flights.append(flight)
            report.second_asks += len(asks)

    def _look_up_likelihoods(
        self, sequences: list[Sequence], known: list[int], report: RoundReport
    ) -> None:
        """known: each sequence's positions before this round."""
        inquiries = [
            (s, number, Inquiry(s.request.terms.weights, s.tokens[number + s.respelled], top))
            for s, first in zip(sequences, known, strict=True)
            if (top := s.request.logprobs) is not None
            for number in range(first, len(s.positions))
        ]
        while inquiries:
            asks, still_open = [], []
            for sequence, number, inquiry in inquiries:
                if isinstance(outcome := inquiry.advance(), Likelihoods):
                    sequence.positions[number].likelihoods = outcome
                else:
                    asks.append(Ask(sequence, number + sequence.respelled, outcome))
                    still_open.append((sequence, number, inquiry))
            if inquiries := still_open:
                flight, answers = self._workers.ask(Operation.LOOK_UP, asks)
                report.later_flights.append(flight)
                for (_, _, inquiry), later in zip(inquiries, answers, strict=True):
                    inquiry.hear(later)
