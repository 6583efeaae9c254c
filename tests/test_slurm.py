"""The shipped scripts under a real Slurm."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness_tasks
import pytest
from mpi_jobs import ROOT, Run, flags, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


@pytest.fixture(scope="module")
def slurm():
    """Runs a command on the login node, in a folder that has the checkout's jobs/."""
    if missing := [
        name for name in ("slurmctld", "slurmd", "munged", "ip") if not shutil.which(name)
    ]:
        pytest.skip(f"Slurm is not installed: no {missing[0]}")
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("starting Slurm in a network namespace needs root")
    with tempfile.TemporaryDirectory() as name:  # short, since it holds sockets
        folder = Path(name)
        (folder / "jobs").symlink_to(ROOT / "jobs")
        isolated = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        with (folder / "cluster.log").open("w") as log:
            cluster = subprocess.Popen(
                [*isolated, "bash", ROOT / "tests/slurm_cluster.sh", folder], stdout=log, stderr=log
            )
        environment = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "PYTHON": sys.executable}

        def run(*command):
            inside = ["nsenter", f"--net=/proc/{cluster.pid}/ns/net", *map(str, command)]
            return subprocess.run(
                inside, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True
            ).stdout

        run.folder = folder
        try:
            wait_until((folder / "slurmd.pid").exists, 30)
            wait_until(lambda: "idle" in run("sinfo"), 30)
            yield run
        finally:
            for log in sorted([*folder.glob("*.out"), *folder.glob("slurm*.log")]):
                print(log.name, log.read_text()[-3000:], sep="\n")  # shown when a test fails
            cluster.kill()
            cluster.wait()


def submit(slurm, *arguments):
    return slurm("sbatch", "--parsable", *arguments).strip()


def drain(slurm):
    wait_until(lambda: not slurm("sh", "-c", "sleep 0.3; squeue --noheader"))
    return "".join(path.read_text() for path in sorted(slurm.folder.glob("slurm-*.out")))


def requeue_once(slurm, job, out, target="--batch"):
    """Sends what --signal sends ahead of the time limit, and skips the wait after the requeue."""
    wait_until(lambda: Run(out).rows)
    slurm("scancel", "--signal=USR1", target, job)
    wait_until(
        lambda: re.search(
            r"JobState=PENDING.*Restarts=1", slurm("scontrol", "show", "job", job), re.S
        )
    )
    assert not (out / "summary.json").exists()
    start_again(slurm, job)


def start_again(slurm, job):
    time.sleep(2)  # Slurm refuses a restart within the second in which it revoked the credential
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")


def job_of(zoo, workers):
    """Each rank that loads a model adds seconds to a start, so there is no draft."""
    options = {"workers": zoo.workers[:workers], "draft": None, "batch_size": 1, "gamma": 2}
    return zoo.job | options | {"samples": 40, "threads": 1}


def test_a_job_completes_after_a_signal_and_a_kill(slurm, world, zoo):
    job = job_of(zoo, 1)
    number = submit(slurm, "--ntasks=2", "jobs/cpu.sbatch", *flags(**job))
    run = Run(slurm.folder / "runs" / number)
    requeue_once(slurm, number, run.folder)
    before = len(run.rows)
    wait_until(lambda: len(run.rows) > before)
    slurm("scancel", "--signal=KILL", f"{number}.1")  # Each attempt has the next step number.
    drain(slurm)
    assert not (run.folder / "summary.json").exists()
    slurm("scontrol", "requeue", number)
    start_again(slurm, number)
    log = drain(slurm)
    assert "ExitCode=0:0" in slurm("scontrol", "show", "job", number), log
    assert log.count("Resuming") == 2 and run.rows == world.run(**job | {"batch_size": 64}).rows


def test_a_cancelled_job_stays_cancelled(slurm, zoo):
    number = submit(slurm, "--ntasks=2", "jobs/gpu.sbatch", *flags(**job_of(zoo, 1), device="cpu"))
    wait_until(lambda: Run(slurm.folder / "runs" / number).rows)
    slurm("scancel", number)
    drain(slurm)
    assert re.search(
        "JobState=CANCELLED.*Restarts=0", slurm("scontrol", "show", "job", number), re.S
    )


def test_a_sharded_array_equals_the_unsharded_run(slurm, world, zoo):
    out, job = slurm.folder / "sharded", job_of(zoo, 2)
    slurm("jobs/submit_shards.sh", out, 2, *flags(**job))
    array = slurm("squeue", "--noheader", "--name=specfed-shard", "--format=%F").split()[0]
    requeue_once(slurm, f"{array}_1", out / "shard-1", target="--quiet")  # the ranks alone
    log = drain(slurm)
    assert (out / "report/report.html").exists(), log
    assert Run(out).rows == world.run(**job | {"batch_size": 64}).rows


def test_the_study_as_an_array(slurm, zoo, tmp_path):
    import datasets

    rows = [{"translation": {"en": text, "de": text}} for text in zoo.prompts]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "de-en/test-0.parquet")
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: de-en\n  data_dir: de-en\n---\n"
    )
    options = flags(
        config="jobs/paper.toml",
        workers=zoo.workers,
        draft=zoo.draft,
        dataset=tmp_path,
        max_new_tokens=4,
    )
    submit(slurm, "--array=2", "jobs/study.sbatch", "study", *options)
    log = drain(slurm)
    run = Run(slurm.folder / "study/temperature-1.2")
    assert len(run.rows) == 5, log
    assert run.rows[0]["prompt"].endswith("English: the fox\nGerman:")
    assert [case["k"] for case in run.summary["audit"][::2]] == [1, 3, 30, 300]


def test_the_harness(slurm, zoo, tmp_path):
    task, workers = harness_tasks.write(tmp_path)[0], zoo.workers[0]
    number = submit(
        slurm,
        "--ntasks=2",
        "jobs/harness.sbatch",
        "--tasks",
        task,
        "--model_args",
        f"workers={workers}",
    )
    log = drain(slurm)
    (results,) = (slurm.folder / "runs" / number).rglob("results_*.json")
    assert json.loads(results.read_text())["n-samples"]["pick"]["effective"] == 4, log


_ASKING = """
import json, subprocess, sys, urllib.request
url, job = sys.argv[1:]
body = {"prompt": "a", "n": 2, "max_tokens": 450, "logit_bias": {"1": -100}, "stream": True}
headers = {"Content-Type": "application/json", "Authorization": "Bearer sesame"}
request = urllib.request.Request(f"{url}/completions", json.dumps(body).encode(), headers)
reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
subprocess.run(["scancel", "--signal=TERM", job], check=True)
print(reply.read().decode())
"""


def test_the_server_finishes_its_requests_when_warned(slurm, zoo):
    options = flags(workers=zoo.workers[0], batch_size=1, gamma=0, host="127.0.0.1")
    key = "--export=ALL,SPECFED_API_KEY=sesame"
    number = submit(slurm, "--ntasks=2", key, "jobs/serve.sbatch", *options)
    log = slurm.folder / f"slurm-{number}.out"
    url = wait_until(lambda: log.exists() and re.search(r"http://\S+", log.read_text()))[0]
    assert slurm(sys.executable, "-c", _ASKING, url, number).count('"length"') == 2
    drain(slurm)
    assert "ExitCode=0:0" in slurm("scontrol", "show", "job", number), log.read_text()
