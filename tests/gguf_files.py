"""Writes a tiny model as a GGUF file, with the tensor layout that llama.cpp expects."""

import json

import gguf
import numpy as np
import tiny

F32 = gguf.GGMLQuantizationType.F32
_ARCHITECTURES = {"gemma3_text": "gemma3", "gemma4_text": "gemma4", "qwen3_moe": "qwen3moe"}
LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
LFM2_KEYS = {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3, "rope.freq_base": 1e4}
LFM2_KEYS |= {"attention.layer_norm_rms_epsilon": 1e-5}


def _stored_weights(model, architecture):
    config = model.config
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in model.state_dict().items():
        layer = name.split(".")[-2]
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if architecture == "llama" and layer in heads:  # The rotated pairs become neighbours.
            weight = weight.unflatten(0, (heads[layer], 2, -1)).transpose(1, 2).flatten(0, 2)
        if architecture in ("gemma2", "gemma3") and name.endswith("norm.weight"):
            weight = weight + 1
        if architecture == "gpt2" and layer.startswith("c_"):  # GPT-2's matrices are transposed.
            weight = weight.t().contiguous()
        if architecture == "lfm2" and name.endswith("conv.conv.weight"):
            weight = weight[:, 0]
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half.contiguous()
        else:
            yield name + ".weight" * name.endswith(("experts.down_proj", "layer_scalar")), weight


def write_gguf(path, model, keys=(), tensors=(), kind=F32):
    """`keys` lack the architecture's prefix, and `tensors` are added to the model's."""
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture)
    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.TensorNameMap(known[architecture], config.num_hidden_layers)
    vocabulary = json.loads(tiny.byte_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(vocabulary["vocab"], key=vocabulary["vocab"].get)
    writer.add_name("tiny")
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([3] * 3 + [1] * (len(tokens) - 3))
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_pad_token_id(0)
    shape = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
    }
    if hasattr(config, "rms_norm_eps"):
        shape["attention.layer_norm_rms_epsilon"] = config.rms_norm_eps
    for key, value in (shape | dict(keys)).items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, weight in _stored_weights(model, architecture):
        stored = kind if weight.ndim == 2 else F32
        name = names.get_name(name, (".weight", ".bias"))
        writer.add_tensor(name, gguf.quantize(weight.numpy(), stored), raw_dtype=stored)
    for name, values in dict(tensors).items():
        writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
