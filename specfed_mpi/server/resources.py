"""Shares cores and memory among the ranks. Lists here are by rank."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from specfed_mpi.errors import InputError
from specfed_mpi.machine import Machine
from specfed_mpi.models.cache import blocks_for
from specfed_mpi.settings import Settings

if TYPE_CHECKING:
    from specfed_mpi.models.loading import Footprint

_WORKING_BYTES = 300 * 2**20  # per model: activations, logits and compiled kernels
_CACHE_SHARE = 0.7  # of the memory that the weights leave


@dataclass(frozen=True)
class Resources:
    turns: list[list[int]]  # groups of workers that share cores
    threads: list[int]
    blocks: int
    batch_size: int


def _turns(machines: list[Machine], footprints: "list[Footprint | None]") -> list[list[int]]:
    """Two busy ranks on the same cores stall each other's threads, so they run in turn."""
    groups: list[list[int]] = []
    for rank in range(1, len(machines)):

        def contends(other: int, rank: int = rank) -> bool:
            on_gpu = any(f and f.gpu for f in (footprints[rank], footprints[other]))
            first, second = machines[rank], machines[other]
            return not on_gpu and first.host == second.host and bool(first.cpus & second.cpus)

        touching = [group for group in groups if any(map(contends, group))]
        groups = [group for group in groups if group not in touching]
        groups.append(sorted([rank, *(other for group in touching for other in group)]))
    return [[rank - 1 for rank in group] for group in groups]


def _threads(machine: Machine, machines: list[Machine]) -> int:
    sharers = [m for m in machines if m.host == machine.host and m.cpus & machine.cpus]
    granted = sum(sharer.cores_granted or machine.cores for sharer in sharers)
    return machine.threads_wanted or min(machine.cores, granted)


def _free_bytes(machines: list[Machine]) -> int:
    used = sum(machine.used_bytes for machine in machines)
    limits = [machine.limit_bytes - used for machine in machines if machine.limit_bytes]
    return min(limits + [machine.free_bytes for machine in machines])


def _cache_tokens(machines: list[Machine], footprints: "list[Footprint | None]") -> int:
    """How many tokens every model's cache can hold."""
    pools: dict[tuple[str, str | None], list[Footprint]] = defaultdict(list)
    for machine, footprint in zip(machines, footprints, strict=True):
        if footprint:
            pools[machine.host, footprint.gpu].append(footprint)
    tokens = []
    for (host, gpu), models in pools.items():
        free = _free_bytes([machine for machine in machines if machine.host == host])
        free = min(model.gpu_free_bytes for model in models) if gpu else free
        needed = sum(model.weight_bytes + _WORKING_BYTES for model in models)
        if needed > free:
            raise InputError(
                f"The models on {'a GPU of ' if gpu else ''}{host} need {needed / 1e9:.1f} GB, and "
                f"{free / 1e9:.1f} GB is free. Ask for more memory, spread the ranks over more "
                "hosts, or choose smaller models."
            )
        tokens.append(int((free - needed) * _CACHE_SHARE) // sum(m.token_bytes for m in models))
    return min(tokens)


def share_out(
    settings: Settings, machines: list[Machine], footprints: "list[Footprint | None]", context: int
) -> Resources:
    threads = [settings.threads or _threads(machine, machines) for machine in machines]
    if settings.batch_size != "auto":
        batch_size = settings.batch_size
    elif any(footprint and footprint.gpu for footprint in footprints):
        batch_size = 128
    else:  # enough rows for the products to be bound by arithmetic; more would only take memory
        batch_size = min(max(4 * max(threads), 32), 128)
    affordable = _cache_tokens(machines, footprints)
    if (settings.cache_tokens or 0) > affordable / _CACHE_SHARE:
        raise InputError(
            f"--cache-tokens {settings.cache_tokens} does not fit in memory. "
            f"Use {affordable} or less."
        )
    blocks = min(
        blocks_for(settings.cache_tokens or affordable), (batch_size + 1) * blocks_for(context)
    )
    return Resources(_turns(machines, footprints), threads, max(blocks, 1), batch_size)
