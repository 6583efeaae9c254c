"""A router chooses the workers' weights from a prompt's text. Using one needs only numpy."""

from specfed_mpi.router.file import read_router
from specfed_mpi.router.model import Router

__all__ = ["Router", "read_router"]
