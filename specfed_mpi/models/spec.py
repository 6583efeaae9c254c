"""Which model a rank is to load, and how."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSpec:
    name: str
    device: str = "auto"
    dtype: str = "auto"
    gpu_mode: str = "auto"
    allow_pickle: bool = False
    # Of the run that is being resumed.
    revision: str = ""
