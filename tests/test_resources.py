"""How cores and memory are shared, and what the server learns of costs."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from specfed_mpi.drafting import sources
from specfed_mpi.drafting.costs import Cost
from specfed_mpi.errors import InputError
from specfed_mpi.models.passes.cache import BLOCK
from specfed_mpi.settings import Settings
from specfed_mpi.system.machine import Machine
from specfed_mpi.system.resources import Footprint, share_out

GB = 10**9


def machine(cpus, host="a", granted=None, limit=None):
    return Machine(host, frozenset(cpus), len(cpus), granted, None, 100 * GB, limit, GB)


def share(*machines):
    model = Footprint("", "float32", 4 * GB, None, 0, token_bytes=10**6)
    return share_out(Settings(), list(machines), [None, model, model], context=10**6)


@pytest.mark.parametrize(
    ("machines", "turns", "threads"),
    [
        ([machine(range(8))] * 3, [[0, 1]], [8, 8, 8]),
        ([machine(range(n, n + 4)) for n in (0, 4, 8)], [[0], [1]], [4, 4, 4]),
        ([machine(range(8), host) for host in "abc"], [[0], [1]], [8, 8, 8]),
        ([machine(range(64), granted=4)] * 3, [[0, 1]], [12, 12, 12]),
    ],
    ids=["unbound", "bound", "three hosts", "granted but unbound"],
)
def test_workers_take_turns_only_on_shared_cores(machines, turns, threads):
    resources = share(*machines)
    assert (resources.turns, resources.threads) == (turns, threads)


@pytest.mark.parametrize(
    ("sizes", "turns", "threads"),
    [([1, 1, 2], [[0], [1], [2]], [2, 2, 4]), ([1, 1, 6], [[0, 1, 2]], [8, 8, 8])],
)
def test_on_bytes_workers_of_a_like_size_split_their_cores(sizes, turns, threads):
    models = [None, *(Footprint("", "float32", size * GB, None, 0) for size in sizes)]
    settings = Settings(workers=list("abc"))
    resources = share_out(settings, [machine(range(8))] * 4, models, 1000, is_python_heavy=True)
    assert (resources.turns, resources.threads[1:]) == (turns, threads)


@pytest.mark.parametrize(
    ("machines", "spare"),
    [
        ([machine(range(8), host) for host in "abc"], 8),
        ([machine(range(8)), machine(range(2)), machine(range(2, 5))], 3),
        ([machine(range(8)), machine(range(8)), machine(range(8), "b")], 1),
    ],
)
def test_beside_busy_workers_the_draft_takes_the_cores_that_are_left(machines, spare):
    assert share(*machines).spare_threads == spare


def test_a_server_without_a_draft_imports_no_model_code():
    code = "import sys, specfed_mpi.engine.deployment; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "specfed_mpi.engine.engine" in modules
    assert "transformers.modeling_utils" not in modules


def test_a_control_group_limits_the_cache_and_the_models():
    cache_bytes = share(*[machine([0], limit=20 * GB)] * 3).blocks * BLOCK * 2 * 10**6
    assert 4 * GB < cache_bytes < (20 - 3 - 8) * GB
    with pytest.raises(InputError, match=r"need 8\.6 GB, and 7\.0 GB is free"):
        share(*[machine([0], limit=10 * GB)] * 3)


def test_an_address_limit_bounds_the_cache():
    def within(addresses):
        return share(*[replace(machine([0]), free_addresses=addresses)] * 3)

    assert 2 * GB < within(8 * GB).blocks * BLOCK * 10**6 < 4 * GB
    with pytest.raises(InputError, match="ulimit -v"):
        within(4 * GB)


def test_logits_are_counted_and_bounded():
    def cache_bytes(size, **options):
        model, settings = (
            Footprint("", "float32", GB, None, 0, token_bytes=10**6),
            Settings(**options),
        )
        resources = share_out(settings, [machine([0])] * 3, [model] * 3, 10**6, size)
        return resources.blocks * BLOCK * 3 * 10**6 / 0.7, resources.batch_size

    small, large = (cache_bytes(size, batch_size=128, gamma=8)[0] for size in (300, 150_000))
    assert 3 * 0.3 * GB < small - large < 3 * 0.7 * GB
    dense_batch = cache_bytes(150_000, batch_size=128, gamma=8, protocol="dense")[1]
    assert 0.3 * GB < dense_batch * 9 * 3 * 4 * 150_000 < 0.6 * GB


def test_ranks_on_one_gpu_share_its_memory_and_take_no_turns():
    def on(*gpus):
        models = [
            Footprint("", "bfloat16", 20 * GB, gpu, 50 * GB, token_bytes=10**6) for gpu in gpus
        ]
        return share_out(Settings(), [machine(range(8))] * 3, [None, *models], context=10**6)

    shared, apart, mixed = on("a", "a"), on("a", "b"), on("a", None)
    assert 3 * GB < shared.blocks * BLOCK * 10**6 < 5 * GB
    assert 18 * GB < apart.blocks * BLOCK * 10**6 < 30 * GB
    assert mixed.blocks == apart.blocks
    assert shared.turns == mixed.turns == [[0], [1]]
    with pytest.raises(InputError, match="a GPU of a need 60"):
        models = [Footprint("", "bfloat16", 20 * GB, "a", 50 * GB, token_bytes=10**6)] * 3
        share_out(Settings(), [machine(range(8))] * 3, models, context=10**6)


def test_weights_that_pass_through_the_host_must_fit_there():
    models = [Footprint("", "bfloat16", 20 * GB, gpu, 80 * GB, 0, 40 * GB) for gpu in "ab"]
    share_out(Settings(), [machine([0], limit=90 * GB)] * 3, [None, *models], context=100)
    with pytest.raises(InputError, match=r"models on a need 80\.0 GB, and 57\.0 GB is free"):
        share_out(Settings(), [machine([0], limit=60 * GB)] * 3, [None, *models], context=100)


@pytest.mark.parametrize("token_bytes", [0, 10**5])
def test_large_recurrent_states_bound_the_batch(token_bytes):
    def shared(state_bytes):
        model = Footprint("", "", 4 * GB, None, 0, token_bytes=token_bytes, state_bytes=state_bytes)
        resources = share_out(Settings(), [machine([0])] * 3, [None, model, model], context=10**6)
        states = resources.states + 2 * resources.batch_size
        assert 2 * (states * state_bytes + resources.blocks * BLOCK * token_bytes) < 0.7 * 92 * GB
        assert resources.states >= 3 * resources.batch_size
        return resources.batch_size

    assert 1 <= shared(GB) < 8 < shared(10**6) == 32
    with pytest.raises(InputError, match="GB is free"):
        shared(10 * GB)


@pytest.mark.parametrize(("floor", "slope"), [(0.02, 0.0001), (0.5, 0.2)])
def test_costs_are_learnt_from_a_wrong_start(floor, slope):
    cost = Cost(3 * GB, is_gpu=False)
    for rows in [2000, 1, 1, 2] * 15:
        cost.observe(rows, max(floor, slope * rows))
    assert (cost(1), cost(2000)) == pytest.approx((floor, slope * 2000), rel=0.25)


def test_one_stall_does_not_price_the_draft_out_but_a_slow_draft_does(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(sources, "time", clock)

    def take_a_second(paths, guessing):  # as compiling a kernel does
        reader.runner.rows_computed += 1
        clock.now += 1
        return []

    reader = SimpleNamespace(draft=take_a_second, runner=SimpleNamespace(rows_computed=0))
    draft = sources.DraftModel(reader, None, Cost(0, is_gpu=True), None, (1, 1))
    draft.step([])
    assert draft.cost(1) < 0.003
    for _ in range(120):
        draft.step([])
    assert draft.cost(1) == pytest.approx(1, rel=0.1)
