"""Run an ensemble of LLMs that live on different machines, as a library or as one MPI job."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specfed_mpi.api import Ensemble, Results, Sample, Score

__version__ = "0.3.0"
__all__ = ["Ensemble", "Results", "Sample", "Score"]


def __getattr__(name: str) -> Any:
    """Late, so that the commands handle signals before anything slow is imported."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from specfed_mpi import api

    return getattr(api, name)
