"""The engine: requests in, finished sequences out. It knows no files and prints nothing."""

import time
from collections.abc import Callable, Generator, Iterator

from specfed_mpi.drafting.policy import Policy
from specfed_mpi.engine.request import Request
from specfed_mpi.engine.scheduler import Scheduler
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.stepping import OpenInquiry, Round, RoundReport, Step, Stepper, Wait
from specfed_mpi.engine.units import Unit
from specfed_mpi.engine.workers import Ask, Plan, Workers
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
        unit: Unit,
    ) -> None:
        super().__init__(new_scheduler, workers)
        self.policy, self._protocol, self._unit = policy, protocol, unit
        self._drafting = 0.0  # seconds that no round has reported yet

    def step(self) -> Step[Sequence]:
        """Keeps as many rounds in flight as pays, until one of them ends."""
        report = None
        while not report:
            self._launch_rounds()
            if not self._rounds:
                break
            began = time.perf_counter()
            self.policy.use_the_wait(list(self.scheduler.active), self._rounds[0][1].flight)
            self._drafting += time.perf_counter() - began
            report = self._resume()
        return Step(self._retire(), report)

    def _round(self, sequences: list[Sequence], plan: Plan) -> Round:
        flight = self._workers.submit(plan)
        yield Wait(flight, set(sequences), is_scoring=True)
        answered = time.perf_counter()
        self._workers.collect(flight)
        self.policy.learn_costs(flight)
        report = RoundReport(len(sequences), flight, plan.depth, self._drafting)
        self._drafting = 0.0
        watched = {s: len(s.positions) for s in sequences if s.request.logprobs is not None}
        yield from self._verify_and_commit(sequences, set(watched), report)
        yield from self._look_up_likelihoods(watched, report)
        report.verify_seconds = time.perf_counter() - answered
        return report

    def _launch_rounds(self) -> None:
        groups, rounds = self.policy.rounds_at_once(self.scheduler)
        self.policy.share_cores(rounds > 1)
        # Alone, a round keeps its sequences together through its later asks.
        places = rounds - sum(wait.is_scoring or rounds == 1 for _, wait in self._rounds)
        ready = self._schedule(groups) if places > 0 else []
        size = -(-len(self.scheduler.active) // groups)
        for place in range(places, 0, -1):
            # With more rounds than groups, each drafts on from those that are still out.
            busy = self._busy if rounds == groups else set()
            group = [sequence for sequence in ready if sequence not in busy]
            if not (group := group[: size if place > 1 else None]):
                return
            began, plan = time.perf_counter(), self.policy.plan(group)
            self._drafting += time.perf_counter() - began
            if not plan.spots and self._rounds:
                return
            self._launch(self._round(group, plan))

    def _sequences(self, task: Request) -> Iterator[Sequence]:
        return (self._unit.sequence(task, sample) for sample in task.samples)

    def cancel(self) -> None:
        super().cancel()
        self.policy.start_afresh()

    def _release(self, slots: list[int]) -> None:
        super()._release(slots)
        self.policy.release(slots)

    def _commit_proven(self, sequence: Sequence, report: RoundReport) -> Ask | None:
        """Commits symbols until the answers run out, or fall short at a position."""
        while ballot := sequence.ballot():
            outcome, counted = self._protocol.decide(ballot), sequence.counted
            if not isinstance(outcome, Verdict):
                sequence.is_asking = True
                return Ask(sequence, len(sequence.tokens), outcome)
            self.policy.learn_guesses(sequence.commit(outcome), outcome.token)
            report.committed_tokens += sequence.counted - counted
        return None

    def _verify_and_commit(
        self, sequences: list[Sequence], watched: set[Sequence], report: RoundReport
    ) -> Iterator[Wait]:
        """A sequence that needs no second ask is free for its next round meanwhile."""
        for sequence in sequences:
            sequence.accepted_run = 0
        waiting = sequences[::-1]
        while waiting:
            asks, room = [], self._workers.whole_answers_at_once
            while waiting and room:
                if ask := self._commit_proven(waiting.pop(), report):
                    asks.append(ask)
                    room -= ask.is_for_whole
            if asks:
                waiting += [ask.sequence for ask in asks]
                flight = self._workers.ask(Operation.ASK_AGAIN, asks)
                yield Wait(flight, watched.union(waiting))
                for ask, later in zip(asks, self._workers.answers(flight, asks), strict=True):
                    ask.sequence.widen(later)
                report.later_flights.append(flight)
                report.second_asks += len(asks)

    def _look_up_likelihoods(
        self, known: dict[Sequence, int], report: RoundReport
    ) -> Generator[Wait, None, None]:
        """known: each sequence's positions before this round."""
        inquiries, positions = [], []
        for sequence, first in known.items():
            request, new = sequence.request, sequence.positions[first:]
            positions += new
            for at, position in enumerate(new, len(sequence.tokens) - len(new)):
                top = request.logprobs or 0
                inquiry = inquiry_for(request.params, position.symbol, top, self._unit.ids)
                inquiries.append(OpenInquiry(sequence, at, inquiry))
        results = yield from self._resolve(inquiries, report, set(known))
        for position, found in zip(positions, results, strict=True):
            position.likelihoods = found
