"""Which arithmetic `--dtype auto` takes on a CPU, and what a job then promises."""

import json
import tarfile
from pathlib import Path

import pytest
import tiny
from make_released import ARCHIVE, JOBS, RELEASES
from runners import loaded

from specfed_mpi.models import loading


@pytest.fixture
def any_size(monkeypatch):
    """Makes the toy models count as large enough for int16."""
    monkeypatch.setattr(loading, "_FEWEST_WEIGHTS_FOR_INT16", 0)


def arithmetics(run):
    manifest = json.loads((run.folder / "run.json").read_text())
    return [worker["arithmetic"] for worker in manifest["workers"]]


def test_a_toy_model_stays_in_float32(zoo):
    assert loaded(zoo.draft)[1].arithmetic == "float32"


@pytest.mark.parametrize(
    ("family", "options", "arithmetic"),
    [
        ("llama", {}, "int16"),
        ("llama", {"dtype": "float32"}, "float32"),
        ("gpt2", {}, "int16"),
        ("qwen3_moe", {}, "float32"),
    ],
)
def test_the_choice(any_size, tmp_path, family, options, arithmetic):
    _, footprint = loaded(tiny.save(tmp_path, tiny.build(family)), **options)
    assert (footprint.arithmetic, footprint.notes) == (arithmetic, ())


def test_the_draft_and_the_batch_change_no_token(any_size, world, zoo):
    job = zoo.job | {"samples": 4, "logprobs": 1}
    plain = world.run(**job | {"draft": "none"}, gamma=0, batch_size=1)
    guessed = world.run(**job, gamma=4)
    assert arithmetics(plain) == ["int16", "int16"]
    assert plain.tokens == guessed.tokens
    assert [row["logprobs"] for row in plain.rows] == [row["logprobs"] for row in guessed.rows]


@pytest.mark.parametrize("version", RELEASES)
def test_a_released_run_goes_on_in_float32(any_size, world, version, tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    resumed = world.run(**JOBS["raw"], out=Path(str(version), "raw-stopped"))
    assert arithmetics(resumed) == ["float32", "float32"]
    assert resumed.rows[2:] == world.run(**JOBS["raw"], dtype="float32").rows[2:] != []
    assert arithmetics(world.run(**JOBS["raw"], limit=1)) == ["int16", "int16"]


def test_an_audit_stays_in_float32(any_size, world, zoo):
    run = world.run(**zoo.job | {"protocol": "dense", "max_new_tokens": 2}, audit_k=[3])
    assert arithmetics(run) == ["float32", "float32"]
