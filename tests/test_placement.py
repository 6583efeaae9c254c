"""Workers share ranks, and a router picks among them, with no change to any token."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from mpi_jobs import LocalRanks

from specfed_mpi import Ensemble
from specfed_mpi.library.spawned import _rank_count
from specfed_mpi.report import load_run, worker_table
from specfed_mpi.router import Router
from specfed_mpi.router.features import BUCKET_COUNT, buckets_of
from specfed_mpi.router.file import write_router


@pytest.fixture(scope="module")
def family(zoo, tmp_path_factory):
    """Three adapters of one base. The last has a tokenizer that splits text differently."""
    folder, base = tmp_path_factory.mktemp("family"), zoo.workers[1]
    loras = [tiny.save_lora(folder / name, base, seed) for seed, name in enumerate("abc")]
    tiny.byte_tokenizer().save_pretrained(loras[1])
    tiny.byte_tokenizer(text=tiny.TEXT[::-1]).save_pretrained(loras[2])
    workers = [loras[0], zoo.workers[0], base, loras[1]]
    return SimpleNamespace(workers=workers, loras=loras, job=zoo.job | {"workers": workers})


def placement(run):
    return json.loads((run.folder / "run.json").read_text())["attempts"][-1]["placement"]


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": 2, "weights": [1, 1, 0, 2], "cache_tokens": 192},
        {"combine": "product", "weights": [2, 1, -1, 1], "min_p": 0.05},
        {"unit": "byte"},
        {"weighting": "prompt"},
        {"protocol": "redistribute", "uplink_k": [3, 4, 5, 6]},
    ],
    ids=str,
)
def test_sharing_a_rank_changes_no_row(world, family, options):
    job = family.job | {"max_new_tokens": 6} | options
    shared = world.run(**job, ranks=3)
    assert placement(shared) == [[0, 2, 3], [1]] and shared.rows == world.run(**job).rows


def test_any_number_of_ranks_between_the_fewest_and_one_each(world, mpi_world, family):
    job = family.job | {"max_new_tokens": 6}
    run = world.run(**job, ranks=4, limit=2)
    assert list(worker_table([load_run(run.folder)])["model"]) == family.workers
    assert placement(run) == [[0], [1], [2, 3]]
    assert mpi_world.run(**job, out=run.folder).rows == world.run(**job).rows
    assert "needs 3 ranks" in world.refusal(**job, ranks=2)
    assert "needs 5 ranks" in world.refusal(**job, ranks=6)
    assert "needs 3 ranks" in world.refusal(workers=family.loras, ranks=2)


def test_the_library_shares_by_itself(family):
    assert _rank_count({"workers": family.workers}) == 3
    assert _rank_count({"workers": family.loras[:2]}) == 2
    assert _rank_count({"workers": family.loras[:2], "dtype": ["auto", "auto", "int8"]}) == 3


def test_workers_that_a_router_leaves_out_do_no_work(world, zoo, tmp_path, monkeypatch):
    coefficients, path = np.zeros((BUCKET_COUNT, 2)), tmp_path / "router.json"
    coefficients[buckets_of("the fox"), 0] = 50
    write_router(Router(zoo.workers, np.array([0.0, 9.0]), coefficients), path)
    job = zoo.job | {"max_new_tokens": 6}
    for prompt, weights in [("the fox", [1, 0]), ("Grüße", [0, 1])]:
        run = world.run(**job | {"prompt": prompt}, router=path)
        assert run.rows[0]["weights"] == weights
        assert run.tokens == world.run(**job | {"prompt": prompt}, weights=weights).tokens
        assert list(run.table("rounds")["scored_positions"].any(0)) == weights
    monkeypatch.setattr("specfed_mpi.library.spawned.SpawnedRanks", LocalRanks)
    with Ensemble(workers=zoo.workers, weights=[1, 3], max_new_tokens=1) as ensemble:
        rows = ["the fox", {"prompt": "the fox", "weights": [1, 1]}]
        assert [s.weights for s in ensemble.generate(rows, router=path)] == [[1, 0], [0.5, 0.5]]
        rows = ["the fox", {"prompt": "the fox", "router": str(path), "combine": "product"}]
        assert [sample.weights for sample in ensemble.generate(rows)] == [None, [1, 0]]
    write_router(Router(zoo.workers, np.zeros(2), coefficients), path)
    refusal = world.refusal(**job | {"prompt": prompt}, router=path, out=run.folder)
    assert f"the router {path} has changed" in refusal
