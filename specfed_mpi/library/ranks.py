"""Gives a program its ranks: those of its launcher, or else new ones on this machine."""

from collections.abc import Generator
from typing import Any, Protocol

from specfed_mpi.library.calls import Caller
from specfed_mpi.system.launch import launched_ranks


class Ranks(Protocol):
    caller: Caller

    def call(self, method: str, *arguments: Any) -> Generator[str, None, Any]:
        """Runs a method of rank 0's `Session`. Yields its text, and returns its result."""

    def close(self) -> None: ...


def start_ranks(given: dict[str, Any]) -> Ranks:
    """Returns once the models that the settings in `given` name are loaded."""
    if launched_ranks() > 1:
        from specfed_mpi.library.launched import LaunchedRanks

        return LaunchedRanks(given)
    from specfed_mpi.library.spawned import SpawnedRanks

    return SpawnedRanks(given)
