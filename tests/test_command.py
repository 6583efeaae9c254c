"""The command itself, as a user starts it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import faults
import oracle
import pytest
from mpi_jobs import MPIRUN, ROOT, Run, finish, flags, start

COMMAND = [sys.executable, "-m", "specfed_mpi.run"]


def shell(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def test_help_needs_neither_mpi_nor_torch():
    result = shell(sys.executable, "-X", "importtime", *COMMAND[1:], "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "--uplink-k" in result.stdout
    assert "pydantic" in imported and not {"torch", "mpi4py"} & imported


def test_a_wrong_launch_prints_the_command_that_works(tmp_path):
    arguments = ["--workers", "a", "b", "c", "--template", "it's {prompt}"]
    wanted = (
        """mpirun -n 4 python -m specfed_mpi.run --workers a b c --template 'it'"'"'s {prompt}'"""
    )
    for launcher in ([], [*MPIRUN, "-n", "2"]):
        result = shell(*launcher, *COMMAND, *arguments, cwd=tmp_path)
        assert (result.returncode, result.stderr.count(wanted)) == (2, 1)
    result = shell(*COMMAND, cwd=tmp_path, env=os.environ | {"SLURM_STEP_NUM_TASKS": "3"})
    assert result.returncode == 2 and "--mpi=pmi2" in result.stderr
    if "TEST_MPIRUN" not in os.environ:
        result = shell(*COMMAND, cwd=tmp_path, env=os.environ | {"OMPI_COMM_WORLD_SIZE": "3"})
        assert result.returncode == 2 and "Open MPI's mpirun started" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options", [{"weights": [1]}, {"prompts": "missing.txt"}, {"workers": ["./a", "./b"]}], ids=str
)
def test_bad_input_is_said_once(options, tmp_path):
    run = finish(start(3, flags(**options), cwd=tmp_path), tmp_path)
    assert (run.code, run.output.count("error:")) == (2, 1), run.output
    assert "Traceback" not in run.output
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.slow
def test_a_workers_exception_ends_the_job_and_a_slow_load_does_not(zoo, tmp_path):
    saboteur = (
        "import sys, time, specfed_mpi.run as run, specfed_mpi.worker.host as worker\n"
        "start = worker.WorkerHost.start\n"
        "def slow_then_broken(self, assignment):\n"
        "    time.sleep(5)\n"
        "    start(self, assignment)\n"
        "    self.responder.respond = lambda *messages: bytearray(2**60)\n"
        "worker.WorkerHost.start = slow_then_broken\n"
        "sys.exit(run.main(sys.argv[1:]))"
    )
    arguments = flags(**zoo.job, out=tmp_path / "out", timeout=3)
    others = [*COMMAND, *arguments]
    middle = [":", "-n", "1", sys.executable, "-c", saboteur, *arguments, ":", "-n", "1"]
    result = shell(*MPIRUN, "-n", "1", *others, *middle, *others)
    assert (result.returncode, result.stderr.count("error:")) == (1, 1), result.stderr
    assert "rank 1 on " in result.stderr and f"({zoo.workers[0]}): MemoryError" in result.stderr


@pytest.mark.slow
def test_a_deadlock_ends_in_a_time_out(zoo, tmp_path):
    """The worker waits for a message that nobody sends, and so still beats."""
    saboteur = (
        "import sys, specfed_mpi.run as run, specfed_mpi.worker.host as worker\n"
        "def describe(self, specs) -> list[str]: self._link.receive()\n"
        "worker.WorkerHost.describe = describe\n"
        "sys.exit(run.main(sys.argv[1:]))"
    )
    arguments = flags(workers=zoo.workers[0], out=tmp_path / "out", timeout=2)
    result = shell(*MPIRUN, "-n", "2", sys.executable, "-c", saboteur, *arguments)
    assert result.returncode and "No rank has made progress" in result.stderr, result.stderr


@pytest.mark.slow
def test_one_ranks_failure_ends_the_others_downloads(zoo, tmp_path):
    stalled = (
        "import sys, time, specfed_mpi.run as run, specfed_mpi.worker.host as host\n"
        "def fetch(self) -> None: time.sleep(3600) if self._link.rank == 1 else 1 / 0\n"
        "host.WorkerHost.fetch = fetch\n"
        "sys.exit(run.main(sys.argv[1:]))"
    )
    arguments = flags(workers=zoo.workers, out=tmp_path / "out")
    result = shell(*MPIRUN, "-n", "3", sys.executable, "-c", stalled, *arguments)
    assert (result.returncode, result.stderr.count("error:")) == (1, 1), result.stderr
    assert f"({zoo.workers[1]}): ZeroDivisionError" in result.stderr


@pytest.mark.parametrize("mount", ["-o ro", "-o size=4k"], ids=["read-only", "full"])
@pytest.mark.slow
def test_kernels_run_where_they_cannot_be_cached(tmp_path, mount):
    if shell("unshare", "--mount", "true").returncode:
        pytest.skip("mounting needs root")
    code = (
        "import numpy as np; from specfed_mpi.models.cpu.elementwise import total\n"
        "print(total(np.ones(3, np.float32)))"
    )
    script = (
        f"mount --bind -o ro {ROOT} {ROOT} && mount -t tmpfs {mount} none $HOME && "
        'cd / && exec "$0" -c "$1"'
    )
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    result = shell(
        "unshare", "--mount", "sh", "-c", script, sys.executable, code, env=os.environ | home
    )
    assert result.stdout == "3.0\n", result.stderr


@pytest.mark.slow
def test_kills_stops_and_signals_lose_nothing(zoo, tmp_path):
    models = {"workers": zoo.workers, "draft": zoo.draft}
    tally = faults.campaign(models, tmp_path, trials=5, seed=0, samples=30, share_during_start=0)
    assert tally.total() - tally["runs completed"] == 5


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.slow
def test_installed_outside_the_checkout(zoo, tmp_path):
    """The new environment borrows this one's libraries, but not its copy of the package."""
    project, environment = tmp_path / "project", tmp_path / "environment"
    shutil.copytree(
        ROOT / "specfed_mpi", project / "specfed_mpi", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    shell(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=project, check=True)
    git = "git init && git add . && git -c user.name=t -c user.email=t@localhost commit -m ."
    shell("sh", "-c", git, cwd=project, check=True)
    venv.create(environment, symlinks=True)
    python, (packages,) = environment / "bin/python", environment.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    for target in (f"git+file://{project}", *project.glob("dist/*.whl")):
        shutil.rmtree(packages / "specfed_mpi", ignore_errors=True)
        shell(python, "-m", "pip", "install", *options, target, check=True)
        assert files_of(packages / "specfed_mpi") == files_of(project / "specfed_mpi")
    shutil.rmtree(project)
    where = shell(python, "-c", "import specfed_mpi; print(specfed_mpi.__file__)", cwd=tmp_path)
    assert where.stdout.startswith(str(environment))
    variables = {"HF_TOKEN": "hf_secret_value", "LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
    arguments = flags(workers=zoo.workers, draft=zoo.draft, max_new_tokens=4)
    result = shell(
        *MPIRUN,
        "-n",
        "3",
        python,
        *COMMAND[1:],
        *arguments,
        cwd=tmp_path,
        env=os.environ | variables,
    )
    assert result.returncode == 0, result.stderr
    assert all("samples" in line for line in result.stderr.splitlines()), "library noise"
    assert result.stdout.count("tokens/s") == result.stdout.count("Loading") == 1
    (folder,) = tmp_path.glob("runs/*")
    rows = Run(folder).rows
    assert len(rows) == 6
    assert rows[0]["token_ids"] == oracle.generate(
        zoo.workers, rows[0]["prompt"], 0, limit=4, ends=zoo.ends
    )
    assert not any(b"hf_secret_value" in path.read_bytes() for path in folder.iterdir())


@pytest.mark.skipif("TEST_MPIRUN" in os.environ, reason="the script is written for MPICH")
@pytest.mark.slow
def test_ranks_on_separate_networks_with_their_own_model_folders(zoo, world, tmp_path):
    if not shutil.which("tc") or shell("unshare", "--net", "--mount", "true").returncode:
        pytest.skip("network namespaces need root and iproute2")
    for rank, model in enumerate([zoo.draft, *zoo.workers]):
        shutil.copytree(model, tmp_path / f"{rank}/model-{rank}")
    job = zoo.job | {"workers": ["./model-1", "./model-2"], "draft": "./model-0"}
    script, arguments = ROOT / "benchmarks/slow_link.sh", flags(**job, protocol="dense", out="out")
    variables = {"RANK_FOLDERS": str(tmp_path)}
    result = shell(script, "100mbit", "2", *COMMAND, *arguments, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    run = Run(tmp_path / "0/out")
    assert run.rows == world.run(**zoo.job, protocol="dense").rows
    on_links = sum(int(line.split()[-1]) for line in result.stdout.splitlines()[-2:])
    assert on_links > run.summary["uplink_bytes"] > 100_000
    if os.path.exists("/dev/net/tun"):  # rounds in flight, with second asks among them
        arguments = flags(**job, reach=1, samples=8, out="far")
        result = shell(script, "40ms", "2", *COMMAND, *arguments, env=os.environ | variables)
        assert result.returncode == 0, result.stderr
        assert Run(tmp_path / "0/far").rows == world.run(**zoo.job, samples=8).rows
