"""Ranks start wherever people use the library, and open no port to the network."""

import ipaddress
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from multiprocessing import get_context

import psutil
import pytest

from specfed_mpi import Ensemble
from specfed_mpi.library.launcher import RankProcesses
from specfed_mpi.system.launch import prepare_environment

# Slurm 23.11 and later set the first six inside every allocation.
INSIDE_SLURM = {
    "HYDRA_BOOTSTRAP": "slurm",
    "HYDRA_LAUNCHER_EXTRA_ARGS": "--external-launcher",
    "I_MPI_HYDRA_BOOTSTRAP": "slurm",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": "--external-launcher",
    "OMPI_MCA_plm_slurm_args": "--external-launcher",
    "PRTE_MCA_plm_slurm_args": "--external-launcher",
    "OMPI_MCA_plm": "slurm",
    "SLURM_JOBID": "1",
    "SLURM_NODELIST": "localhost",
    "SLURM_TASKS_PER_NODE": "1",
}
OPEN_MPI = {
    "SPECFED_MPIRUN": "mpirun.openmpi",
    "MPI4PY_LIBMPI": "libmpi.so.40",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}
LAUNCHERS = {
    "default": {},
    "hydra": {"SPECFED_MPIRUN": "mpiexec.hydra"},
    "hydra-ofi": {"SPECFED_MPIRUN": "mpiexec.hydra", "MPIR_CVAR_CH4_NETMOD": "ofi"},
    "open-mpi": OPEN_MPI,
}
WAITING_RANK = """
import os, sys
from specfed_mpi.system.launch import prepare_environment
prepare_environment()
from mpi4py import MPI
pids = MPI.COMM_WORLD.allgather(os.getpid())
if MPI.COMM_WORLD.rank == 0:
    print(pids, flush=True)
    sys.stdin.readline()
MPI.COMM_WORLD.Barrier()
"""


def set_variables(monkeypatch, variables):
    if not shutil.which(launcher := variables.get("SPECFED_MPIRUN", "mpirun")):
        pytest.skip(f"{launcher} is not installed")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def open_ports(processes):
    """The addresses on which these processes listen beyond loopback."""
    return {
        connection.laddr
        for process in processes
        for connection in process.net_connections()
        if not connection.raddr and not ipaddress.ip_address(connection.laddr.ip).is_loopback
    }


@pytest.mark.parametrize("name", ["default", "hydra", "open-mpi"])
def test_ranks_start_inside_slurm_with_a_long_tmpdir_and_a_large_environment(
    name, monkeypatch, tmp_path
):
    (scratch := tmp_path / ("long" * 30)).mkdir()
    (srun := tmp_path / "srun").write_text("#!/bin/sh\necho 'asked for a new job' >&2; exit 1\n")
    srun.chmod(0o755)
    many = {f"MODULE_{number}": f"'{number}\n" for number in range(500)}
    places = {"TMPDIR": str(scratch), "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    set_variables(monkeypatch, LAUNCHERS[name] | INSIDE_SLURM | many | places)
    monkeypatch.setattr(tempfile, "tempdir", None)
    before = set(psutil.Process().children(recursive=True))
    with closing(RankProcesses(2)):
        started = set(psutil.Process().children(recursive=True)) - before
        ranks = {process for process in started if not process.children()}
        assert len(ranks) == 2 and all(rank.environ().items() >= many.items() for rank in ranks)
        assert open_ports(ranks) <= open_ports(started - ranks)  # Hydra hands its socket down.
        if name == "default" and shutil.which("mpiexec.gforker"):
            assert not open_ports(started)
    assert not psutil.wait_procs(started, 5)[1]


@pytest.mark.parametrize("name", ["hydra", "hydra-ofi", "open-mpi"])
def test_a_jobs_ranks_on_one_machine_listen_on_loopback_only(name, monkeypatch):
    set_variables(monkeypatch, LAUNCHERS[name])
    command = [os.environ["SPECFED_MPIRUN"], "-n", "2", sys.executable, "-c", WAITING_RANK]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        ports = open_ports(map(psutil.Process, json.loads(launcher.stdout.readline())))
        assert ports <= open_ports([launcher])


@pytest.mark.parametrize(
    ("variables", "is_kept_local"),
    [
        ({"MPI_LOCALNRANKS": "3", "PMI_SIZE": "3"}, True),
        ({"MPI_LOCALNRANKS": "2", "PMI_SIZE": "3"}, False),
        ({"MPI_LOCALNRANKS": "3", "PMI_SIZE": "3", "UCX_TLS": "rc"}, False),
        ({"SLURM_STEP_TASKS_PER_NODE": "3", "SLURM_STEP_NUM_TASKS": "3"}, True),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x3)", "SLURM_STEP_NUM_TASKS": "3"}, False),
        (
            {"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_SIZE": "2"}
            | {"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_STEP_NUM_TASKS": "1"},
            False,
        ),
        ({}, False),
    ],
)
def test_ranks_on_several_machines_keep_their_network(variables, is_kept_local, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    prepare_environment()
    assert ("UCX_NET_DEVICES" in os.environ) == ("OMPI_MCA_btl" in os.environ) == is_kept_local


def test_a_forked_child_is_refused_at_once_and_leaves_the_ranks_alone(zoo):
    def call_and_close():
        with pytest.raises(RuntimeError, match="forked child"):
            ensemble.generate("a")
        ensemble.close()

    with Ensemble(workers=zoo.workers[:1], max_new_tokens=2) as ensemble:
        child = get_context("fork").Process(target=call_and_close, daemon=True)
        child.start()
        child.join(10)
        assert child.exitcode == 0
        assert ensemble.generate("a")[0].token_ids
