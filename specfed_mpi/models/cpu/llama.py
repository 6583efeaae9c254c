"""A shorter route through Llama-shaped models, whose small steps are dominated by call overhead."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from specfed_mpi.models.attention import Layer
from specfed_mpi.models.batch import Batch
from specfed_mpi.models.cpu.elementwise import gated_silu, rms_norm, rotate
from specfed_mpi.models.cpu.matmul import Floats
from specfed_mpi.models.cpu.modules import pack_model, take_side_by_side
from specfed_mpi.models.cpu.pages import CpuPages


def fits(config: Any) -> bool:
    return (
        config.model_type in ("llama", "mistral", "qwen2", "qwen3") and config.hidden_act == "silu"
    )


def _norm(module: Any) -> tuple[Floats, float]:
    return module.weight.detach().float().numpy().copy(), float(module.variance_epsilon)


class _Block:
    def __init__(self, block: Any, config: Any, quantise: bool) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.dimension = attention.head_dim
        window = config.sliding_window if config.model_type == "mistral" else None
        window = getattr(attention, "sliding_window", window)
        self.layer = Layer(attention.layer_idx, attention.scaling, window or 0)
        self.attention_norm = _norm(block.input_layernorm)
        self.mlp_norm = _norm(block.post_attention_layernorm)
        queries = config.num_attention_heads
        self.rotated_heads = queries + config.num_key_value_heads
        self.head_norms = []
        if hasattr(attention, "q_norm"):
            self.head_norms = [
                (slice(queries), _norm(attention.q_norm)),
                (slice(queries, self.rotated_heads), _norm(attention.k_norm)),
            ]
        self.states = take_side_by_side(attention, ["q_proj", "k_proj", "v_proj"], quantise)
        self.output = take_side_by_side(attention, ["o_proj"], quantise)
        self.gate_and_up = take_side_by_side(mlp, ["gate_proj", "up_proj"], quantise)
        self.down = take_side_by_side(mlp, ["down_proj"], quantise)


class LlamaForward:
    """Takes over a transformers model's weights, and keeps its embedding and rotary modules."""

    def __init__(
        self, model: Any, pages: CpuPages, on_layer: Callable[[], None], quantise: bool
    ) -> None:
        self._blocks = [_Block(block, model.config, quantise) for block in model.model.layers]
        pack_model(model, quantise)
        self._body, self._head = model.model, model.lm_head.matrix
        self._final_norm = _norm(model.model.norm)
        self._pages, self._on_layer = pages, on_layer

    def __call__(self, batch: Batch) -> torch.Tensor:
        embedded = self._body.embed_tokens(torch.tensor(batch.tokens))
        rotation = self._body.rotary_emb(embedded, torch.from_numpy(batch.positions)[None])
        cos, sin = (part[0].contiguous().numpy() for part in rotation)
        hidden, rows = embedded.numpy(), len(batch.tokens)
        for block in self._blocks:
            self._on_layer()
            states = block.states(rms_norm(hidden, *block.attention_norm))
            states = states.reshape(rows, -1, block.dimension)
            for heads, norm in block.head_norms:
                flat = np.ascontiguousarray(states[:, heads]).reshape(-1, block.dimension)
                states[:, heads] = rms_norm(flat, *norm).reshape(rows, -1, block.dimension)
            rotate(states, block.rotated_heads, cos, sin)
            mixed = self._pages.attend_arrays(block.layer, states).reshape(rows, -1)
            if block is self._blocks[-1]:  # only keys and values are needed of the other rows
                wanted = np.array(batch.wanted, np.int64)
                hidden, mixed = hidden[wanted], mixed[wanted]
            block.output.add_to(hidden, mixed)
            block.down.add_to(
                hidden, gated_silu(block.gate_and_up(rms_norm(hidden, *block.mlp_norm)))
            )
        return torch.from_numpy(self._head(rms_norm(hidden, *self._final_norm)))
