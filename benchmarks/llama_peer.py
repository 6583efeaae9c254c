"""Peer C's models. Needs: CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python gguf"""

import os

import gguf
import llama_cpp
import numpy as np
import torch
from common import SCRATCH
from transformers import AutoModelForCausalLM


def convert(name, dtype, path):
    """A Llama checkpoint as 16-bit GGUF, without a tokenizer, since it is fed ids."""
    model = AutoModelForCausalLM.from_pretrained(name)
    config, partial = model.config, path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        weight, target = weight.detach(), names.get_name(key, try_suffixes=[".weight"])
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, not halves
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        if weight.ndim == 1:
            writer.add_tensor(target, weight.float().numpy())
        else:
            kind = getattr(gguf.GGMLQuantizationType, {"float16": "F16", "bfloat16": "BF16"}[dtype])
            writer.add_tensor(
                target, weight.to(getattr(torch, dtype)).view(torch.uint8).numpy(), raw_dtype=kind
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(path)


class LlamaCppModel:
    def __init__(self, name, dtype):
        path = SCRATCH / f"{name.replace('/', '-')}-{dtype}.gguf"
        if not path.exists():
            SCRATCH.mkdir(exist_ok=True)
            convert(name, dtype, path)
        threads = len(os.sched_getaffinity(0))
        options = {"n_ctx": 1024, "n_threads": threads, "n_threads_batch": threads}
        self.model = llama_cpp.Llama(str(path), **options, flash_attn=True, verbose=False)

    def start(self):
        pass

    def probabilities(self, tokens, mask):
        model, tokens = self.model, tokens[0].tolist()
        model.n_tokens = model.longest_token_prefix(
            model.input_ids[: model.n_tokens].tolist(), tokens[:-1]
        )
        model.eval(tokens[model.n_tokens :])
        logits = np.ctypeslib.as_array(
            llama_cpp.llama_get_logits_ith(model.ctx, -1), (1, model.n_vocab())
        )
        return torch.from_numpy(logits).softmax(-1)
