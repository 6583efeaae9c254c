"""Starts the ranks of an `Ensemble` on this machine, connects to rank 0, and ends them."""

import filecmp
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

import psutil

import specfed_mpi
from specfed_mpi.errors import InputError, JobEnd, printable
from specfed_mpi.system.launch import loopback_settings

# Variables with these prefixes tell a launcher that it is inside a scheduler's job. It would then
# use that job's hosts, or ask the scheduler for a new job.
_OUTER_JOB = (
    "SLURM_", "PBS_", "LSB_", "LOADL_", "COBALT_", "PE_HOSTFILE", "PMI_", "PMIX_", "MPI_LOCAL",
    "HYDRA_", "I_MPI_HYDRA_", "I_MPI_PMI", "OMPI_COMM_", "OMPI_MCA_plm", "OMPI_MCA_ras",
    "OMPI_MCA_ess", "OMPI_MCA_orte_", "PRTE_MCA_plm", "PRTE_MCA_ras", "PRTE_MCA_prte_",
)  # fmt: skip
_LAUNCHER_SETTINGS = {
    "HYDRA_LAUNCHER": "fork",
    "I_MPI_HYDRA_BOOTSTRAP": "fork",
    # Open MPI would refuse more ranks than cores, and bind each rank to one core.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# MPICH's usual launcher listens on every network interface. This one opens no port.
_GFORKER = "mpiexec.gforker"
# gforker passes on at most 193 variables, so each rank reads its environment from a file. When a
# rank dies, gforker sends the others SIGINT and SIGQUIT, which must leave no traceback or core.
_GFORKER_RANK = """
import json, os, resource, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.execve(sys.argv[2], sys.argv[2:], os.environ | json.load(open(sys.argv[1])))
"""
_NEEDED_TO_START_PYTHON = ("PATH", "LD_", "DYLD_", "PYTHONHOME", "LANG", "LC_")
# A socket's whole path may have 103 bytes on macOS, and 107 on Linux.
_LONGEST_SOCKET_PARENT = 80
_LEAVING_SECONDS = 5.0
_LOG_TAIL_BYTES = 3000


def _find_launcher() -> Path:
    """A launcher beside this Python goes with the MPI library that pip installed there."""
    beside_python = [] if "MPI4PY_LIBMPI" in os.environ else [str(Path(sys.executable).parent)]
    name = os.environ.get("SPECFED_MPIRUN", "mpirun")
    found = shutil.which(name, path=os.pathsep.join([*beside_python, os.environ.get("PATH", "")]))
    if not found:
        raise InputError(
            f"{name} was not found. Load your site's MPI module, or: pip install mpich"
        )
    hydra, gforker = (Path(found).with_name(other) for other in ("mpiexec.hydra", _GFORKER))
    has_gforker = gforker.exists() and hydra.exists() and filecmp.cmp(found, hydra)
    return gforker if has_gforker and "SPECFED_MPIRUN" not in os.environ else Path(found)


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_OUTER_JOB)}
    # The ranks must find this package even if only sys.path led to it.
    home = str(Path(specfed_mpi.__file__).parent.parent)
    path = os.pathsep.join(filter(None, [kept.get("PYTHONPATH"), home]))
    if granted := os.environ.get("SLURM_CPUS_PER_TASK"):
        kept.setdefault("OMP_NUM_THREADS", granted)
    return _LAUNCHER_SETTINGS | loopback_settings() | kept | {"PYTHONPATH": path}


def _launch(
    ranks: int, command: list[str], folder: Path, log: IO[bytes]
) -> subprocess.Popen[bytes]:
    """`folder` is private, and lasts until every rank has started."""
    launcher, environment = _find_launcher(), _environment()
    if launcher.name == _GFORKER:
        (file := folder / "environment.json").write_text(json.dumps(environment))
        command = [sys.executable, "-PSc", _GFORKER_RANK, str(file), *command]
        environment = {
            name: value
            for name, value in environment.items()
            if name.startswith(_NEEDED_TO_START_PYTHON)
        }
    return subprocess.Popen(
        [launcher, "-n", str(ranks), *command],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=environment,
        start_new_session=True,  # The terminal's Ctrl-C must not reach the ranks.
    )


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """Only this user can enter the folder, and so reach a socket in it."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_PARENT
    return tempfile.TemporaryDirectory(dir=None if is_short else "/tmp")


def _end(process: subprocess.Popen[bytes], sockets: list[socket.socket], owner_pid: int) -> None:
    """Hanging up tells the ranks to leave. Killed ranks would leave MPI's shared memory behind."""
    if os.getpid() != owner_pid:  # A forked child leaves its parent's ranks alone.
        return
    for open_socket in sockets:
        with suppress(OSError), open_socket:
            open_socket.shutdown(socket.SHUT_RDWR)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_LEAVING_SECONDS if sockets else 0)
    if process.poll() is None:
        with suppress(psutil.Error):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                descendant.kill()
        process.kill()
        process.wait()
    with suppress(OSError):  # After an abort, gforker leaves a frozen rank behind.
        os.killpg(process.pid, signal.SIGKILL)


def refuse_forked_child(owner_pid: int) -> None:
    """A forked child has none of its parent's threads, so its call would wait for ever."""
    if os.getpid() != owner_pid:
        raise JobEnd(
            f"This Ensemble belongs to process {owner_pid}, and a forked child cannot call it. "
            "Call it from the process that made it, with a list of prompts or from several threads."
        )


class RankProcesses:
    """Running ranks of `specfed_mpi.library.host`. `connection` leads to rank 0.

    The ranks end on `close`, when this object is collected, and when this process ends.
    """

    def __init__(self, ranks: int) -> None:
        self.owner_pid = os.getpid()
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._sockets: list[socket.socket] = []
        with _private_folder() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder}/s")
            listener.listen()
            host = [sys.executable, "-Pm", "specfed_mpi.library.host", address, str(self.owner_pid)]
            self._process = _launch(ranks, host, Path(folder), self._log)
            self._end = weakref.finalize(self, _end, self._process, self._sockets, self.owner_pid)
            try:
                self.connection = self._accept(listener)
            except BaseException:
                self.close()
                raise

    def _accept(self, listener: socket.socket) -> Connection:
        listener.settimeout(0.1)
        while self._process.poll() is None:
            with suppress(TimeoutError):
                self._sockets.append(listener.accept()[0])
                return Connection(os.dup(self._sockets[0].fileno()))
        raise self.end_after_death()

    def end_after_death(self) -> JobEnd:
        """Ends the remaining ranks, and returns an error that quotes their last output."""
        with suppress(subprocess.TimeoutExpired):  # The launcher says which rank died.
            self._process.wait(_LEAVING_SECONDS)
        self._end()
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, max(size - _LOG_TAIL_BYTES, 0))
        output = printable(tail.decode(errors="replace").strip())
        return JobEnd(f"A rank has died, so make a new Ensemble. The ranks' last output:\n{output}")

    def close(self) -> None:
        self._end()
        self._log.close()
