"""Each kind of layer takes its route, and the check at loading catches planted faults."""

from dataclasses import replace
from functools import partial

import architectures
import oracle
import pytest
import tiny
import torch
from runners import exercise, load, loaded, only_route, runner_of
from transformers import AutoModelForImageTextToText, masking_utils

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.models.cpu import elementwise, matmul
from specfed_mpi.models.cpu.pages import CpuPages
from specfed_mpi.models.passes import flat, recurrent, routes
from specfed_mpi.models.passes.batch import Batch
from specfed_mpi.models.passes.forward import Transformer

# A type for each kind of layer, and the route that it must take.
SAMPLE = {
    "gpt_oss": "paged",  # sinks, and experts with biases
    "llama4": "paged",  # chunks, and a temperature that grows with the position
    "gemma4": "paged",  # shapes that differ by layer, and layers that share a cache
    "deepseek_v3": "paged",  # keys and values of different widths
    "qwen3_5": "paged",  # the gated delta rule
    "kimi_linear": "paged",  # a decay for each channel
    "lfm2": "paged",  # convolutions
    "nemotron_h": "paged",  # Mamba 2
    "mamba": "paged",  # no attention at all
    "bloom": "padded",
    "gpt_neox_japanese": "unpadded",
    "minimax_m3_vl_text": "unpadded",  # sparse attention, by blocks
    "qwen4_text": "own cache",
    "recurrent_gemma": "uncached",
}


@pytest.mark.parametrize(("model_type", "route"), SAMPLE.items())
def test_each_kind_of_layer_gives_uncached_logits(model_type, route, tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "CPU_ROWS", 37)
    name = architectures.save(model_type, tmp_path)
    reference = partial(oracle.logits, name)
    exercise(load(name, route=route), reference, rounds=4)
    if route == "paged":
        exercise(load(name, mode="plain", dtype="float32"), reference, rounds=3)


@pytest.mark.parametrize("model_type", ["qwen3_next", "mamba2", "qwen4_text"])
def test_a_job_speculates_on_states(model_type, world, tmp_path):
    architectures.check_job(world, architectures.save(model_type, tmp_path))


def test_a_model_that_also_reads_images(tmp_path):
    config = architectures.shrink.config_of("mistral3")
    model = tiny.nudge_weights(AutoModelForImageTextToText.from_config(config), 0)
    runner = load(tiny.save(tmp_path, model.requires_grad_(False)))
    exercise(runner, lambda tokens: model(torch.tensor([tokens])).logits[0], rounds=2)


def test_a_model_that_looks_ahead_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(architectures.shrink._OWN, "bert", {"is_decoder": False})
    with pytest.raises(InputError, match="depend on the earlier tokens alone"):
        loaded(architectures.save("bert", tmp_path))


def wrap(monkeypatch, owner, name, change):
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))


def wrong_rotation(monkeypatch):
    wrap(monkeypatch, elementwise, "rotate", lambda f: lambda s, n, cos, sin: f(s, n, cos, -sin))


def lost_branch_copy(monkeypatch):
    def change(begin):
        def faulty(pages, batch):
            return begin(pages, replace(batch, copies=[(o, n, 1) for o, n, _ in batch.copies]))

        return faulty

    wrap(monkeypatch, CpuPages, "begin", change)


def crossed_sequences(monkeypatch):
    def change(begin):
        def faulty(pages, batch):
            inputs = begin(pages, batch)
            pages._places = pages._places[0], batch.table[:1].repeat(len(batch.table), 0)
            return inputs

        return faulty

    wrap(monkeypatch, CpuPages, "begin", change)


def only_the_first_block(monkeypatch):
    """The block table is wrong from its second column on, which no text within a block shows."""

    def change(begin):
        def faulty(pages, batch):
            inputs = begin(pages, batch)
            pages._places = pages._places[0], batch.table[:, [0] * batch.table.shape[1]].copy()
            return inputs

        return faulty

    wrap(monkeypatch, CpuPages, "begin", change)


def state_changed_in_place(monkeypatch):
    """The fault that only a rollback shows."""

    def change(recur):
        def faulty(pieces, store, *parts):
            out = recur(pieces, store, *parts)
            for piece in pieces:
                if piece.before:
                    piece.before.layers[store] = piece.after.layers[store]
            return out

        return faulty

    wrap(monkeypatch, recurrent, "recur", change)


def unknown_mixer(monkeypatch):
    monkeypatch.setattr(
        recurrent.Recurrences, "convolution", lambda _, f, *a, **k: f(a[0], a[1], None, 0)
    )


def ignored_sinks(monkeypatch):
    wrap(monkeypatch, flat, "Layer", lambda f: lambda *a, **k: f(*a, **k | {"sinks": None}))


def wrong_product(monkeypatch):
    """The reference multiplies by the same kernel, so it cannot show this."""
    wrap(monkeypatch, matmul.PackedMatrix, "__call__", lambda f: lambda m, x: f(m, x) * 1.01)


def pattern_beyond_the_probe(monkeypatch):
    def causal_with_a_gap(batch, head, query, key):
        return (key <= query) & (query - key != 30)

    monkeypatch.setattr(masking_utils, "causal_mask_function", causal_with_a_gap)


@pytest.mark.parametrize(
    ("fault", "model_type", "dtype", "failed", "route"),
    [
        (wrong_rotation, "llama", "auto", "short", "paged"),
        (wrong_rotation, "llama", "int16", "short", "paged"),
        (wrong_rotation, "llama", "int8", "short", "paged"),
        (lost_branch_copy, "llama", "auto", "short", "plain"),
        (crossed_sequences, "olmo3", "auto", "paged", "plain"),
        (crossed_sequences, "olmo3", "int8", "paged", "plain"),
        (only_the_first_block, "llama", "auto", "short", "plain"),
        (only_the_first_block, "llama", "int8", "short", "plain"),
        (state_changed_in_place, "qwen3_5_text", "auto", "paged", "plain"),
        (unknown_mixer, "lfm2", "auto", "paged", "own cache"),
        (unknown_mixer, "jamba", "auto", "paged", "stepwise"),
        (ignored_sinks, "gpt_oss", "auto", "paged", "padded"),
        (wrong_product, "llama", "auto", "packed", "plain"),
        (pattern_beyond_the_probe, "olmo2", "auto", "paged", "padded"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_planted_fault_costs_only_speed(fault, model_type, dtype, failed, route, tmp_path):
    name = architectures.save(model_type, tmp_path)
    with pytest.MonkeyPatch.context() as monkeypatch:
        fault(monkeypatch)
        model, footprint = loaded(name, dtype=dtype)
        assert f"route '{route}', since '{failed}' failed its check" in footprint.notes[0]
        if dtype == "auto":
            exercise(runner_of(model), partial(oracle.logits, name), rounds=2)


def test_a_fault_in_every_route_is_a_refusal(zoo, monkeypatch):
    monkeypatch.setattr(Batch, "slots", property(lambda batch: batch.positions))
    monkeypatch.setattr(routes.OwnCacheForward, "__call__", lambda *_: 1 / 0)
    with pytest.raises(InputError, match="Even with no cache"):
        loaded(zoo.draft)


def fail_on_a_gpu():
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")


def fail_in_a_library():
    try:
        fail_on_a_gpu()
    except RuntimeError as error:
        raise ValueError("the layer failed") from error


@pytest.mark.parametrize("where", [(CpuPages, "begin"), (Transformer, "__call__")])
@pytest.mark.parametrize("fail", [fail_on_a_gpu, fail_in_a_library, lambda: torch.empty(2**60)])
def test_running_out_of_memory_is_reported_as_that(zoo, where, fail, monkeypatch):
    monkeypatch.setattr(*where, lambda *_, **__: fail())
    with pytest.raises(JobEnd, match="ran out of memory on cpu"):
        loaded(zoo.draft)


@pytest.mark.parametrize("route", ["plain", "padded"])
def test_scores_beyond_float16_do_not_overflow(route, tmp_path, monkeypatch):
    """As in pythia-160m, queries and keys have a large constant part, which softmax ignores."""
    model = tiny.build("gpt_neox")
    for layer in model.gpt_neox.layers:
        projection = layer.attention.query_key_value
        projection.weight.data.view(4, 3, 12, -1)[:, :2, -1] = 0
        projection.bias.data.view(4, 3, 12)[:, :2, -1] = 300
    name = tiny.save(tmp_path, model, dtype=torch.float16)
    model.set_attn_implementation("eager")
    assert model(torch.tensor([[5, 6]])).logits.isnan().all()
    only_route(monkeypatch, route)
    exercise(load(name, dtype="float16"), partial(oracle.logits, name), tolerance=0.08, rounds=2)


def test_a_context_shorter_than_the_probe(tmp_path):
    name = tiny.save(tmp_path, tiny.build("gpt2", max_position_embeddings=16))
    assert loaded(name)[0].route.name == "paged"


def test_a_job_says_that_it_stepped_down(world, zoo, monkeypatch):
    tokens = world.run(**zoo.job).tokens
    wrong_rotation(monkeypatch)
    run = world.run(**zoo.job)
    assert f"{zoo.workers[1]} takes the slower route 'paged'" in run.output
    assert run.tokens == tokens
