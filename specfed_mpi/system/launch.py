"""What a rank's process starts with: its environment, its launcher and the rank count."""

import gc
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from specfed_mpi.errors import InputError

# SLURM_NTASKS is left out: it is also set for a batch script's own single process.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")
_ENVIRONMENT = {
    # Ranks on one host take turns, so a finished rank's threads must stop spinning soon.
    "GOMP_SPINCOUNT": "10000",
    "KMP_BLOCKTIME": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TQDM_DISABLE": "1",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def prepare_environment() -> None:
    """Libraries read these on import."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


@contextmanager
def large_imports() -> Iterator[None]:
    """Collections would take an eighth of the time that torch and transformers take to import."""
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
    """This process's rank according to its launcher, known without MPI."""
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)


def launched_ranks() -> int:
    """How many processes the launcher started; 1 if there was none."""
    return max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)


def _mismatch(symptom: str, library: str) -> InputError:
    return InputError(
        f"{symptom}: the launcher does not match the MPI library ({library}). Use that library's "
        "own mpirun, or srun --mpi=pmi2 for MPICH and srun --mpi=pmix for Open MPI. To use another "
        "library, set MPI4PY_LIBMPI to its libmpi.so."
    )


def check_launcher(library: str) -> None:
    """Before MPI starts, since MPICH aborts under Open MPI's mpirun."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and "MPICH" in library:
        raise _mismatch("Open MPI's mpirun started this job", library)


def check_world(size: int, library: str, workers: int, arguments: list[str]) -> None:
    launched = launched_ranks()
    if size == 1 and launched > 1:
        raise _mismatch(
            f"{launched} processes were started, but each is alone in its world", library
        )
    if size != workers + 1:
        command = ["mpirun", "-n", str(workers + 1), "python", *arguments]
        raise InputError(
            f"This job needs {workers + 1} ranks, one for the server and one for each model in "
            f"--workers, but it has {size}. Run:\n  {shlex.join(command)}"
        )
