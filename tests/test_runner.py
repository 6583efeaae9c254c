"""The runner and its kernels against uncached transformers."""

import os
import subprocess
import sys

import numpy as np
import oracle
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from runners import exercise, load

from specfed_mpi.errors import InputError
from specfed_mpi.models import routes
from specfed_mpi.models.card import MODEL_TYPES
from specfed_mpi.models.cpu import tile
from specfed_mpi.models.cpu.matmul import PackedMatrix, Packing
from specfed_mpi.models.runner import Feed

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def test_every_supported_type_is_tested():
    assert {model_type for model_type, _ in tiny.FAMILIES.values()} == set(MODEL_TYPES)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logits_equal_uncached_transformers(family, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "CPU_ROWS", 37)
    name = tiny.save(tmp_path, tiny.build(family), dtype=dtype)
    exercise(load(name), lambda tokens: oracle.logits(name, tokens))
    if dtype == torch.float32:
        exercise(load(name, route="plain"), lambda tokens: oracle.logits(name, tokens))


@pytest.mark.parametrize("route", [None, "plain"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.6), ("float16", 0.08)])
def test_sixteen_bit_arithmetic_is_close(family, route, dtype, tolerance, tmp_path):
    name = tiny.save(tmp_path, tiny.build(family), dtype=torch.float16)
    runner = load(name, route=route, dtype=dtype)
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


@pytest.mark.parametrize("route", ["packed", "plain"])
def test_a_wide_batch_whose_prefixes_are_copied_from_each_other(zoo, route):
    """Each prompt extends the last, so its first block is a copy of a copy."""
    runner, prompts = load(zoo.draft, route=route, dtype="float32"), []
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


@pytest.mark.parametrize("dtype", ["auto", *["bfloat16"] * tile.CAN_MULTIPLY_PAIRS])
def test_the_batch_changes_no_bit_of_a_llamas_logits(zoo, dtype):
    together, alone = (load(zoo.draft, route="packed", dtype=dtype) for _ in range(2))
    tokens = list(range(50, 70))
    for runner in (together, alone):
        runner.cache.admit(0, list(range(3, 40)))
    together.cache.admit(1, [9] * 50)
    rows = together.logits([Feed(1, (), 1), Feed(0, tuple(tokens), 20)])[1:]
    steps = [alone.logits([Feed(0, tuple(tokens[:end]), 1)]) for end in range(1, 21)]
    assert torch.equal(rows, torch.cat(steps))


@given(
    st.integers(0, 40),
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from(DTYPES),
    st.booleans(),
)
def test_packed_products(rows, width, columns, dtype, quantise):
    torch.manual_seed(rows)
    weight, bias, inputs = (
        torch.randn(columns, width).to(dtype),
        torch.randn(columns),
        torch.randn(rows, width),
    )
    matrix = PackedMatrix(list(weight.split(32)), bias, Packing(quantise))
    stored = matrix.weight_rows(np.arange(columns))
    assert (stored - weight).abs().max() <= (weight.float().abs().max() / 250 if quantise else 0)
    if dtype == torch.bfloat16 and not quantise:
        assert matrix.panels.nbytes <= (columns + 31) * (width + 1) * 2
    wanted = (inputs.double() @ stored.double().T + bias).numpy()
    np.testing.assert_allclose(matrix(inputs.numpy()), wanted, atol=1e-4)
    total = np.ones((rows, columns), np.float32)
    matrix.add_to(total, inputs.numpy())
    np.testing.assert_allclose(total, wanted + 1, atol=1e-4)


@pytest.mark.skipif(not tile.CAN_MULTIPLY_PAIRS, reason="no bfloat16 instructions")
@given(st.integers(0, 40), st.integers(1, 70), st.integers(1, 70))
def test_bfloat16_products_round_only_their_inputs(rows, width, columns):
    torch.manual_seed(rows)
    weight, inputs = torch.randn(columns, width).bfloat16(), torch.randn(rows, width)
    matrix = PackedMatrix([weight], None, Packing(round_inputs=True))
    wanted = inputs.bfloat16().double() @ weight.double().T
    np.testing.assert_allclose(matrix(inputs.numpy()), wanted, atol=1e-4)


def test_kernels_on_a_processor_with_no_vector_extensions(tmp_path):
    """Also covers the narrow tiles of AVX2 and Arm."""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    chosen = "test_packed_products or llama-wide-heads or gemma2"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
