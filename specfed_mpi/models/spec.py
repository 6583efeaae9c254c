"""Which model a rank is to load, and how."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSpec:
    name: str
    device: str = "auto"
    dtype: str = "auto"
    gpu_mode: str = "auto"
    allow_pickle: bool = False
    revision: str = ""  # A resumed run names the revision that it began with.
    is_audited: bool = False  # An audit measures small errors, so `auto` must not round on a CPU.
