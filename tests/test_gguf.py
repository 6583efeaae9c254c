"""A GGUF file gives the logits of the model that it was written from, or is refused by name."""

import re

import pytest
import tiny
import torch
from gguf_files import LFM2, LFM2_KEYS, write_gguf
from runners import card_of, load, loaded

from specfed_mpi.errors import InputError
from specfed_mpi.models.passes.runner import Feed

TOKENS = [3 + 7 * n % 280 for n in range(100)]
WINDOW = {"attention.sliding_window": 7, "attention.key_length": 16}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


def rope(kind="default", **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


def by_layer(windowed, full):
    ropes = {"sliding_attention": windowed, "full_attention": full}
    parameters = {kind: stated["rope_parameters"] for kind, stated in ropes.items()}
    return {"rope_parameters": parameters, "layer_types": list(ropes)}


# Each case has a model type, its configuration, and the keys and tensors that state the same.
CASES = {
    "linear": ("llama", rope("linear", factor=4.0), {"rope.scaling.factor": 4.0}, {}),
    "linear, by the older key": (
        "llama",
        rope("linear", factor=2.0),
        {"rope.scale_linear": 2.0},
        {},
    ),
    "no scaling": ("llama", {}, {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {}),
    "biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True},
        {"expert_count": 0, "attention.causal": True},
        {},
    ),
    "yarn": (
        "qwen3",
        rope("yarn", factor=4.0, original_max_position_embeddings=128, beta_fast=8.0)
        | {"head_dim": 16},
        YARN
        | {"rope.scaling.original_context_length": 128, "rope.scaling.yarn_beta_fast": 8.0}
        | {"attention.key_length": 16},
        {},
    ),
    "experts": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        | {"norm_topk_prob": True},
        {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 24},
        {},
    ),
    "soft caps": (
        "gemma2",
        {"sliding_window": 7, "head_dim": 16, "query_pre_attn_scalar": 16}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
        WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
        {},
    ),
    "scaling of the layers with no window": (
        "gemma3_text",
        {"sliding_window": 7, "head_dim": 16, "query_pre_attn_scalar": 16}
        | by_layer(rope(rope_theta=300.0), rope("linear", factor=8.0)),
        WINDOW
        | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0, "rope.freq_base": 1e4}
        | {"rope.freq_base_swa": 300.0, "attention.sliding_window_pattern": 2},
        {},
    ),
    "longrope, a window and partial rotation": (
        "phi3",
        {"sliding_window": 11, "original_max_position_embeddings": 128}
        | rope(
            "longrope",
            short_factor=[1.0, 1.5, 3.0],
            long_factor=[4.0] * 3,
            attention_factor=1.25,
            partial_rotary_factor=0.5,
        ),
        {"attention.sliding_window": 11, "rope.dimension_count": 6}
        | {"rope.scaling.original_context_length": 128, "rope.scaling.attn_factor": 1.25},
        {"rope_factors_short.weight": [1.0, 1.5, 3.0], "rope_factors_long.weight": [4.0] * 3},
    ),
    "the newer reader": (
        "lfm2",
        LFM2 | rope("linear", factor=4.0),
        LFM2_KEYS | {"rope.scaling.factor": 4.0},
        {},
    ),
    "layers that share a cache": (
        "gemma4_text",
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"sliding_window": 7, "head_dim": 16, "global_head_dim": 32, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 300}
        | {"final_logit_softcapping": 5.0},
        {"attention.sliding_window": 7, "attention.sliding_window_pattern": [True, False] * 2}
        | {"attention.key_length": 32, "attention.key_length_swa": 16}
        | {"rope.dimension_count": 32, "rope.dimension_count_swa": 16}
        | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 8}
        | {"final_logit_softcapping": 5.0},
        {"rope_freqs.weight": [1.0] * 4 + [1e30] * 12, "blk.3.attn_k_norm.weight": [2.0] * 32},
    ),
    "learned positions": ("gpt2", {"n_inner": 56}, {"feed_forward_length": 56}, {}),
    "the base of the frequencies": (
        "starcoder2",
        rope(rope_theta=300.0) | {"norm_epsilon": 0.01},
        {"rope.freq_base": 300.0, "attention.layer_norm_epsilon": 0.01},
        {},
    ),
}


def build(model_type, **options):
    model = tiny.of_type(model_type, **options).requires_grad_(False)
    model.set_attn_implementation("eager")  # The default ignores a soft cap.
    return model


def assert_same_logits(runner, model):
    runner.cache.admit(0, TOKENS[:1])
    logits = runner.logits([Feed(0, tuple(TOKENS[1:]), len(TOKENS))])
    wanted = model(torch.tensor([TOKENS])).logits[0, :, : logits.shape[1]]
    torch.testing.assert_close(logits, wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_what_a_file_states_is_applied(tmp_path, case):
    model_type, options, keys, tensors = CASES[case]
    model = build(model_type, **options)
    assert_same_logits(load(write_gguf(tmp_path / "tiny.gguf", model, keys, tensors)), model)


@pytest.mark.parametrize(("mode", "route"), [("packed", "short"), ("plain", "plain")])
def test_llama_3_has_a_divisor_for_each_frequency(tmp_path, mode, route):
    model = tiny.build("llama-3-rope").requires_grad_(False)
    divisors = build("llama").model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
    name = write_gguf(tmp_path / "tiny.gguf", model, tensors={"rope_freqs.weight": divisors})
    assert_same_logits(load(name, mode=mode, route=route, dtype="float32"), model)
    assert card_of(name).context == 512


@pytest.mark.parametrize(
    ("keys", "tensors", "named"),
    [
        ({"logit_scale": 0.5}, {}, "llama.logit_scale = 0.5"),
        ({"attention.causal": False}, {}, "llama.attention.causal = False"),
        ({"attention.sliding_window": 8}, {}, "llama.attention.sliding_window = 8"),
        ({"a_key_of_the_future": 3}, {}, "llama.a_key_of_the_future = 3"),
        ({"rope.scaling.type": "ntk"}, {}, "llama.rope.scaling.type = 'ntk'"),
        ({"rope.dimension_count": 6, "attention.key_length": 12}, {}, "rope.dimension_count = 6"),
        (YARN | {"rope.scaling.yarn_log_multiplier": 0.5}, {}, "yarn_log_multiplier = 0.5"),
        (YARN, {"rope_freqs.weight": [2.0] * 6}, "rope_freqs.weight beside yarn"),
        ({"feed_forward_length": 8}, {}, "down_proj.weight in the shape [48, "),
        ({}, {"blk.1.attn_q_norm.weight": [2.0] * 12}, "the tensor blk.1.attn_q_norm.weight"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, keys, tensors, named):
    with pytest.raises(InputError, match=re.escape(named)):
        loaded(write_gguf(tmp_path / "tiny.gguf", build("llama"), keys, tensors))


def test_the_newer_reader_drops_no_tensor_either(tmp_path):
    model, extra = build("lfm2", **LFM2), {"blk.1.attn_q.bias": [1.0] * 48}
    with pytest.raises(InputError, match=r"the tensor .*1.*q.*bias"):
        loaded(write_gguf(tmp_path / "tiny.gguf", model, LFM2_KEYS, extra))
