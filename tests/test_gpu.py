"""The GPU modes. Without a GPU, Triton's interpreter and a stand-in for graphs run them."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import architectures
import conftest
import oracle
import pytest
import tiny
import torch
from runners import exercise, load, loaded
from test_routes import SAMPLE

from specfed_mpi.errors import BadLogits, InputError
from specfed_mpi.models import device as devices
from specfed_mpi.models.device import choose_device
from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes import routes
from specfed_mpi.models.passes.attention import Layer, TorchPages
from specfed_mpi.models.passes.batch import Batch
from specfed_mpi.models.passes.runner import Feed, Runner
from specfed_mpi.models.spec import ModelSpec
from specfed_mpi.protocols.noise import Stream, exponential
from specfed_mpi.protocols.sampling import _outside_nucleus
from specfed_mpi.protocols.types import Draws, NoiseKey, Sampling

pytest.importorskip("triton")

from replay import Replayer, Tape

from specfed_mpi.models.gpu import graphs, pages
from specfed_mpi.protocols import exact, gpu_race

HAS_GPU = torch.cuda.is_available()
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="no CUDA device")]
INTERPRETED = pytest.mark.skipif(HAS_GPU, reason="Triton compiles for the GPU instead")
# The interpreter is slow, so it takes one family for each thing that the kernels must handle.
AWKWARD = ["qwen3", "gemma2"]
ON_EACH = [pytest.param("cuda", model_type, marks=ON_GPU) for model_type in SAMPLE]


def needs_gpu(test):
    return ON_GPU[0](ON_GPU[1](test))


@pytest.fixture(params=[pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=ON_GPU)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "GraphCapturer", Replayer)
        monkeypatch.setattr(graphs, "SIZES", (1, 8, 24))
        monkeypatch.setattr(pages, "SPLITS", 2)
        monkeypatch.setattr(pages, "COPIERS", 2)
        monkeypatch.setattr(pages, "MOST_SPLIT_ROWS", 8)
    monkeypatch.setattr(pages, "LEAST_SPLIT_KEYS", 20)
    return request.param


@pytest.fixture
def unchecked(device, monkeypatch):
    """Skips the check at loading in the slow interpreter, for tests that compare the logits."""
    if device == "cpu":
        monkeypatch.setattr(routes, "first_proved", lambda ways, *_: (next(iter(ways)), (1, 0)))


def pretend_gpus(monkeypatch, visible=1, driver=13, capability=(9, 0), build="13.0"):
    monkeypatch.setattr(devices, "_driver_version", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])


@pytest.mark.parametrize(
    ("host", "remedy"),
    [
        ({"driver": 12}, "+cu126"),
        ({"capability": (7, 0)}, "+cu126"),
        ({"build": None}, "+cu132"),
        ({"driver": 11}, "525 or later"),
    ],
    ids=str,
)
def test_a_pytorch_that_does_not_fit_the_gpu_is_named_first(monkeypatch, host, remedy):
    pretend_gpus(monkeypatch, **host)
    with pytest.raises(InputError) as refusal:
        LocalModel(ModelSpec("/a/model/that/is/never/looked/for", "cuda"))
    device, (note,) = choose_device("auto")
    assert remedy in str(refusal.value) and remedy in note and device.type == "cpu"


@pytest.mark.parametrize(("visible", "wanted"), [(1, 0), (4, 2)])
def test_a_rank_takes_its_own_gpu_whether_it_sees_one_or_all(monkeypatch, visible, wanted):
    pretend_gpus(monkeypatch, visible)
    monkeypatch.setenv("SLURM_LOCALID", "2")
    assert choose_device("cuda") == choose_device("auto") == (torch.device("cuda", wanted), ())
    assert choose_device("auto", "int8")[0].type == "cpu"
    with pytest.raises(InputError, match="int8 is for CPU ranks"):
        choose_device("cuda", "int8")
    with pytest.raises(InputError, match=f"sees {visible} GPUs"):
        choose_device("cuda:4")


@pytest.mark.parametrize(
    ("device", "mode", "family"),
    [pytest.param("cpu", "graphs", family, marks=INTERPRETED) for family in AWKWARD]
    + [
        pytest.param(
            "cuda", mode, family, marks=[*ON_GPU, *[pytest.mark.thorough] * (family not in AWKWARD)]
        )
        for mode in ("plain", "graphs")
        for family in tiny.FAMILIES
    ],
    indirect=["device"],
)
def test_logits_equal_uncached_transformers(device, mode, family, tmp_path, monkeypatch):
    for name in ("CPU_ROWS", "GPU_ROWS"):
        monkeypatch.setattr(routes, name, 37)
    monkeypatch.setattr(graphs, "SIZES", (1, 8, 24))
    name = tiny.save(tmp_path, tiny.build(family))
    runner = load(name, mode=mode, device=device)
    exercise(runner, partial(oracle.logits, name), rounds=2 if device == "cpu" else 5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.6), ("float16", 0.08)])
def test_sixteen_bit_arithmetic_is_close(device, unchecked, dtype, tolerance, tmp_path):
    if (device, dtype) == ("cpu", "bfloat16"):
        pytest.skip("the interpreter has no bfloat16 products")
    # Three query heads to a key head leave part of each tile unused.
    model = tiny.build(num_attention_heads=6, head_dim=8)
    name = tiny.save(tmp_path, model, dtype=torch.float16)
    runner = load(name, mode="graphs", device=device, dtype=dtype)
    exercise(runner, partial(oracle.logits, name), tolerance, rounds=2)


def test_graphs_on_equals_graphs_off(zoo, device, unchecked):
    options = {"device": device, "dtype": "float32"}
    runners = [load(zoo.draft, mode=mode, **options) for mode in ("fused", "graphs")]
    for runner in runners:
        runner.cache.admit(0, list(range(3, 33)))
        runner.cache.admit(1, [9])
    for keep, rows in enumerate([1, 1, 5, 2]):
        feeds = [Feed(slot, tuple(range(40, 40 + keep + rows)), rows) for slot in (0, 1)]
        off, on = (runner.logits(feeds) for runner in runners)
        torch.testing.assert_close(on, off, atol=2e-5, rtol=0)


def test_every_drafted_pass_replays_its_graph(device, unchecked, tmp_path, monkeypatch):
    """Each round's guesses branch inside a block, so each pass copies a part of one."""
    name = tiny.save(tmp_path, tiny.build(num_key_value_heads=1))
    runner, prompt, text = load(name, mode="graphs", device=device), (3, 4, 5), ()
    begin, passes = pages.FusedPages.begin, []

    def counted(fused, batch, padded_rows=0):
        passes.append((len(batch.copies), padded_rows > 0))
        return begin(fused, batch, padded_rows)

    monkeypatch.setattr(pages.FusedPages, "begin", counted)
    runner.cache.admit(0, prompt)
    for step in range(4):
        guesses = [(20 + step, 30), (20 + step, 31), (40,)][: 3 - step % 2]
        logits = runner.logits([Feed(0, text + guess, 1, len(text)) for guess in guesses])
        wanted = [oracle.logits(name, [*prompt, *text, *guess])[-1] for guess in guesses]
        torch.testing.assert_close(logits.cpu(), torch.stack(wanted), atol=2e-4, rtol=0)
        text += guesses[1]
    assert passes == [(2, True), (1, True)] * 2


@pytest.mark.parametrize(("device", "model_type"), ON_EACH, indirect=["device"])
def test_each_kind_of_attention_and_state(device, model_type, tmp_path):
    name = architectures.save(model_type, tmp_path)
    runner = load(name, mode="graphs", route=SAMPLE[model_type], device=device, dtype="float32")
    exercise(runner, partial(oracle.logits, name), tolerance=1e-3, rounds=4)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 2, 24, 12), {"chunk": 13, "sinks": torch.tensor([-1.0, 0, 1, 3])}),
        ((3, 1, 8, 40), {"window": 50, "softcap": 2.0}),
    ],
    ids=["chunks and sinks", "a window and a cap"],
)
def test_the_kernel_equals_pytorchs_attention(device, shape, options):
    """Also for a layer that reads another's cache, and for keys split among thread blocks."""
    torch.manual_seed(0)
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    layer, place = Layer(0, *shape, 0.3, **options), torch.device(device)
    size = layer.query_size + layer.key_heads * (layer.key_width + layer.value_width)
    both = pages.FusedPages(4, place, 70), TorchPages(4, place)
    for segments in ([(0, 62, 0), (62, 3, 0)], [(0, 5, 62), (5, 1, 3)]):
        states = torch.randn(sum(rows for _, rows, _ in segments), size, device=device)
        for kind in both:
            kind.begin(Batch([0] * len(states), [], segments, [[2, 0, 3], [1]]))
        torch.testing.assert_close(*(kind.attend(layer, states) for kind in both))
    reader, queries = replace(layer, writes=False), -states[:, : layer.query_size]
    torch.testing.assert_close(*(kind.attend(reader, queries) for kind in both))


def test_a_graph_that_cannot_be_recorded_costs_one_step(zoo, device, monkeypatch):
    monkeypatch.setattr(graphs, "GraphCapturer", lambda: 1 / 0)
    model, footprint = loaded(zoo.draft, mode="graphs", device=device)
    assert model.route.name == "short" and "'graphs' failed" in footprint.notes[0]


def test_plain_attention_takes_no_more_operations_for_a_wider_batch():
    def operations(sequences):
        kind, layer = TorchPages(4 * sequences, torch.device("cpu")), Layer(0, 4, 2, 8, 8, 1.0)
        segments = [(2 * n, 2, 20 + n % 90) for n in range(sequences)]
        tables = [list(range(4 * n, 4 * n + 4)) for n in range(sequences)]
        kind.begin(Batch([0] * 2 * sequences, [], segments, tables))
        kind.attend(layer, states := torch.zeros(2 * sequences, 64))
        with Tape() as tape:
            kind.attend(layer, states)
        return len(tape.calls)

    assert operations(128) == operations(2)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba2", "mamba"])
def test_recurrent_layers_take_no_more_operations_for_a_wider_batch(model_type, tmp_path):
    model, _ = loaded(architectures.save(model_type, tmp_path), "plain", dtype="float32")

    def operations(sequences):
        """Counts them for prompts of uneven lengths, and then for a round with guesses."""
        runner = Runner(model.route.build(sequences, 4096), sequences, 4096, 4096, 2**20)
        for slot in range(sequences):
            runner.cache.admit(slot, [3 + slot] * (8 - slot // 2 % 4))
        for tokens in ((), (7, 8, 9)):
            with Tape(is_capture=False) as tape:
                runner.logits([Feed(slot, tokens, len(tokens) or 1) for slot in range(sequences)])
            yield len(tape.calls)

    assert list(operations(128)) == list(operations(2))


@pytest.mark.parametrize("sharpness", [0.1, 4.0])
@pytest.mark.parametrize("mass", [0.3, 0.9])
def test_a_nucleus_among_the_best_few_is_the_sorted_one(sharpness, mass):
    torch.manual_seed(0)
    logits = (sharpness * torch.randn(6, 9000)).round(decimals=1).double()
    few, whole = (_outside_nucleus(logits, mass, sorts_all) for sorts_all in (False, True))
    assert torch.equal(few, whole)


def test_tritons_race_is_used_only_if_it_is_right(device, monkeypatch):
    is_right, real = (
        partial(exact.triton_is_right.__wrapped__, torch.device(device)),
        gpu_race.best_on_gpu,
    )
    assert is_right()
    for fault in (lambda p, ids, keys, *rest: real(p, ids, keys + 1, *rest), lambda *_: 1 / 0):
        monkeypatch.setattr(gpu_race, "best_on_gpu", fault)
        assert not is_right()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's log of 0 warns.
@pytest.mark.parametrize("temperature", [0, 0.6, 1, 1.7])
def test_tritons_best_scores_are_the_cpus(device, temperature):
    """The rows are peaked, flat with ties across tiles, and nearly all forbidden."""
    torch.manual_seed(0)
    size = 152_001 if device == "cuda" else 1100
    ids, logits = 3 * torch.arange(size), torch.randn(3, size) * torch.tensor([[4], [0.3], [1]])
    logits[1], logits[2, 3:] = logits[1].round(), -torch.inf
    places = [NoiseKey(7, 3, 1, position) for position in range(3)]
    draws = Draws(Sampling(temperature), logits, places, ids)
    wanted = exact.scores_of(draws).sort(descending=True, stable=True)
    there = draws._replace(logits=logits.to(device), ids=ids.to(device))
    scores, tokens = exact._highest_in_triton(there, 3.0, 9)
    for row, (values, columns) in enumerate(zip(*wanted, strict=True)):
        sent = int((values[:8] >= values[0] / 3).sum()) + 1  # The last of these is the bound.
        assert tokens[row, :sent].tolist() == ids[columns[:sent]].tolist()
        assert scores[row, :sent] == pytest.approx(values[:sent].numpy(), rel=1e-5)
    there.logits[1, 700] = torch.nan
    with pytest.raises(BadLogits):
        exact._highest_in_triton(there, 3.0, 9)


@needs_gpu
def test_noise_is_the_cpus():
    ids, noise = torch.arange(152_000), partial(exponential, [NoiseKey(7, 3, 1, 5)], Stream.RACE)
    torch.testing.assert_close(noise(ids.cuda()).cpu(), noise(ids), atol=0, rtol=1e-6)


@needs_gpu
@pytest.mark.parametrize("mode", [pytest.param("plain", marks=pytest.mark.thorough), "auto"])
def test_jobs_on_cuda_and_mixed_devices_equal_the_cpus(mpi_world, zoo, mode):
    world = mpi_world
    for sampling in ({"temperature": 0}, {}, {"temperature": 0.7, "top_k": 20, "top_p": 0.9}):
        job = zoo.job | sampling | {"dtype": "float32", "gamma": 3}
        tokens = world.run(**job, device="cpu").tokens
        for kinds in ("cuda", ["cuda", "cpu", "cuda"]):
            assert world.run(**job, device=kinds, gpu_mode=mode).tokens == tokens


@INTERPRETED
def test_asking_for_the_gpu_tests_without_a_gpu_fails(pytestconfig, monkeypatch):
    monkeypatch.setattr(pytestconfig.option, "markexpr", "gpu")
    with pytest.raises(pytest.UsageError, match="sees 0 GPUs"):
        conftest.pytest_configure(pytestconfig)


@pytest.mark.slow
def test_kernels_compile_for_real_gpus(tmp_path):
    """Triton brings its own assembler, so this needs no GPU."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, os.path.join(os.path.dirname(__file__), "compile_kernels.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("STACK:0") == 29
