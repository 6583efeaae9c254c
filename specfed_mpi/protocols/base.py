"""The two halves that every protocol has."""

from typing import Any, Protocol

from specfed_mpi.protocols.types import Draws, Guess, Need, PositionAnswers, Verdict
from specfed_mpi.transport.set_up import RaceConfig, UplinkConfig


class WorkerHalf(Protocol):
    def answer(self, draws: Draws, width: int) -> list[bytes]:
        """What to send for each position. The first ask has width 1."""

    def guesses(self, draws: Draws) -> list[list[Guess]]:
        """On bytes, a worker guesses how its model would go on."""

    def pack(self, answers: list[bytes]) -> bytes: ...


class ServerHalf(Protocol):
    def description(self) -> dict[str, Any]:
        """For the run's record."""

    def worker_config(self) -> RaceConfig | UplinkConfig:
        """Plain data from which each rank builds the workers' half."""

    def unpack(self, data: bytes, count: int) -> list[Any]: ...

    def guesses(self, draws: Draws) -> list[list[Guess]]:
        """For each position of a model's logits, the best first."""

    def decide(self, position: PositionAnswers) -> Verdict | list[Need]:
        """The token, or what it would take to know it."""
