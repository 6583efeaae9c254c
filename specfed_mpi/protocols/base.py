"""The two halves that every protocol has."""

from typing import Any, Protocol

from specfed_mpi.protocols.types import Draws, Guess, Need, PositionAnswers, Verdict


class WorkerHalf(Protocol):
    """Made on the server, and sent to its worker."""

    def answer(self, draws: Draws, width: int) -> list[bytes]:
        """What to send for each position. The first ask has width 1."""

    def pack(self, answers: list[bytes]) -> bytes: ...


class ServerHalf(Protocol):
    def description(self) -> dict[str, Any]:
        """For the run's record."""

    def worker_half(self, worker: int) -> WorkerHalf: ...

    def unpack(self, data: memoryview, count: int) -> list[Any]: ...

    def guesses(self, draws: Draws) -> list[list[Guess]]:
        """For each position of a model's logits, the best first."""

    def decide(self, ballot: PositionAnswers) -> Verdict | list[Need]:
        """The token, or what it would take to know it."""
