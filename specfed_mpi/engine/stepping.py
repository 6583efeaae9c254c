"""What generating and scoring share: a scheduler, the workers, and the report of a step."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast

from specfed_mpi.engine.scheduler import Scheduler
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.workers import Ask, PendingRound, Workers
from specfed_mpi.protocols.likelihoods import Inquiry, Likelihoods
from specfed_mpi.transport.wire import Operation

Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass
class RoundReport:
    batch_size: int
    flight: PendingRound
    gamma: int = 0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    committed_tokens: int = 0
    second_asks: int = 0
    later_flights: list[PendingRound] = field(default_factory=list)


@dataclass
class Step(Generic[Result]):
    finished: list[Result]
    round: RoundReport | None  # None if no sequence could run


class OpenInquiry(NamedTuple):
    sequence: Sequence
    position: int
    inquiry: Inquiry


class Wait(NamedTuple):
    flight: PendingRound
    sequences: set[Sequence]  # that the round is not yet done with
    is_scoring: bool = False


Round = Generator[Wait, None, RoundReport]


class Stepper(ABC, Generic[Task, Result]):
    def __init__(self, new_scheduler: Callable[[], Scheduler], workers: Workers) -> None:
        self._new_scheduler, self.scheduler = new_scheduler, new_scheduler()
        self._workers = workers
        self._rounds = deque[tuple[Round, Wait]]()  # in the order of their flights

    @abstractmethod
    def _sequences(self, task: Task) -> Iterator[Sequence]: ...

    @abstractmethod
    def step(self) -> Step[Result]: ...

    def add(self, tasks: Iterable[Task]) -> None:
        """They are read only as places come free."""
        self.scheduler.add(sequence for task in tasks for sequence in self._sequences(task))

    @property
    def is_idle(self) -> bool:
        return not self._rounds and self.scheduler.is_idle

    def cancel(self) -> None:
        """Drops all tasks. This is safe wherever an error has cut a step short."""
        self.scheduler = self._new_scheduler()
        self._rounds.clear()
        self._workers.start_afresh()

    def _release(self, slots: list[int]) -> None:
        self._workers.release(slots)

    @property
    def _busy(self) -> set[Sequence]:
        return set[Sequence]().union(*(wait.sequences for _, wait in self._rounds))

    def _launch(self, round_: Round) -> None:
        self._rounds.append((round_, next(round_)))

    def _resume(self) -> RoundReport | None:
        """Goes on with the round whose replies come next. Returns its report if that ends it."""
        round_, wait = self._rounds.popleft()
        self._workers.wait(wait.flight)
        try:
            self._launch(round_)
        except StopIteration as end:
            return cast(RoundReport, end.value)
        return None

    def _schedule(self, batches: int = 1) -> list[Sequence]:
        sequences = self.scheduler.schedule(self._busy, batches)
        self._release(self.scheduler.take_vacated())
        return sequences

    def _retire(self) -> list[Sequence]:
        finished = self.scheduler.take_finished(self._busy)
        self._release(self.scheduler.take_vacated())
        return finished

    def _resolve(
        self, inquiries: list[OpenInquiry], report: RoundReport, busy: set[Sequence]
    ) -> Generator[Wait, None, list[Likelihoods]]:
        found: dict[int, Likelihoods] = {}
        waiting = list(reversed(range(len(inquiries))))
        while waiting:
            asks: dict[int, Ask] = {}
            room = self._workers.whole_answers_at_once
            while waiting and room:
                sequence, position, inquiry = inquiries[number := waiting.pop()]
                if isinstance(outcome := inquiry.advance(), Likelihoods):
                    found[number] = outcome
                else:
                    asks[number] = Ask(sequence, position, outcome)
                    room -= asks[number].is_for_whole
            if asks:
                flight = self._workers.ask(Operation.LOOK_UP, list(asks.values()))
                yield Wait(flight, busy)
                answers = self._workers.answers(flight, list(asks.values()))
                report.later_flights.append(flight)
                for number, later in zip(asks, answers, strict=True):
                    inquiries[number].inquiry.hear(later)
                waiting += reversed(asks)
        return [found[number] for number in range(len(inquiries))]
