"""The workers as the server addresses them: by number, wherever each of them lives."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_type_hints

from msgspec import msgpack

from specfed_mpi.engine.placement import place
from specfed_mpi.errors import Abandoned, Stopped, ending
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.settings import SITE_PREFIX, Settings
from specfed_mpi.system.launch import check_rank_count, check_world
from specfed_mpi.system.signals import StopSignal
from specfed_mpi.transport.link import ABANDONED, REQUEST_HEADER, SIGNALLED, Link, Operation, Reply
from specfed_mpi.transport.messages import Message, trimmed

if TYPE_CHECKING:  # Only a job with sites needs gRPC.
    from specfed_mpi.coordinator.roster import Roster
    from specfed_mpi.transport.sites.frames import Offer


class Federation:
    """A worker keeps its number for the whole run. It lives on a host: a rank, or a site.

    Several workers may live on one rank. Lists by host have the worker ranks, and then the sites.
    """

    def __init__(
        self, link: Link, stop: StopSignal, specs: list[ModelSpec], command: list[str]
    ) -> None:
        """`specs` has each worker's model. A wrong number of ranks is refused with `command`."""
        self.link, self.stop = link, stop
        check_world(link.size, link.library)
        self._sites = [w for w, spec in enumerate(specs) if spec.name.startswith(SITE_PREFIX)]
        local = [worker for worker in range(len(specs)) if worker not in self._sites]
        with stop.interruptible():
            groups = place([specs[worker] for worker in local], link.size - 1)
        check_rank_count(link.size, len(groups) + 1, len(local), command)
        # Entry i has the workers of rank i + 1.
        self.ranks = [[local[number] for number in group] for group in groups]
        self.placement = [*self.ranks, *([worker] for worker in self._sites)]  # This is by host.
        self.roster: Roster | None = None

    def open_to_sites(self, settings: Settings, report: Callable[[str], None]) -> None:
        """Lets the sites dial in, if there are any. `report` is told who is awaited."""

        def keep_alive() -> None:
            self.link.heartbeat.progress()
            self.stop.check()

        if self._sites:
            from specfed_mpi.coordinator.roster import Roster

            self.roster = Roster(settings, report, keep_alive)

    def close(self) -> None:
        """Tells the sites that the job has ended, and frees the port."""
        if roster := self.roster:
            self.roster = None
            roster.close()

    @property
    def offers(self) -> dict[int, Offer]:
        """Has an entry for each worker that is a site, unless the job began without it."""
        return self.roster.offers if self.roster else {}

    @property
    def worker_count(self) -> int:
        return sum(map(len, self.placement))

    def for_ranks[Result](self, by_worker: list[Result]) -> list[tuple[list[Result]]]:
        """Makes each rank's argument for `call`: the list of its workers' values."""
        return [([by_worker[worker] for worker in workers],) for workers in self.ranks]

    def from_ranks[Result](self, by_rank: list[list[Result]]) -> dict[int, Result]:
        """Keys by worker the values that each rank gave for its workers."""
        values: dict[int, Result] = {}
        for workers, found in zip(self.ranks, by_rank, strict=True):
            values.update(zip(workers, found, strict=True))
        return values

    def by_worker[Result](self, by_host: list[Result]) -> list[Result]:
        """Gives each worker the value of its host."""
        pairs = zip(by_host, self.placement, strict=True)
        values = {worker: value for value, workers in pairs for worker in workers}
        return [values[worker] for worker in range(len(values))]

    def send(self, common: Message, private: Mapping[int, Message]) -> list[int]:
        """Starts a round. `private` is keyed by host, and the result has each host's bytes."""
        count, to_sites = len(self.ranks), {}
        if self.roster:
            by_worker = {self._sites[n - count]: one for n, one in private.items() if n >= count}
            to_sites = self.roster.send(common, by_worker)
        encoded = msgpack.encode(trimmed(common)) if count else b""
        parts = [msgpack.encode(trimmed(private[n])) if n in private else b"" for n in range(count)]
        self.link.broadcast(Operation.ROUND, encoded, parts)
        sizes = [REQUEST_HEADER.size + len(encoded) + len(part) for part in parts]
        return sizes + [to_sites.get(worker, 0) for worker in self._sites]

    def gather(self) -> list[Reply | None]:
        """Waits for each host's reply to the oldest round.

        A site that was not asked has an empty reply, and one that has been lost has None.
        """
        from_ranks = self._gather_ranks()
        from_sites = self.roster.gather() if self.roster else {}
        return [*from_ranks, *(from_sites.get(worker, Reply(b"")) for worker in self._sites)]

    def forget(self) -> None:
        """Gives up on the rounds in flight."""
        self.link.forget()
        if self.roster:
            self.roster.forget()

    def _gather_ranks(self) -> list[Reply]:
        """Waits for the ranks' replies to the oldest request, and raises any rank's error."""
        replies = self.link.gather()
        if any(reply.status in (SIGNALLED, Stopped.exit_code) for reply in replies):
            self.stop.received = True
        for rank, reply in enumerate(replies, 1):
            if reply.status not in (0, SIGNALLED, ABANDONED):
                self.stop.check()
                raise ending(reply.status, f"{self.link.names[rank]}: {reply.data.decode()}")
        return replies

    def call[Result](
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
        private = list(map(msgpack.encode, arguments or [()] * len(self.ranks)))
        self.link.broadcast(
            Operation.SET_UP, msgpack.encode((method.__name__, can_abandon)), private
        )
        with suppress(Abandoned), self.stop.set_up(self.link.heartbeat if can_abandon else None):
            meanwhile()
        result_type = get_type_hints(method)["return"]
        return [msgpack.decode(reply.data, type=result_type) for reply in self._gather_ranks()]
