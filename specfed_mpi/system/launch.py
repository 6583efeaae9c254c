"""Prepares a rank's environment, and checks its launcher and the number of ranks."""

import gc
import multiprocessing
import os
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from specfed_mpi.errors import InputError

# SLURM_NTASKS is left out: it is also set for a batch script's own single process.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")
# Each launcher names the ranks on this machine, then all ranks. Slurm comes last, since an mpirun
# that runs inside its job may start a step with other counts.
_LOCAL_AND_ALL_RANKS = (
    ("MPI_LOCALNRANKS", "PMI_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"),
)
# Whoever sets one of these has chosen a network for that library, and loopback may not suit it.
_NETWORK_CHOICES = ("UCX_TLS", "UCX_NET_DEVICES", "FI_PROVIDER", "OMPI_MCA_pml", "OMPI_MCA_btl")
_LOOPBACK_INDEX = 1
_ENVIRONMENT = {
    # Ranks on one host take turns, so a finished rank's threads must stop spinning soon.
    "GOMP_SPINCOUNT": "10000",
    "KMP_BLOCKTIME": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TRITON_DEFAULT_FP_FUSION": "1",  # Triton warns if this is unset.
    "TQDM_DISABLE": "1",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def loopback_settings() -> dict[str, str]:
    """Variables that keep MPI to shared memory and loopback, where it would use every interface."""
    if not os.environ.keys().isdisjoint(_NETWORK_CHOICES):
        return {}
    loopback = socket.if_indextoname(_LOOPBACK_INDEX)
    by_interface = dict.fromkeys(("UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE"), loopback)
    # Open MPI's TCP transport listens on every interface, whichever one it is told to use.
    return by_interface | {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"}


def _is_on_one_machine() -> bool:
    for local, total in _LOCAL_AND_ALL_RANKS:
        if local in os.environ:
            return os.environ[local] == os.environ.get(total)
    return False


def prepare_environment(is_users_script: bool = False) -> None:
    """Sets the variables that libraries read when they are imported, and MPI when it starts."""
    for name, value in (
        _ENVIRONMENT | (loopback_settings() if _is_on_one_machine() else {})
    ).items():
        os.environ.setdefault(name, value)
    if not is_users_script:
        # numba and tqdm make locks. Under any other start method, those give each rank a child
        # process, and leave files in /dev/shm after a kill.
        multiprocessing.set_start_method("fork", force=True)


@contextmanager
def large_imports() -> Iterator[None]:
    """Pauses the garbage collector, which takes an eighth of the time of importing torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # the two calls move everything to the oldest generation
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def launcher_rank() -> int:
    """Returns this process's rank as its launcher gave it, which needs no MPI."""
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)


def launched_ranks() -> int:
    """Returns how many processes the launcher started, or 1 if there was no launcher."""
    return max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)


def _mismatch(symptom: str, library: str) -> InputError:
    return InputError(
        f"{symptom}: the launcher does not match the MPI library ({library}). Use that library's "
        "own mpirun, or srun --mpi=pmi2 for MPICH and srun --mpi=pmix for Open MPI. To use another "
        "library, set MPI4PY_LIBMPI to its libmpi.so."
    )


def check_launcher(library: str) -> None:
    """This check comes before MPI starts, since MPICH aborts under Open MPI's mpirun."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and "MPICH" in library:
        raise _mismatch("Open MPI's mpirun started this job", library)


def check_world(size: int, library: str) -> None:
    launched = launched_ranks()
    if size == 1 and launched > 1:
        raise _mismatch(
            f"{launched} processes were started, but each is alone in its world", library
        )


def check_rank_count(size: int, wanted: int, workers: int, arguments: list[str]) -> None:
    if size != wanted:
        command = ["mpirun", "-n", str(wanted), "python", *arguments]
        sharing = "" if wanted == workers + 1 else " (workers on one base model can share a rank)"
        raise InputError(
            f"This job needs {wanted} ranks, one for the server and one for each model in "
            f"--workers{sharing}, but it has {size}. Run:\n  {shlex.join(command)}"
        )
