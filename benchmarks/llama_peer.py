"""Peer C's models. Needs: CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python gguf"""

import os

import gguf
import llama_cpp
import numpy as np
import torch
from common import SCRATCH
from ragged import RaggedModel
from transformers import AutoModelForCausalLM


def convert(name, dtype, path):
    """A Llama checkpoint as 16-bit GGUF, without a tokenizer, since it is fed ids."""
    model = AutoModelForCausalLM.from_pretrained(name)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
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


def file_of(name, dtype):
    path = SCRATCH / f"{name.replace('/', '-')}-{dtype}.gguf"
    if not path.exists():
        SCRATCH.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        if dtype == "int8":
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
            source = file_of(name, "bfloat16")
            assert not llama_cpp.llama_model_quantize(bytes(source), bytes(partial), options)
        else:
            convert(name, dtype, partial)
        partial.rename(path)
    return path


class LlamaCppModel(RaggedModel):
    def __init__(self, name, dtype, sequences, length, unified=True, flash=True, rows=512):
        llama_cpp.llama_backend_init()
        path, defaults = file_of(name, dtype), llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        options = llama_cpp.llama_context_default_params()
        options.n_threads = options.n_threads_batch = len(os.sched_getaffinity(0))
        options.n_ctx = options.n_batch = sequences * -(-length // 256) * 256
        options.n_seq_max, options.n_ubatch = sequences, rows
        options.kv_unified, options.flash_attn_type = unified, flash
        self.context = llama_cpp.llama_init_from_model(model, options)
        self.memory = llama_cpp.llama_get_memory(self.context)
        self.batch = llama_cpp.llama_batch_init(options.n_batch, 0, 1)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def cut(self, sequence, length):
        llama_cpp.llama_memory_seq_rm(self.memory, sequence, length, -1)

    def share(self, sequence, length):
        llama_cpp.llama_memory_seq_cp(self.memory, 0, sequence, -1, -1)

    def read(self, pieces, wanted=1):
        batch, row = self.batch, 0
        for sequence, start, tokens in pieces:
            for offset, token in enumerate(tokens):
                batch.token[row], batch.pos[row] = token, start + offset
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = offset >= len(tokens) - wanted
                row += 1
        batch.n_tokens = row
        assert not llama_cpp.llama_decode(self.context, batch)
        if wanted:
            logits = llama_cpp.llama_get_logits(self.context)
            return np.ctypeslib.as_array(logits, (wanted * len(pieces), self.vocabulary))
        return None
