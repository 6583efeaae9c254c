"""Every protocol has two halves: one runs on each worker, and one on the server."""

from typing import Any, Protocol

from specfed_mpi.protocols.types import Draws, Guess, Need, PositionAnswers, Verdict
from specfed_mpi.transport.set_up import RaceConfig, UplinkConfig


class WorkerHalf(Protocol):
    def answer(self, draws: Draws, width: int) -> list[bytes]:
        """Returns the bytes to send for each position. A first ask has width 1."""

    def pack(self, answers: list[bytes]) -> bytes: ...


class ServerHalf(Protocol):
    def description(self) -> dict[str, Any]:
        """Returns what a run's manifest records about the protocol."""

    def worker_config(self) -> RaceConfig | UplinkConfig:
        """Returns the plain data from which each worker builds its half."""

    def unpack(self, data: bytes, count: int) -> list[Any]: ...

    def guesses(self, draws: Draws) -> list[Guess]:
        """Returns a guess for each position of a model's logits."""

    def decide(self, position: PositionAnswers) -> Verdict | list[Need]:
        """Returns the ensemble's token, or the second asks that are needed to find it."""
