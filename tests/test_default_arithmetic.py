"""Which arithmetic `--dtype auto` takes on a CPU, and what a job then promises."""

import json

import pytest
import tiny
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
        ("llama", {"is_audited": True}, "float32"),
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


def test_a_run_that_began_in_float32_goes_on_in_it(request, world, zoo):
    begun = world.run(**zoo.job, limit=2)
    request.getfixturevalue("any_size")
    resumed = world.run(**zoo.job, out=begun.folder)
    assert arithmetics(resumed) == ["float32", "float32"]
    assert len(resumed.rows) == len(zoo.prompts)
