"""What generating and scoring share: a scheduler, the workers, and the report of a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from specfed_mpi.engine.scheduler import Scheduler
from specfed_mpi.engine.sequence import Sequence
from specfed_mpi.engine.workers import Ask, Flight, Workers
from specfed_mpi.protocols.likelihoods import Inquiry, Likelihoods
from specfed_mpi.transport.wire import Operation

Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass
class RoundReport:
    batch_size: int
    flight: Flight
    gamma: int = 0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    committed_tokens: int = 0
    second_asks: int = 0
    later_flights: list[Flight] = field(default_factory=list)


@dataclass
class Step(Generic[Result]):
    finished: list[Result]
    round: RoundReport | None  # None if no sequence could run


class OpenInquiry(NamedTuple):
    sequence: Sequence
    position: int
    inquiry: Inquiry


class Stepper(ABC, Generic[Task, Result]):
    def __init__(self, new_scheduler: Callable[[], Scheduler], workers: Workers) -> None:
        self._new_scheduler, self.scheduler = new_scheduler, new_scheduler()
        self._workers = workers

    @abstractmethod
    def _sequences(self, task: Task) -> Iterator[Sequence]: ...

    @abstractmethod
    def step(self) -> Step[Result]: ...

    def add(self, tasks: Iterable[Task]) -> None:
        """They are read only as places come free."""
        self.scheduler.add(sequence for task in tasks for sequence in self._sequences(task))

    @property
    def is_idle(self) -> bool:
        return self.scheduler.is_idle

    def cancel(self) -> None:
        """Drops all tasks. This is safe wherever an error has cut a step short."""
        self.scheduler = self._new_scheduler()
        self._workers.start_afresh()

    def _release(self, slots: list[int]) -> None:
        self._workers.release(slots)

    def _schedule(self) -> list[Sequence]:
        sequences = self.scheduler.schedule()
        self._release(self.scheduler.take_vacated())
        return sequences

    def _retire(self) -> list[Sequence]:
        finished = self.scheduler.take_finished()
        self._release(self.scheduler.take_vacated())
        return finished

    def _resolve(self, inquiries: list[OpenInquiry], report: RoundReport) -> list[Likelihoods]:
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
                flight, answers = self._workers.ask(Operation.LOOK_UP, list(asks.values()))
                report.later_flights.append(flight)
                for number, later in zip(asks, answers, strict=True):
                    inquiries[number].inquiry.hear(later)
                waiting += reversed(asks)
        return [found[number] for number in range(len(inquiries))]
