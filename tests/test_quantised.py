"""Quantised checkpoints give the logits that transformers gives for them."""

import json
import shutil
from unittest.mock import Mock

import gguf
import oracle
import pytest
import shrink
import tiny
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from gguf_files import write_gguf
from runners import card_of, exercise, load, loaded, runner_of
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.models import loading
from specfed_mpi.models.checkpoints import quantised
from specfed_mpi.models.loading import LocalModel
from specfed_mpi.models.passes.runner import Feed
from specfed_mpi.models.spec import ModelSpec

SHAPE = {"hidden_size": 128, "intermediate_size": 128, "initializer_range": 0.08}


@torch.no_grad()
def compress(folder, preset):
    model, scheme = tiny.build(**SHAPE).bfloat16(), preset_name_to_scheme(preset, ["Linear"])
    config = QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.view(*layer.weight_scale.shape, -1)
            scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            layer.weight_scale.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    assert (folder / "model.safetensors").stat().st_size < 0.75 * 2 * 240_000
    return str(folder)


def tiny_gguf(folder, kind):
    model = tiny.build(attention_bias=False, mlp_bias=False, **SHAPE)
    return write_gguf(folder / "tiny.gguf", model, kind=gguf.GGMLQuantizationType[kind])


def to_fp8(name, weight):
    """Returns the stored tensors and the values that they stand for, in blocks of 64 by 64."""
    if not name.endswith("proj.weight"):
        return {name: weight}, weight
    blocks = weight.float().unflatten(1, (-1, 64)).unflatten(0, (-1, 64))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    stored = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {name: stored.view(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0]}
    return tensors, (stored.float() * scales).view(weight.shape)


def to_mxfp4(name, weight):
    """Returns random stored tensors and their values. 32 inputs share a power of two."""
    if not name.endswith("_proj"):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-6, -3, codes.shape[:-1])
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** exponents[..., None]
    blocks, scales = codes[..., ::2] + 16 * codes[..., 1::2], exponents + 127
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}, values.flatten(2).mT


@torch.no_grad()
def save_quantised(folder, method):
    """Returns the folder, and a float32 model with the weights that the checkpoint stands for."""
    if method == "fp8":
        model, scheme = tiny.build(**SHAPE), {"weight_block_size": [64, 64]}
    else:
        config, scheme = shrink.config_of("gpt_oss"), {}
        config.intermediate_size = 64
        model = tiny.nudge_weights(AutoModelForCausalLM.from_config(config), 0)
    tensors = {}
    for name, weight in model.named_parameters():
        stored, values = {"fp8": to_fp8, "mxfp4": to_mxfp4}[method](name, weight.bfloat16())
        tensors |= stored
        weight.copy_(values)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {"quantization_config": {"quant_method": method} | scheme}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.byte_tokenizer().save_pretrained(folder)
    return str(folder), model.requires_grad_(False)


@pytest.mark.parametrize(("method", "route", "width"), [("fp8", "short", 4), ("mxfp4", "paged", 2)])
def test_formats_that_would_need_hub_kernels_are_expanded(
    tmp_path, monkeypatch, method, route, width
):
    name, model = save_quantised(tmp_path, method)
    local = LocalModel(ModelSpec(name, "cpu"))
    with monkeypatch.context() as hopper:  # transformers keeps both formats packed on such a GPU.
        hopper.setattr(torch.cuda, "is_available", lambda: True)
        hopper.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        estimate, measured = local.fetch().weight_bytes, local.load().weight_bytes
    assert estimate == measured == pytest.approx(width * model.num_parameters(), rel=0.02)
    assert local.route.name == route
    exercise(runner_of(local), lambda t: model(torch.tensor([t])).logits[0], rounds=2)
    monkeypatch.setattr(loading, "prepare_gpu", lambda _: ("a GPU", 2**36))
    local.device, local._mode = torch.device("cuda", 0), "graphs"
    assert local.fetch().weight_bytes == 2 * model.num_parameters()


def test_fp8_experts_are_expanded_before_they_are_joined(tmp_path):
    options = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    name = tiny.save(tmp_path / "fp8", tiny.of_type("qwen3_moe", **SHAPE | options))
    path, config = tmp_path / "fp8/model.safetensors", tmp_path / "fp8/config.json"
    pairs = {key: to_fp8(key, weight) for key, weight in load_file(path).items()}
    assert any("experts.3" in key for key in pairs)
    save_file({key: values for key, (_, values) in pairs.items()}, path)
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(name, tmp_path / "values"))
    model.requires_grad_(False)
    save_file({key: t for stored, _ in pairs.values() for key, t in stored.items()}, path)
    scheme = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": scheme}))
    exercise(load(name), lambda tokens: model(torch.tensor([tokens])).logits[0], rounds=1)


def test_a_scale_that_transformers_would_drop_is_refused(tmp_path):
    name, path = save_quantised(tmp_path, "fp8")[0], tmp_path / "model.safetensors"
    renamed = {key.removesuffix("_inv"): t.clone() for key, t in load_file(path).items()}
    save_file(renamed, path)  # AutoFP8 names its scales so.
    with pytest.raises(InputError, match=r"has the scale .*down_proj\.weight_scale,"):
        loaded(name)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytearray(2**60),
        Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")),
    ],
)
def test_running_out_of_memory_while_expanding_is_named(tmp_path, monkeypatch, allocate):
    name, _ = save_quantised(tmp_path, "fp8")
    monkeypatch.setattr(Fp8Dequantize, "convert", lambda *_, **__: allocate())
    with pytest.raises(JobEnd, match="Memory ran out while reading the weights of") as raised:
        loaded(name)
    assert raised.value.exit_code == 1


def test_four_bit_weights_take_the_fastest_route(tmp_path):
    name = compress(tmp_path, "W4A16")
    model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    model(torch.tensor([[5]]))  # which expands the weights, in 16 bits
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    exercise(load(name, route="short"), lambda t: model(torch.tensor([t])).logits[0], rounds=4)


def test_fp8_rounds_its_activations_as_transformers_does(tmp_path):
    name, tokens = compress(tmp_path, "FP8_DYNAMIC"), list(range(3, 43))
    model, footprint = loaded(name)
    assert (model.route.name, footprint.notes) == ("paged", ())
    assert footprint.weight_bytes > 2 * (tmp_path / "model.safetensors").stat().st_size
    runner = runner_of(model)
    runner.cache.admit(0, tokens[:1])
    logits = torch.cat([runner.logits([Feed(0, tuple(tokens[1:n]), 1)]) for n in range(1, 41)])
    errors = (logits - oracle.logits(name, tokens)[:, : logits.shape[1]]).abs().amax(1)
    # A last bit can tip an activation to the next of FP8's few levels, for all rows after it.
    assert errors.min() < 1e-4 and errors.max() < 0.3
    with pytest.raises(InputError, match="Leave out --dtype int8"):
        loaded(name, dtype="int8")


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_a_gguf_file(tmp_path, world, kind):
    name = tiny_gguf(tmp_path, kind)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="tiny.gguf", dtype="float32")
    model.requires_grad_(False)
    exercise(load(name, route="short"), lambda t: model(torch.tensor([t])).logits[0], rounds=3)
    run = world.run(workers=name, prompt="the fox", temperature=0, max_new_tokens=6)
    prompt = card_of(name).tokenizer.encode("the fox")
    logits = model(torch.tensor([prompt + run.tokens[0][:-1]])).logits[0, len(prompt) - 1 :]
    assert run.tokens == [logits.argmax(1).tolist()]


def test_a_missing_library_is_named_with_its_command(tmp_path, monkeypatch):
    packed = compress(tmp_path / "packed", "W4A16")
    for module in ("utils.quantization_config", "quantizers.quantizer_compressed_tensors"):
        monkeypatch.setattr(f"transformers.{module}.is_compressed_tensors_available", lambda: False)
    with pytest.raises(InputError, match=r"pip install compressed-tensors$"):
        card_of(packed)
    monkeypatch.setattr(quantised, "is_gguf_available", lambda: False)
    with pytest.raises(InputError, match=r"pip install gguf$"):
        card_of(tiny_gguf(tmp_path, "Q8_0"))


@pytest.mark.parametrize(
    ("method", "refusal"),
    [
        ("exl9", "'exl9', which transformers cannot read"),
        ("nvfp4", "nvfp4, which runs only with a kernel from the hub"),
    ],
)
def test_a_format_that_cannot_run_is_never_read_as_plain_weights(tmp_path, method, refusal):
    model = tiny.build()
    model.config.quantization_config = {"quant_method": method}
    with pytest.raises(InputError, match=refusal):
        card_of(tiny.save(tmp_path, model))
