"""Resuming, shards and the folder's safety."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import h5py
import pytest
import tiny
from mpi_jobs import Run

from specfed_mpi.errors import InputError, Stopped
from specfed_mpi.job.console import Progress
from specfed_mpi.merge import merge
from specfed_mpi.models.checkpoints import files
from specfed_mpi.records import metrics


def _stop_after_two(progress, samples=0, tokens=0, advance=Progress.advance):
    advance(progress, samples, tokens)
    if progress.done >= 2:
        raise Stopped


STOP_EARLY = {"specfed_mpi.job.console.Progress.advance": _stop_after_two}
READ_LOCK = "fcntl.lockf(file := open(folder / '.lock'), fcntl.LOCK_SH)"
CLAIM = "(claim := claimed(folder)).__enter__()"


@contextmanager
def another_process(statement, folder):
    """Runs a statement on the folder, and lives on with its locks."""
    code = (
        "import fcntl, pathlib, sys; from specfed_mpi.records.folder import claimed\n"
        f"folder = pathlib.Path(sys.argv[1]); {statement}; print(); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code, folder], **pipes) as process:
        assert process.stdout.readline()
        yield


def content(run):
    return (run.folder / "generations.jsonl").read_bytes()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def job(zoo, tmp_path):
    (tmp_path / "p.txt").write_text("\n".join(zoo.prompts))
    return zoo.job | {"prompt": None, "prompts": tmp_path / "p.txt", "shuffle": 1}


@pytest.mark.parametrize("protocol", ["exact", "redistribute"])
def test_a_stopped_run_resumes_to_the_same_output(world, job, protocol):
    job |= {"protocol": protocol}
    whole, stopped = world.run(**job), world.attempt(STOP_EARLY, **job, batch_size=1)
    assert (stopped.code, len(stopped.rows)) == (75, 2)
    assert f"--out {stopped.folder}" in stopped.output
    with (stopped.folder / "generations.jsonl").open("a") as file:
        file.write('{"index": 3, "sam')
    speed = {"gamma": 1, "draft": "none"} if protocol == "exact" else {}
    resumed = world.run(**job | speed, out=stopped.folder)
    assert content(resumed) == content(whole)
    assert len(resumed.table("positions")["token"]) == whole.summary["generated_tokens"]
    assert set(resumed.table("rounds")["attempt"]) == {0, 1}
    before = snapshot(resumed.folder)
    assert sorted(path.name for path in before) == [
        ".lock",
        "generations.jsonl",
        "metrics.h5",
        "run.json",
        "summary.json",
    ]
    assert "already finished" in world.run(**job, out=resumed.folder).output
    assert snapshot(resumed.folder) == before


def test_the_limit_may_grow_while_a_notebook_holds_the_metrics(world, job):
    run = world.run(**job, limit=2)
    with h5py.File(run.folder / "metrics.h5") as held:
        assert content(world.run(**job, limit=4, out=run.folder)) == content(
            world.run(**job, limit=4)
        )
        assert len(held["sequences/index"]) == 2
    assert len(run.table("sequences")["index"]) == 4
    assert "--limit was 4 and is now 3" in world.refusal(**job, limit=3, out=run.folder)


def test_any_other_change_is_refused_by_name(world, job, tmp_path):
    worker = shutil.copytree(job["workers"][0], tmp_path / "worker")
    job["workers"] = [worker, job["workers"][1]]
    job["out"] = out = world.run(**job).folder
    before = snapshot(out)
    assert "--seed was 0 and is now 1" in world.refusal(**job, seed=1)
    assert "--protocol was" in world.refusal(**job, protocol="dense")
    assert "--dtype was" in world.refusal(**job, dtype="bfloat16")
    tiny.save(worker, tiny.build(nudge=9))
    assert f"revision of the worker {worker}" in world.refusal(**job)
    text = job["prompts"].read_text()
    for changed in (text + "!", text + "\nmore"):
        job["prompts"].write_text(changed)
        assert "content of the prompts" in world.refusal(**job)
    assert snapshot(out) == before


def test_a_run_keeps_its_revision_when_the_hub_moves_on(world, job, tmp_path, monkeypatch):
    head = SimpleNamespace(commit="old")

    def snapshot_download(name, revision, allow_patterns):
        return tmp_path / "hub" / (revision or head.commit)

    for commit, nudge in [("old", 1), ("new", 2)]:
        tiny.save(tmp_path / "hub" / commit, tiny.build(nudge=nudge))
    monkeypatch.setattr(files, "snapshot_download", snapshot_download)
    monkeypatch.setattr(files, "hf_hub_download", lambda *_, **__: None)
    job |= {"workers": "lab/model", "batch_size": 1}
    whole, *stopped = world.run(**job), *(world.attempt(STOP_EARLY, **job) for _ in range(2))
    world.run(**job, shard="0/2", out=tmp_path / "shards")
    head.commit = "new"
    assert content(world.run(**job)) != content(whole)
    refusal = world.refusal(**job | {"workers": "lab/model@new"}, out=stopped[0].folder)
    assert "was old and is now new" in refusal
    for name, run in zip(["lab/model", "lab/model@old"], stopped, strict=True):
        assert content(world.run(**job | {"workers": name}, out=run.folder)) == content(whole)
    world.run(**job, shard="1/2", out=tmp_path / "shards")
    merge(tmp_path / "shards")
    assert content(Run(tmp_path / "shards")) == content(whole)


def test_more_shards_than_open_files(world, job, tmp_path):
    out, job = tmp_path / "out", job | {"max_new_tokens": 2}
    for shard in range(6):
        world.run(**job, shard=f"{shard}/90", out=out)
    for shard in range(6, 90):  # like the sixth, these have no prompt
        manifest = shutil.copytree(out / "shard-5", out / f"shard-{shard}") / "run.json"
        manifest.write_text(manifest.read_text().replace('"5/90"', f'"{shard}/90"'))
    script = 'ulimit -n 32 && exec "$0" -m specfed_mpi.merge "$1"'
    subprocess.run(["sh", "-c", script, sys.executable, out], check=True)
    assert content(Run(out)) == content(world.run(**job))


def test_a_chat_template_always_gets_the_first_date(world, tmp_path):
    dated = tiny.byte_tokenizer("{{ strftime_now('%F %T') }}{{ messages[0].content }}")
    worker = tiny.save(tmp_path / "model", tiny.build(), dated)
    job = {
        "workers": [worker] * 2,
        "prompt": ["a", "b"],
        "max_new_tokens": 2,
        "out": tmp_path / "out",
    }
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.first-date").symlink_to("2001-02-03T04:05:06")
    assert "'2001-02-03 04:05:06b'" in world.run(**job, shard="1/2").output
    (tmp_path / "out/.first-date").unlink()
    assert "'2001-02-03 04:05:06b'" in world.run(**job, shard="1/2").output


def test_folders_in_use_or_holding_something_else(world, job, tmp_path):
    before = snapshot(tmp_path)
    for extra in ({}, {"shard": "0/2"}):
        assert "holds 'p.txt'" in world.refusal(**job, **extra, out=tmp_path)
    assert "Cannot write to" in world.refusal(**job, out=tmp_path / "p.txt/out")
    assert snapshot(tmp_path) == before
    run = world.run(**job, limit=1)
    assert "without shards" in world.refusal(**job, shard="0/2", out=run.folder)
    with another_process(CLAIM, run.folder):
        assert "Another job" in world.refusal(**job, out=run.folder)


def test_a_read_lock_stops_no_job_and_lets_no_second_job_in(world, job):
    folder = world.run(**job, limit=1).folder
    with ExitStack() as second_job:
        with another_process(READ_LOCK, folder):
            assert len(world.run(**job, limit=2, out=folder).rows) == 2
            assert not (folder / ".lock-private").stat().st_mode & 0o044
            second_job.enter_context(another_process(CLAIM, folder))
            assert "Another job" in world.refusal(**job, out=folder)
        assert "Another job" in world.refusal(**job, out=folder)


def test_shards_merge_into_the_unsharded_run(world, job, tmp_path):
    out = tmp_path / "out"
    for shard in (0, 1, 2, 4, 5):  # one of the six has no prompt
        world.run(**job, shard=f"{shard}/6", out=out, gamma=shard)
    with pytest.raises(InputError, match="Shards 3 of 6 are missing"):
        merge(out)
    world.run(**job, shard="3/6", out=out, seed=1)
    with pytest.raises(InputError, match=r"shard-3 does not match .* --seed"):
        merge(out)
    shutil.rmtree(out / "shard-3")
    world.run(**job, shard="3/6", out=out)
    merge(out)
    subprocess.run([sys.executable, "-m", "specfed_mpi.merge", out], check=True)
    merged, whole = Run(out), world.run(**job)
    assert content(merged) == content(whole)
    assert sorted(merged.table("positions")["token"]) == sorted(whole.table("positions")["token"])
    assert len(set(merged.table("rounds")["attempt"])) == 5


def test_a_crash_between_the_merge_and_its_clean_up_doubles_no_row(world, job):
    run = world.attempt({"shutil.rmtree": lambda *a, **k: 1 / 0}, **job)
    assert run.code == -1 and list(run.folder.glob("metrics.parts/*.h5"))
    assert len(metrics.read_table(run.folder, "sequences")["index"]) == 5
    assert len(world.run(**job, out=run.folder).table("sequences")["index"]) == 5


@pytest.mark.parametrize("kilobytes", [8, 40, 120])
def test_a_full_disk_leaves_a_resumable_run(world, job, tmp_path, kilobytes):
    disk, job = tmp_path / "disk", job | {"samples": 4}
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={kilobytes}k", "none", disk]
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        run = world.attempt(**job, out=disk / "out")
        assert run.code == 1 and "No space left on device" in run.output, run.output
        subprocess.run(["mount", "-o", "remount,size=10m", disk], check=True)
        assert content(world.run(**job, out=disk / "out")) == content(world.run(**job))
    finally:
        subprocess.run(["umount", "-l", disk], check=True)


def test_the_record_describes_the_run(world, job):
    run = world.run(**job, gamma=3)
    rounds, positions = run.table("rounds"), run.table("positions")
    with h5py.File(run.folder / "metrics.h5") as file:
        assert file.attrs["format_version"] == 3
        assert json.loads(file.attrs["settings"])["gamma"] == 3
        assert json.loads(file.attrs["workers"])[0]["revision"].startswith("content-")
        assert len(json.loads(file.attrs["attempts"])[0]["hosts"]) == 3
    assert (
        rounds["committed_tokens"].sum()
        == sum(map(len, run.tokens))
        == run.summary["generated_tokens"]
    )
    assert (
        run.summary["acceptance_rate"]
        == positions["from_draft"].sum() / (positions["draft_position"] > 0).sum()
    )
    assert set(positions["draft_position"]) == {0, 1, 2, 3}
    stages = ("draft", "broadcast", "wait", "gather", "verify")
    assert (sum(rounds[f"{stage}_seconds"] for stage in stages) <= rounds["seconds"]).all()
