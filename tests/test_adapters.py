"""An adapter gives PEFT's own logits, whatever class or number format its base was trained in."""

import pytest
import shrink
import tiny
import torch
from peft import LoraConfig, get_peft_model
from runners import exercise, load, loaded, runner_of
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from specfed_mpi.models.passes.runner import Feed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapt(folder, base, targets):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=targets, init_lora_weights=False, r=4, lora_alpha=2)
    model = get_peft_model(base, config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return str(folder), lambda tokens: model(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize(
    ("trained_through", "targets"),
    [
        (AutoModelForImageTextToText, "all-linear"),
        (AutoModelForImageTextToText, r".*language_model.*\.(q_proj|down_proj)"),
        (AutoModelForCausalLM, ["q_proj", "down_proj"]),
    ],
)
def test_an_adapter_on_a_model_that_also_reads_images(tmp_path, trained_through, targets):
    model = AutoModelForImageTextToText.from_config(shrink.config_of("qwen3_5"))
    base = tiny.save(tmp_path / "base", tiny.nudge_weights(model, 0))
    name, reference = adapt(tmp_path / "adapter", trained_through.from_pretrained(base), targets)
    exercise(load(name, route="paged"), reference, rounds=1)


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_8bit": True, "llm_int8_threshold": 0.0},
    ],
)
def test_an_adapter_on_a_bitsandbytes_base(tmp_path, monkeypatch, options):
    # Where it can, bitsandbytes multiplies in bfloat16, which would hide a small error.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    full = tiny.build(hidden_size=128, intermediate_size=256, initializer_range=0.08)
    rounded = AutoModelForCausalLM.from_pretrained(
        tiny.save(tmp_path / "full", full), quantization_config=BitsAndBytesConfig(**options)
    )
    rounded.save_pretrained(tmp_path / "base")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    name, reference = adapt(tmp_path / "adapter", base, "all-linear")
    model, footprint = loaded(name)
    assert (model.route.name, footprint.notes) == ("paged", ())
    files = sum(path.stat().st_size for path in tmp_path.glob("[ab]*/*.safetensors"))
    assert footprint.weight_bytes == pytest.approx(files, rel=0.05)
    if "load_in_4bit" in options:
        exercise(runner_of(model), reference, rounds=2)
    else:  # A last bit can tip an activation to another of 8 bits' levels, so rows may differ.
        runner, tokens = runner_of(model), list(range(3, 23))
        runner.cache.admit(0, tokens[:1])
        logits = runner.logits([Feed(0, tuple(tokens[1:]), len(tokens))])
        errors = (logits - reference(tokens)[:, : logits.shape[1]]).abs().amax(1)
        assert errors.min() < 1e-4 and errors.max() < 0.3
