"""A row that is not finite spoils its logits and those later in its branch, and no others."""

from functools import partial

import architectures
import oracle
import pytest
import tiny
import torch
from runners import exercise, load, only_route
from test_gpu import INTERPRETED, ON_GPU, device, unchecked  # noqa: F401
from transformers import AutoModelForCausalLM

from specfed_mpi.models.cpu.pages import CpuPages
from specfed_mpi.models.gpu.pages import FusedPages
from specfed_mpi.models.passes.attention import Layer, TorchPages
from specfed_mpi.models.passes.batch import Batch
from specfed_mpi.models.passes.runner import Feed

BAD = 2  # an added token, which the check at loading does not use
TEXT = tuple(range(10, 40))


def save_with_bad_token(folder, model_type, number=torch.nan):
    config = architectures.shrink.config_of(model_type)
    config.tie_word_embeddings, config.pad_token_id = False, 0
    torch.manual_seed(0)
    model = tiny.nudge_weights(AutoModelForCausalLM.from_config(config), 0)
    model.get_input_embeddings().weight.data[BAD] = number
    return tiny.save(folder, model, dtype=torch.bfloat16)


def reference(name, tokens):
    """transformers reads only the text before the bad token, which would leak through its masks."""
    sound = tokens.index(BAD) if BAD in tokens else len(tokens)
    logits = torch.full((len(tokens), 300), torch.nan)
    if sound:
        logits[:sound] = oracle.logits(name, list(tokens[:sound]))
    return logits


def check_each_neighbour(runner, name, tolerance=1e-3):
    prompts = {}

    def admit(slot, *prompt):
        runner.cache.release(slot)
        runner.cache.admit(slot, prompt)
        prompts[slot] = prompt

    def run(*feeds):
        logits = runner.logits(list(feeds)).cpu()
        wanted = torch.cat(
            [reference(name, prompts[f.slot] + f.tokens)[-f.wanted :] for f in feeds]
        )
        logits[~logits.isfinite()] = torch.nan
        torch.testing.assert_close(logits, wanted, atol=tolerance, rtol=0, equal_nan=True)

    # Earlier rows of one pass, a sibling across a block's end, and other sequences.
    admit(0, *TEXT)
    admit(1, 50, 51, 52, 53, 54, BAD, 55)
    admit(2, 60, 61, 62, 63, 64)
    run(Feed(0, (5, 6, 7, BAD, 8), 7), Feed(0, (5, 6, 7, 9), 1), Feed(1, (), 1), Feed(2, (), 2))
    # Rows that are run again beside the bad token, a rollback, and a branch that stays spoilt.
    run(Feed(0, (5, 6, 7, 9, 4), 1), Feed(0, (5, 6, BAD), 3), Feed(1, (3,), 1), Feed(2, (BAD,), 1))
    run(Feed(0, (5, 6, 3), 1, 3), Feed(2, (4,), 1, 1), Feed(1, (3, 4), 1))
    # Later sequences share a spoilt prompt's start, or all of it, or take over spoilt blocks.
    admit(1, 50, 51, 52, 53, 54, 56)
    admit(2, 50, 51, 52, 53, 54, BAD, 55, 57)
    admit(0, 70)
    run(Feed(1, (), 1), Feed(2, (), 1), Feed(0, (71,), 2))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_with_bad_token(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize(
    "route", ["short", "paged", "plain", "padded", "unpadded", "own cache", "stepwise", "uncached"]
)
def test_each_route(llama, route, monkeypatch):
    only_route(monkeypatch, route)
    check_each_neighbour(load(llama, blocks=6, route=route), llama)
    if route in ("short", "plain", "padded"):  # These put sequences side by side.
        exercise(load(llama), partial(reference, llama), 1e-3, rounds=4, rare_token=BAD)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "number"),
    [
        ("int16", 0.01, torch.nan),
        ("int16", 0.01, torch.inf),
        ("int8", 0.3, torch.nan),
        ("int8", 0.3, torch.inf),
        ("bfloat16", 0.3, torch.nan),
        ("float16", 0.03, torch.inf),
    ],
)
def test_rounded_arithmetic(number, dtype, tolerance, tmp_path):
    name = save_with_bad_token(tmp_path, "llama", number)
    check_each_neighbour(load(name, blocks=6, dtype=dtype), name, tolerance)


@pytest.mark.parametrize(
    "model_type", ["gpt_oss", "qwen3_5_text", "kimi_linear", "mamba2", "mamba", "bloom"]
)
def test_each_kind_of_layer(model_type, tmp_path):
    name = save_with_bad_token(tmp_path, model_type)
    for mode, route in [("packed", "paged"), ("plain", "plain")]:
        route = "padded" if model_type == "bloom" else route
        check_each_neighbour(load(name, 6, mode, route, dtype="float32"), name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_graphs(device, unchecked, tmp_path):  # noqa: F811
    model = tiny.build(num_key_value_heads=1, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[BAD] = torch.nan
    name = tiny.save(tmp_path, model)
    check_each_neighbour(load(name, 6, "graphs", "graphs", device=device), name)


ON_CPU = torch.device("cpu")
PAGES = [
    pytest.param(lambda: CpuPages(2), ON_CPU, id="cpu"),
    pytest.param(lambda: CpuPages(2, "int16"), ON_CPU, id="cpu with 16-bit values"),
    pytest.param(lambda: CpuPages(2, "int8"), ON_CPU, id="cpu in 16 bits"),
    pytest.param(lambda: TorchPages(2, ON_CPU), ON_CPU, id="torch"),
    pytest.param(lambda: FusedPages(2, ON_CPU, 8), ON_CPU, id="triton", marks=INTERPRETED),
    pytest.param(lambda: TorchPages(2, torch.device("cuda")), "cuda", id="cuda", marks=ON_GPU),
    pytest.param(lambda: FusedPages(2, torch.device("cuda"), 8), "cuda", id="fused", marks=ON_GPU),
]


@pytest.mark.parametrize(("make_pages", "place"), PAGES)
@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_one_bad_number_reaches_just_the_rows_that_see_it(make_pages, place, softcap):
    """A key of -inf would otherwise pass for a token that gets no attention."""
    layer = Layer(0, 2, 1, 8, 8, 0.3, window=3, softcap=softcap)
    states = torch.rand(8, 32, generator=torch.Generator().manual_seed(0)).to(place)

    def attend(states):
        pages = make_pages()
        pages.begin(Batch([0] * 8, [], [(0, 8, 0)], [[1]]))
        return pages.attend(layer, states).flatten(1).cpu()

    sound = attend(states)
    query, key, value = 3, 19, 27
    for column, number, rows in [
        (query, torch.nan, [2]),
        (key, -torch.inf, [2, 3, 4]),
        (value, torch.inf, [2, 3, 4]),
    ]:
        changed = states.clone()
        changed[2, column] = number
        mixed = attend(changed)
        is_finite = mixed.isfinite().all(1)
        assert (~is_finite).nonzero().flatten().tolist() == rows
        assert torch.equal(mixed[is_finite], sound[is_finite])
