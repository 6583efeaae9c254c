"""Ranks that a program starts for itself. It holds no MPI, so no rank's death can end it."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

import psutil

import specfed_mpi
from specfed_mpi.command_line import settings_from
from specfed_mpi.errors import InputError, JobEnd, ending, printable

# What tells a launcher that it is inside another job, whose hosts it would then use.
_OUTER_JOB = ("SLURM_", "PBS_", "LSB_", "PMI_", "PMIX_", "OMPI_COMM_", "HYDRA_HOST_FILE")
# Open MPI would refuse more ranks than cores, and bind each to one.
_OPEN_MPI = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
_LEAVING_SECONDS = 5.0
_LOG_TAIL = 3000  # bytes


def _launcher() -> str:
    """The one beside this Python goes with the MPI library that pip installed there."""
    own = [] if "MPI4PY_LIBMPI" in os.environ else [str(Path(sys.executable).parent)]
    named = os.environ.get("SPECFED_MPIRUN", "mpirun")
    if found := shutil.which(named, path=os.pathsep.join([*own, os.environ.get("PATH", "")])):
        return found
    raise InputError(f"{named} was not found. Load your site's MPI module, or: pip install mpich")


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_OUTER_JOB)}
    # The ranks must find this package even if only sys.path led to it.
    home = str(Path(specfed_mpi.__file__).parent.parent)
    path = os.pathsep.join(filter(None, [kept.get("PYTHONPATH"), home]))
    if granted := os.environ.get("SLURM_CPUS_PER_TASK"):
        kept.setdefault("OMP_NUM_THREADS", granted)
    return _OPEN_MPI | kept | {"PYTHONPATH": path}


def _end(process: subprocess.Popen[bytes], sockets: list[socket.socket], owner: int) -> None:
    """Hanging up tells the ranks to leave. Killed ones would leave MPI's shared memory behind."""
    if os.getpid() != owner:  # a forked child leaves them alone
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


def _listen(connection: Connection, inbox: SimpleQueue[Any]) -> None:
    with suppress(EOFError, OSError):
        while True:
            inbox.put(connection.recv())
    inbox.put(None)


class SpawnedRanks:
    """Threads read and write the socket, so that Ctrl-C never cuts a message in half."""

    def __init__(self, given: dict[str, Any]) -> None:
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._inbox, self._sender = SimpleQueue[Any](), ThreadPoolExecutor(1)
        self._numbers, self._has_died = count(1), False
        self._end: Callable[[], object] = lambda: None
        try:
            workers = len(settings_from(given).workers)
            self._connection = self._start(workers + 1)
            arguments = self._connection, self._inbox
            threading.Thread(target=_listen, args=arguments, daemon=True).start()
            self.call("start", "ipykernel" in sys.modules or sys.stderr.isatty(), workers)
            self.call("load", given)
        except BaseException:
            self.close()
            raise

    def _start(self, ranks: int) -> Connection:
        # Only this user can enter the folder, and so reach the socket.
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as door:
            door.bind(address := f"{folder}/s")
            door.listen()
            door.settimeout(0.1)
            host = [
                sys.executable,
                "-P",
                "-m",
                "specfed_mpi.library.host",
                address,
                str(os.getpid()),
            ]
            self._process = subprocess.Popen(
                [_launcher(), "-n", str(ranks), *host],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=_environment(),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
            sockets: list[socket.socket] = []
            self._end = weakref.finalize(self, _end, self._process, sockets, os.getpid())
            while self._process.poll() is None:
                with suppress(TimeoutError):
                    sockets.append(door.accept()[0])
                    return Connection(os.dup(sockets[0].fileno()))
        raise self._death()

    def _death(self) -> JobEnd:
        self._has_died = True
        with suppress(subprocess.TimeoutExpired):  # the launcher says which rank it was
            self._process.wait(5)
        self._end()
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL, max(size - _LOG_TAIL, 0))
        output = printable(tail.decode(errors="replace").strip())
        return JobEnd(f"A rank has died, so make a new Ensemble. The ranks' last output:\n{output}")

    def call(self, method: str, *arguments: Any) -> Any:
        if self._has_died:
            raise self._death()
        number = next(self._numbers)
        try:
            self._sender.submit(self._connection.send, (number, method, arguments))
            while message := self._inbox.get():
                answered, kind, value = message
                if answered != number:  # of a call that was interrupted
                    continue
                if kind != "text":
                    break
                print(value, end="", file=sys.stderr, flush=True)
        except BaseException:
            self._sender.submit(self._connection.send, (number, "cancel", ()))
            raise
        if not message:
            raise self._death()
        if kind == "error":
            raise ending(*value)
        return value

    def close(self) -> None:
        self._end()
        self._sender.shutdown()
        self._log.close()
