"""Quantised checkpoints give the logits that transformers gives for them."""

import json

import gguf
import oracle
import pytest
import tiny
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from runners import card_of, exercise, load, loaded, runner_of
from transformers import AutoModelForCausalLM

from specfed_mpi.errors import InputError
from specfed_mpi.models.checkpoints import quantised
from specfed_mpi.models.passes.runner import Feed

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


def write_gguf(path, kind):
    model, tokenizer = (
        tiny.build(attention_bias=False, mlp_bias=False, **SHAPE),
        tiny.byte_tokenizer(),
    )
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 2)
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(vocabulary["vocab"], key=vocabulary["vocab"].get)
    for name, value in {
        "name": "tiny",
        "block_count": 2,
        "context_length": 512,
        "embedding_length": 128,
        "feed_forward_length": 128,
        "head_count": 4,
        "head_count_kv": 2,
        "rope_dimension_count": 32,
        "layer_norm_rms_eps": 1e-6,
        "vocab_size": 300,
        "tokenizer_model": "gpt2",
        "token_list": tokens,
        "token_types": [3] * 3 + [1] * (len(tokens) - 3),
        "token_merges": [" ".join(pair) for pair in vocabulary["merges"]],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }.items():
        getattr(writer, f"add_{name}")(value)
    for name, weight in model.named_parameters():
        own = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.detach().numpy(), own)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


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
    name = write_gguf(tmp_path / "tiny.gguf", gguf.GGMLQuantizationType[kind])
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
        card_of(write_gguf(tmp_path / "tiny.gguf", gguf.GGMLQuantizationType.Q8_0))


def test_an_unknown_format_is_never_read_as_plain_weights(tmp_path):
    model = tiny.build()
    model.config.quantization_config = {"quant_method": "exl9"}
    with pytest.raises(InputError, match="'exl9', which transformers cannot read"):
        card_of(tiny.save(tmp_path, model))
