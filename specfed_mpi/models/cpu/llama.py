"""A shorter route through Llama-shaped models, whose small steps are dominated by call overhead."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from specfed_mpi.models.attention import Layer
from specfed_mpi.models.batch import Batch
from specfed_mpi.models.cpu.elementwise import gated_silu, rms_norm, rotate
from specfed_mpi.models.cpu.pages import CpuPages


def fits(config: Any) -> bool:
    return (
        config.model_type in ("llama", "mistral", "qwen2", "qwen3") and config.hidden_act == "silu"
    )


def _norm(module: Any) -> tuple[Any, float]:
    return module.weight.detach().numpy(), float(module.variance_epsilon)


class _Block:
    def __init__(self, block: Any, config: Any) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.dimension = attention.head_dim
        window = config.sliding_window if config.model_type == "mistral" else None
        window = getattr(attention, "sliding_window", window)
        self.layer = Layer(attention.layer_idx, attention.scaling, window or 0)
        self.attention_norm = _norm(block.input_layernorm)
        self.mlp_norm = _norm(block.post_attention_layernorm)
        self.projections = [getattr(attention, f"{name}_proj").matrix for name in "qkv"]
        has_norms = hasattr(attention, "q_norm")
        self.head_norms = [_norm(attention.q_norm), _norm(attention.k_norm)] if has_norms else []
        self.output = attention.o_proj.matrix
        self.gate, self.up, self.down = (
            mlp.gate_proj.matrix,
            mlp.up_proj.matrix,
            mlp.down_proj.matrix,
        )


class LlamaForward:
    """Runs the packed weights, norms and rotary table of the transformers model that it is given."""

    def __init__(self, model: Any, pages: CpuPages, on_layer: Callable[[], None]) -> None:
        self._body, self._head = model.model, model.lm_head.matrix
        self._blocks = [_Block(block, model.config) for block in model.model.layers]
        self._final_norm = _norm(model.model.norm)
        self._pages, self._on_layer = pages, on_layer

    def __call__(self, batch: Batch) -> torch.Tensor:
        embedded = self._body.embed_tokens(torch.tensor(batch.tokens))
        rotation = self._body.rotary_emb(embedded, torch.from_numpy(batch.positions)[None])
        cos, sin = (part[0].contiguous().numpy() for part in rotation)
        hidden, rows = embedded.numpy(), len(batch.tokens)
        for block in self._blocks:
            self._on_layer()
            normed = rms_norm(hidden, *block.attention_norm)
            states = [project(normed).reshape(-1, block.dimension) for project in block.projections]
            for index, norm in enumerate(block.head_norms):
                states[index] = rms_norm(states[index], *norm)
            query, key, value = (part.reshape(rows, -1, block.dimension) for part in states)
            rotate(query, cos, sin)
            rotate(key, cos, sin)
            mixed = self._pages.attend_arrays(block.layer, query, key, value).reshape(rows, -1)
            if block is self._blocks[-1]:  # only keys and values are needed of the other rows
                wanted = np.array(batch.wanted, np.int64)
                hidden, mixed = hidden[wanted], mixed[wanted]
            block.output.add_to(hidden, mixed)
            normed = rms_norm(hidden, *block.mlp_norm)
            inner = block.up(normed)
            gated_silu(block.gate(normed), inner)
            block.down.add_to(hidden, inner)
        return torch.from_numpy(self._head(rms_norm(hidden, *self._final_norm)))
