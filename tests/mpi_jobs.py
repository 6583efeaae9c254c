"""Runs jobs, under real MPI or in this process, and reads what they leave."""

import json
import os
import select
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unittest import mock

import driver
import h5py
import psutil

from specfed_mpi.library.launched import LaunchedRanks
from specfed_mpi.settings import DEFAULT_WORKERS, listed
from specfed_mpi.transport.local import LocalLink
from specfed_mpi.worker.host import WorkerHost

ROOT = Path(__file__).parent.parent
# To test another MPI, set this to its launcher and MPI4PY_LIBMPI to its library.
MPIRUN = shlex.split(os.environ.get("TEST_MPIRUN", "mpirun"))


def flags(**options):
    arguments = []
    for name, value in options.items():
        if value is not None:
            value = json.dumps(value) if isinstance(value, dict) else value
            values = [] if value is True else value if isinstance(value, list) else [value]
            arguments += ["--" + name.replace("_", "-"), *map(str, values)]
    return arguments


@dataclass
class Run:
    folder: Path
    code: int = 0
    output: str = ""

    @property
    def rows(self):
        path = self.folder / "generations.jsonl"
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def tokens(self):
        return [row["token_ids"] for row in self.rows]

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    def table(self, name):
        with h5py.File(self.folder / "metrics.h5") as file:
            return {column: values[:] for column, values in file[name].items()}


def start(ranks, arguments, **options):
    command = [*MPIRUN, "-n", str(ranks), sys.executable, "-m", "specfed_mpi.run", *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, text=True, **pipes, **options)


def kill_tree(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()


def finish(process, folder, seconds=180):
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        kill_tree(process)
    return Run(Path(folder), process.returncode, output)


def ranks_of(process):
    """The job's Python processes, in rank order."""
    found = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        environment = child.environ()
        rank = environment.get("PMI_RANK", environment.get("OMPI_COMM_WORLD_RANK"))
        if rank and "specfed_mpi.run" in child.cmdline():
            found[int(rank)] = child
    return [found[rank] for rank in sorted(found)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class World:
    """Runs jobs in this process, over the transport's twin."""

    def __init__(self, folder):
        self._folders = (folder / f"run-{number}" for number in count())

    def _outcome(self, arguments, patches, ranks):
        return driver.run(arguments, LocalLink(ranks, WorkerHost), patches)

    def attempt(self, patches=None, ranks=None, **options):
        options.setdefault("out", next(self._folders))
        ranks = ranks or len(listed(options.get("workers", DEFAULT_WORKERS))) + 1
        return Run(Path(options["out"]), **self._outcome(flags(**options), patches, ranks))

    def run(self, **options):
        run = self.attempt(**options)
        assert run.code == 0, run.output
        return run

    def refusal(self, **options):
        """The message of a job that must be refused before any weights load."""
        patches = {"specfed_mpi.models.loading.LocalModel.load": lambda *_, **__: 1 / 0}
        run = self.attempt(patches, **options)
        assert run.code == 2, run.output
        return run.output


class MpiWorld(World):
    """One mpirun that runs job after job; see driver.py."""

    def __init__(self, ranks, folder):
        super().__init__(folder)
        pipes = [folder / "requests", folder / "outcomes"]
        for pipe in pipes:
            os.mkfifo(pipe)
        command = [*MPIRUN, "-n", str(ranks), sys.executable, ROOT / "tests/driver.py", *pipes]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        # Opened for both directions, so that neither blocks if the launch fails.
        self._requests, self._outcomes = (open(pipe, "r+b", 0) for pipe in pipes)  # noqa: SIM115

    def _outcome(self, arguments, patches, ranks):
        assert not patches
        self._requests.write(json.dumps(arguments).encode() + b"\n")
        wait_until(
            lambda: select.select([self._outcomes], [], [], 1)[0] or self._process.poll(), 300
        )
        assert self._process.poll() is None, "the MPI world died"
        return json.loads(self._outcomes.readline())

    def close(self):
        self._requests.close()
        self._outcomes.close()
        try:
            assert self._process.wait(30) == 0
        finally:
            kill_tree(self._process)


class LocalRanks(LaunchedRanks):
    """The library's ranks in this process, over the transport's twin."""

    def __init__(self, given, ranks=None):
        link = LocalLink(ranks or len(given["workers"]) + 1, WorkerHost)
        with mock.patch("specfed_mpi.library.launched.server_link", lambda: link):
            super().__init__(given)
