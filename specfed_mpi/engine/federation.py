"""The workers as the server addresses them: by number, wherever each of them lives."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, get_type_hints

from msgspec import msgpack

from specfed_mpi.engine.placement import place
from specfed_mpi.errors import Abandoned, Stopped, ending
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.system.launch import check_rank_count, check_world
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.link import ABANDONED, SIGNALLED, Link, Operation, Reply

Result = TypeVar("Result")


class Federation:
    """A worker keeps its number for the whole run. Several workers may live on one rank."""

    def __init__(
        self, link: Link, stop: StopSignal, specs: list[ModelSpec], command: list[str]
    ) -> None:
        """`specs` has each worker's model. A wrong number of ranks is refused with `command`."""
        self.link, self.stop = link, stop
        check_world(link.size, link.library)
        with stop.interruptible():
            self.placement = place(specs, link.size - 1)  # Entry i has the workers of rank i + 1.
        check_rank_count(link.size, len(self.placement) + 1, len(specs), command)

    @property
    def worker_count(self) -> int:
        return sum(map(len, self.placement))

    def for_ranks(self, by_worker: list[Result]) -> list[tuple[list[Result]]]:
        """Makes each rank's argument for `call`: the list of its workers' values."""
        return [([by_worker[worker] for worker in workers],) for workers in self.placement]

    def from_ranks(self, by_rank: list[list[Result]]) -> list[Result]:
        """Puts in the workers' order the values that each rank gave for its workers."""
        values: dict[int, Result] = {}
        for workers, found in zip(self.placement, by_rank, strict=True):
            values.update(zip(workers, found, strict=True))
        return [values[worker] for worker in range(len(values))]

    def by_worker(self, by_rank: list[Result]) -> list[Result]:
        """Gives each worker the value of its rank. `by_rank` starts at rank 1."""
        pairs = zip(by_rank, self.placement, strict=True)
        return self.from_ranks([[value] * len(workers) for value, workers in pairs])

    def gather(self) -> list[Reply]:
        """Waits for the ranks' replies to the oldest request, and raises any rank's error."""
        replies = self.link.gather()
        if any(reply.status in (SIGNALLED, Stopped.exit_code) for reply in replies):
            self.stop.received = True
        for rank, reply in enumerate(replies, 1):
            if reply.status not in (0, SIGNALLED, ABANDONED):
                self.stop.check()
                raise ending(reply.status, f"{self.link.names[rank]}: {reply.data.decode()}")
        return replies

    def call(
        self,
        method: Callable[..., Result],
        arguments: Sequence[tuple[Any, ...]] | None = None,
        meanwhile: Callable[[], object] = lambda: None,
        can_abandon: bool = False,
    ) -> list[Result]:
        """Runs one of `WorkerHost`'s set-up methods on each rank, with that rank's arguments.

        Rank 0 runs `meanwhile`. With `can_abandon`, one rank's failure interrupts the others.
        """
        self.stop.check()
        self.link.forget()
        private = list(map(msgpack.encode, arguments or [()] * len(self.placement)))
        self.link.broadcast(
            Operation.SET_UP, msgpack.encode((method.__name__, can_abandon)), private
        )
        with suppress(Abandoned), self.stop.set_up(self.link.heartbeat if can_abandon else None):
            meanwhile()
        result_type = get_type_hints(method)["return"]
        return [msgpack.decode(reply.data, type=result_type) for reply in self.gather()]
