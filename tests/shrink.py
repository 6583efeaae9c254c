"""A tiny, awkward configuration of any of transformers' causal model types.

Windows, chunks and selections are a few tokens long, so that a short text goes past them.
"""

import dataclasses

from transformers import CONFIG_MAPPING

LAYERS = 4


def _each(value, names):
    return dict.fromkeys(names.split(), value)


_SMALL = (
    _each(300, "vocab_size vocab_size_per_layer_input unpadded_vocab_size")
    | _each(512, "max_position_embeddings n_positions n_ctx max_seq_len context_length")
    | _each(512, "model_max_length original_max_position_embeddings max_target_positions")
    | _each(64, "hidden_size d_model n_embd emb_dim embedding_size embedding_dim lru_width")
    | _each(64, "word_embed_proj_dim input_embedding_size output_embedding_size")
    | _each(LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks")
    | _each(LAYERS, "encoder_layers num_encoder_layers num_decoder_layers")
    | _each(4, "num_attention_heads n_head n_heads num_heads attention_heads")
    | _each(4, "decoder_attention_heads encoder_attention_heads swa_num_attention_heads")
    | _each(4, "num_encoder_attention_heads num_decoder_attention_heads")
    | _each(2, "num_key_value_heads num_kv_heads swa_num_key_value_heads")
    | _each(16, "head_dim swa_head_dim d_head dim_head kv_channels attention_head_size")
    | _each(32, "global_head_dim")
    | _each(48, "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff")
    | _each(48, "d_inner dim_ff feed_forward_size intermediate_size_mlp dense_intermediate_size")
    | _each(48, "first_dense_intermediate_size mlp_only_intermediate_size")
    | _each(24, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size")
    | _each(24, "shared_experts_intermediate_size moe_shared_expert_intermediate_size")
    | _each(24, "expert_ffn_hidden_size router_hidden_size")
    | _each(4, "num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num")
    | _each(2, "num_experts_per_tok moe_topk moe_k top_k_experts")
    | _each(1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups")
    | _each(8, "qk_rope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank hc_lowrank")
    | _each(16, "qk_nope_head_dim kv_lora_rank q_lora_rank o_lora_rank gated_norm_rank")
    | _each(12, "v_head_dim linear_value_head_dim")
    | _each(16, "linear_key_head_dim linear_head_dim index_head_dim indexer_head_dim")
    | _each(4, "linear_num_value_heads linear_num_heads")
    | _each(2, "linear_num_key_heads index_num_heads")
    | _each(16, "index_n_heads indexer_n_heads")  # with few, scores tie at zero
    | _each(8, "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size adapter_rank")
    | _each(64, "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size")
    | _each(8, "mamba_n_heads mamba_num_heads")
    | _each(16, "mamba_d_head mamba_head_dim mamba_headdim")
    | _each(11, "sliding_window sliding_window_size window_size attention_window_size")
    | _each(13, "attention_chunk_size local_attention_window_len floor_scale log_scaling_n_floor")
    | _each(16, "index_topk indexer_budget keep_window_size local_attention rel_extent")
    | _each(32, "ple_embed_dim")
    | _each(500, "ngram_vocab_size_base encoder_hash_byte_group_vocab")
    | _each(0, "num_kv_shared_layers num_nextn_predict_layers")
    | _each(0.1, "initializer_range init_std")
)
_TOKENS = {"pad_token_id": 2, "bos_token_id": 0, "eos_token_id": 1, "is_decoder": True}
_UNSET = (
    "head_dim",
    "num_key_value_heads",
    "sliding_window",
    "n_routed_experts",
    "num_experts_per_tok",
)

# What the rules above get wrong, or leave too easy.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_SHARING = {"num_kv_shared_layers": 2}
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_OWN = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "o_groups": 2,
    },
    "dots3_note_text": {
        "per_layer_config": {n: {"qk_nope_head_dim": 24, "head_dim": 32} for n in (1, 3)},
        "layer_types": ["full_attention", "sliding_attention"] * 2,
        "head_dim": 24,
    },
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 299, "<|extra_200|>": 298}},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": _SHARING | {"intermediate_size": 48},
    "gemma4_text": _SHARING | {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["indexed_attention", "full_attention"] * 2,
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "mllama_text_model": {"cross_attention_layers": [1]},
    "qwen4_exp_text": _INDEXER
    | {"ple_layer_ids": [1], "ple_embed_dim": 32, "split_ngram_parts": 1},
    "reformer": {
        "attn_layers": ["local"] * 2,
        "axial_pos_shape": (16, 32),
        "axial_pos_embds_dim": (16, 48),
        "local_attn_chunk_length": 8,
    },
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _fields(config):
    return {field.name for field in dataclasses.fields(config)}


def _layers(values):
    """Every kind that the full model has, as far as they fit, and ending as it does."""
    kinds = [value for n, value in enumerate(values) if value not in values[:n]][:LAYERS]
    return [kinds[n % len(kinds)] for n in range(LAYERS)]


def _options(full):
    stated = {name: vars(full)[name] for name in _fields(full) if name in vars(full)}
    aliases = {old: new for old, new in full.attribute_map.items() if old in _fields(full)}
    stated |= {old: vars(full)[new] for old, new in aliases.items() if new in vars(full)}
    options = {n: v for n, v in _SMALL.items() if type(stated.get(n)) in (int, float)}
    options |= {name: _SMALL[name] for name in _UNSET if stated.get(name, 0) is None}
    options |= {name: value for name, value in _TOKENS.items() if name in _fields(full)}
    for name, value in stated.items():
        if name.endswith("layer_types") or name in ("layers_block_type", "indexer_types"):
            options[name] = value and _layers(value)
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= 290:
            options.setdefault(name, 299)
    if "kv_lora_rank" in options:  # these expand their keys for every head
        options |= {"num_key_value_heads": 4}
        options.pop("head_dim", None)
    return options | _OWN.get(full.model_type, {})


def config_of(model_type):
    full = CONFIG_MAPPING[model_type]()
    options = _options(full)
    for name in full.sub_configs:
        if (part := getattr(full, name)) and name not in options:
            options[name] = _options(part) | {"model_type": part.model_type}
            options[name] |= {"depth": 1} if "depth" in _fields(part) else {}
    return type(full)(**options)
