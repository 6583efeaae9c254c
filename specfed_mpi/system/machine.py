"""Finds the cores and the memory that a rank may use on its host."""

import os
import resource
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass(frozen=True)
class Machine:
    host: str
    cpus: frozenset[int]
    cores: int
    cores_granted: int | None  # Slurm grants these, but does not always bind the task to them.
    threads_wanted: int | None
    free_bytes: int
    limit_bytes: int | None
    used_bytes: int
    # This many bytes are left under ulimit -v or -d, which count untouched memory too.
    free_addresses: int | None = None


def _physical_cores(cpus: frozenset[int]) -> int:
    paths = [
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus
    ]
    return len({path.read_text() if path.exists() else path for path in paths})


def _memory_limit() -> int | None:
    """Returns the tightest limit of this process's cgroups, which Slurm and containers set."""
    membership = Path("/proc/self/cgroup")
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        for folder in (Path(group), *Path(group).parents) if name else ():
            path = Path(f"/sys/fs/cgroup/{controller}{folder}/{name}")
            if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits, default=None)


def _free_addresses(memory: Any) -> int | None:
    used = {resource.RLIMIT_AS: memory.vms, resource.RLIMIT_DATA: getattr(memory, "data", 0)}
    limits = {kind: resource.getrlimit(kind)[0] for kind in used}
    free = (limit - used[kind] for kind, limit in limits.items() if limit != resource.RLIM_INFINITY)
    return min(free, default=None)


def _count_in(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else None


def this_machine() -> Machine:
    process = psutil.Process()
    can_bind = hasattr(process, "cpu_affinity")  # macOS has no CPU affinity.
    cpus = frozenset(process.cpu_affinity() if can_bind else range(os.cpu_count() or 1))
    return Machine(
        host=socket.gethostname(),
        cpus=cpus,
        cores=_physical_cores(cpus),
        cores_granted=_count_in("SLURM_CPUS_PER_TASK"),
        threads_wanted=_count_in("OMP_NUM_THREADS"),
        free_bytes=psutil.virtual_memory().available,
        limit_bytes=_memory_limit(),
        used_bytes=process.memory_info().rss,
        free_addresses=_free_addresses(process.memory_info()),
    )
