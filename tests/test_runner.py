"""The runner and its kernels against uncached transformers."""

from itertools import cycle

import oracle
import pytest
import tiny
import torch
from runners import exercise, load, loaded, runner_of

from specfed_mpi.errors import InputError
from specfed_mpi.models import loading
from specfed_mpi.models.cpu import invariance, tile, weights
from specfed_mpi.models.cpu.pages import CpuPages
from specfed_mpi.models.passes import routes
from specfed_mpi.models.passes.attention import Layer
from specfed_mpi.models.passes.runner import Feed, Runner

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize(("family", "dtype"), list(zip(tiny.FAMILIES, cycle(DTYPES))), ids=str)
def test_logits_equal_uncached_transformers(family, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "CPU_ROWS", 37)
    name = tiny.save(tmp_path, tiny.build(family), dtype=dtype)
    exercise(load(name), lambda tokens: oracle.logits(name, tokens))
    exercise(load(name, mode="plain", dtype="float32"), lambda t: oracle.logits(name, t), rounds=5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.6), ("float16", 0.08)])
def test_sixteen_bit_arithmetic_is_close(family, dtype, tolerance, tmp_path):
    name = tiny.save(tmp_path, tiny.build(family), dtype=torch.float16)
    runner = load(name, dtype=dtype)
    exercise(runner, lambda tokens: oracle.logits(name, tokens), tolerance)


def test_a_config_that_understates_its_dtype_rounds_nothing(tmp_path):
    name = tiny.save(tmp_path, tiny.build())
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"float32"', '"bfloat16"'))
    exercise(load(name), lambda tokens: oracle.logits(name, tokens), rounds=2)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear", ["lm_head"]], ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_peft_adapter(tmp_path, targets):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = tiny.save(tmp_path / "base", tiny.build(), dtype=torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(
        model, LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    ).eval()
    model.save_pretrained(tmp_path / "adapter")
    model.requires_grad_(False)
    assert (
        model(torch.tensor([[5, 6]])).logits[0] - oracle.logits(base, [5, 6])
    ).abs().max() > 0.01
    exercise(
        load(str(tmp_path / "adapter")), lambda t: model(torch.tensor([t])).logits[0], rounds=3
    )


def test_an_adapter_whose_weights_do_not_fit_is_refused(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    headless = AutoModel.from_pretrained(tiny.save(tmp_path / "base", tiny.build()))
    get_peft_model(headless, LoraConfig()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match="missing adapter keys"):
        load(str(tmp_path / "adapter"))


@pytest.mark.parametrize("mode", ["packed", "plain"])
def test_a_wide_batch_whose_prefixes_are_copied_from_each_other(zoo, mode):
    """Each prompt extends the last, so its first block is a copy of a copy."""
    runner, prompts = load(zoo.draft, mode=mode, dtype="float32"), []
    for slot in range(20):
        prompts.append([*range(3, 8 + 2 * slot), 200 + slot])
        runner.cache.admit(slot, prompts[-1])
    for tokens in ([], [7]):
        logits = runner.logits([Feed(slot, tuple(tokens), 1) for slot in range(20)])
        wanted = torch.stack([oracle.logits(zoo.draft, p + tokens)[-1] for p in prompts])
        torch.testing.assert_close(logits, wanted, atol=2e-4, rtol=0)


def test_a_prefix_is_computed_once_and_its_blocks_come_back(zoo):
    runner, prompt = load(zoo.draft, blocks=16), list(range(3, 103))
    for _ in range(5):
        for slot in range(3):
            runner.cache.admit(slot, [*prompt, 200 + slot])
        runner.rows_computed = 0
        runner.logits([Feed(slot, (), 1) for slot in range(3)])
        assert runner.rows_computed in (103, 3)
        for slot in range(3):
            runner.cache.release(slot)
    assert runner.rows_computed == 3
    runner.cache.admit(0, [7] * 512)
    runner.logits([Feed(0, (), 1)])
    assert runner.rows_computed == 3 + 512


def assert_the_batch_changes_no_bit(model):
    together, alone, tokens = runner_of(model), runner_of(model), list(range(50, 70))
    for runner in (together, alone):
        runner.cache.admit(0, list(range(3, 40)))
    together.cache.admit(1, [9] * 50)
    rows = together.logits([Feed(1, (), 1), Feed(0, tuple(tokens), 20)])[1:]
    steps = [alone.logits([Feed(0, tuple(tokens[:end]), 1)]) for end in range(1, 21)]
    assert torch.equal(rows, torch.cat(steps))


@pytest.mark.parametrize("dtype", ["float32", "int16", "int8"])
def test_the_batch_changes_no_bit_of_a_llamas_logits(zoo, dtype):
    assert_the_batch_changes_no_bit(loaded(zoo.draft, dtype=dtype)[0])


@pytest.mark.parametrize("family", [*invariance.MODEL_TYPES, "llama-gelu"])
def test_int16_is_close_and_ignores_the_batch(family, tmp_path, monkeypatch):
    """An odd width leaves PyTorch's vector code some last elements in each row."""
    name = tiny.save(tmp_path, tiny.build(family, intermediate_size=77))
    model, footprint = loaded(name, dtype="int16")
    assert invariance.can_ignore_the_batch(model._config) and not footprint.notes
    exercise(runner_of(model), lambda tokens: oracle.logits(name, tokens), 0.02, rounds=2)
    # Rounding to integers would hide most changes of a last bit, and float32 products show them.
    monkeypatch.setattr(loading, "stand_in", lambda model, _: weights.stand_in(model, 0))
    assert_the_batch_changes_no_bit(loaded(name, dtype="int16")[0])


@pytest.mark.skipif(not tile.CAN_WIDEN_FLOAT16, reason="no float16 instructions")
def test_a_16_bit_cache_rounds_only_keys_and_values():
    layer = Layer(0, heads=6, key_heads=2, key_width=24, value_width=40, scaling=0.2)
    table = torch.randn(290, 6 * 24 + 2 * 64, generator=torch.Generator().manual_seed(0))
    pages = CpuPages(40, "int8")

    def forward(batch):
        tokens, _, wanted, _ = pages.begin(batch)
        return pages.attend(layer, table[tokens])[wanted].flatten(1).repeat(1, 2)

    def reference(tokens):
        queries, keys, values = (
            part.unflatten(1, (heads, -1)).transpose(0, 1)
            for part, heads in zip(table[tokens].split([144, 48, 80], 1), (6, 2, 2), strict=True)
        )
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *(queries, keys.half().float(), values.half().float()),
            is_causal=True,
            scale=0.2,
            enable_gqa=True,
        )
        return mixed.transpose(0, 1).flatten(1).repeat(1, 2)

    exercise(Runner(forward, 40, 64, 64), reference, tolerance=1e-5)
    assert pages.token_bytes <= 2 * 2 * (24 + 64)
