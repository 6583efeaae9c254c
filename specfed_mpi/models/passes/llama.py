"""A shorter route through Llama-shaped models, whose small steps are dominated by call overhead."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch

from specfed_mpi.models.passes.attention import UNLIMITED, Layer, Pages
from specfed_mpi.models.passes.batch import Batch, Inputs
from specfed_mpi.models.passes.forward import CacheBytes
from specfed_mpi.models.passes.lora import RowAdapters, Updates

Array = Any  # NumPy's for the CPU kernels, torch's for the GPU's
Norm = tuple[Array, float]  # weight, epsilon


class Matrix(Protocol):
    def __call__(self, inputs: Array) -> Array: ...

    def add_to(self, total: Array, inputs: Array) -> None: ...


class Kernels(Protocol):
    """Does each step of a Llama layer on one kind of device."""

    def array(self, tensor: torch.Tensor) -> Array: ...

    def matrix(self, layers: list[Any], bias: torch.Tensor | None) -> Matrix:
        """Joins linear layers that read the same input. They go on working, on the same memory."""

    def rms_norm(self, hidden: Array, weight: Array, epsilon: float) -> Array: ...

    def gated_silu(self, halves: Array) -> Array:
        """Returns silu(left half) * right half for each row."""

    def rotate(self, states: Array, heads: int, cos: Array, sin: Array) -> None:
        """Rotates the first `heads` of [rows, all heads, dimension] in place.

        cos and sin are [rows, 2, dimension / 2], and the first half of sin is negated.
        """

    def attend(self, pages: Any, layer: Layer, states: Array) -> Array: ...

    def logits(self, head: Any, hidden: Array) -> torch.Tensor: ...


def fits(config: Any) -> bool:
    return (
        config.model_type in ("llama", "mistral", "qwen2", "qwen3") and config.hidden_act == "silu"
    )


def _norm(module: Any, kernels: Kernels) -> Norm:
    return kernels.array(module.weight.detach()), float(module.variance_epsilon)


def _joined(kernels: Kernels, *layers: Any) -> Matrix:
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return kernels.matrix(list(layers), bias)


class _Projection:
    """Multiplies by joined linear layers, and adds what each row's adapter changes in them."""

    def __init__(self, kernels: Kernels, updates: Updates, *layers: Any) -> None:
        self._matrix = _joined(kernels, *layers)
        columns = accumulate((layer.out_features for layer in layers), initial=0)
        self._updates = [
            (updates[layer], column)
            for layer, column in zip(layers, columns, strict=False)
            if layer in updates
        ]

    def __call__(self, inputs: Array, adapters: RowAdapters) -> Array:
        out = self._matrix(inputs)
        for update, column in self._updates:
            adapters.add(update, out, inputs, column)
        return out

    def add_to(self, total: Array, inputs: Array, adapters: RowAdapters) -> None:
        self._matrix.add_to(total, inputs)
        for update, column in self._updates:
            adapters.add(update, total, inputs, column)


class _Block:
    def __init__(self, block: Any, config: Any, kernels: Kernels, updates: Updates) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.dimension = attention.head_dim
        window = config.sliding_window if config.model_type == "mistral" else None
        window = getattr(attention, "sliding_window", window)
        queries, keys = config.num_attention_heads, config.num_key_value_heads
        shape = queries, keys, self.dimension, self.dimension
        self.layer = Layer(attention.layer_idx, *shape, attention.scaling, window or UNLIMITED)
        self.attention_norm = _norm(block.input_layernorm, kernels)
        self.mlp_norm = _norm(block.post_attention_layernorm, kernels)
        self.rotated_heads = queries + keys
        self.head_norms = []
        if hasattr(attention, "q_norm"):
            self.head_norms = [
                (slice(queries), _norm(attention.q_norm, kernels)),
                (slice(queries, self.rotated_heads), _norm(attention.k_norm, kernels)),
            ]
        projection = partial(_Projection, kernels, updates)
        self.states = projection(attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = projection(attention.o_proj)
        self.gate_and_up = projection(mlp.gate_proj, mlp.up_proj)
        self.down = projection(mlp.down_proj)


class LlamaWeights:
    """Arranges a transformers model's weights for a device's kernels."""

    def __init__(self, model: Any, kernels: Kernels, updates: Updates) -> None:
        self.kernels, self.has_adapters = kernels, bool(updates)
        self.blocks = [
            _Block(block, model.config, kernels, updates) for block in model.model.layers
        ]
        self.final_norm = _norm(model.model.norm, kernels)
        self.head = _joined(kernels, model.lm_head)
        self.embedding, rotary = model.model.embed_tokens, model.model.rotary_emb
        # Frequencies that depend on the length change only past the context that a card allows.
        self.frequencies = torch.stack([-rotary.inv_freq, rotary.inv_freq])
        self.amplitude = rotary.attention_scaling


class LlamaForward:
    def __init__(self, weights: LlamaWeights, pages: Pages, on_layer: Callable[[], None]) -> None:
        self._weights, self._pages, self._on_layer = weights, pages, on_layer

    def cache_bytes(self) -> CacheBytes:
        return CacheBytes(self._pages.token_bytes)

    def __call__(self, batch: Batch) -> torch.Tensor:
        return self.logits(self.body(self._pages.begin(batch)))

    def logits(self, hidden: Array) -> torch.Tensor:
        return self._weights.kernels.logits(self._weights.head, hidden)

    def body(self, inputs: Inputs) -> Array:
        """Returns the final hidden states [wanted rows, width].

        It reads no value on the host, so that a CUDA graph can hold it.
        """
        weights, kernels, rows = self._weights, self._weights.kernels, len(inputs.tokens)
        angles = inputs.positions[:, None, None] * weights.frequencies
        cos, sin = (
            kernels.array(part * weights.amplitude) for part in (angles.cos(), angles.sin())
        )
        hidden = kernels.array(weights.embedding(inputs.tokens))
        is_numpy = isinstance(hidden, np.ndarray)
        adapters = RowAdapters(inputs.adapters, uses_kernel=is_numpy)
        for block in weights.blocks:
            self._on_layer()
            states = block.states(kernels.rms_norm(hidden, *block.attention_norm), adapters)
            states = states.reshape(rows, -1, block.dimension)
            for heads, norm in block.head_norms:
                normed = kernels.rms_norm(states[:, heads].reshape(-1, block.dimension), *norm)
                states[:, heads] = normed.reshape(rows, -1, block.dimension)
            kernels.rotate(states, block.rotated_heads, cos, sin)
            mixed = kernels.attend(self._pages, block.layer, states.reshape(rows, -1))
            mixed = mixed.reshape(rows, -1)
            if block is weights.blocks[-1]:  # only keys and values are needed of the other rows
                wanted = kernels.array(inputs.wanted)
                hidden, mixed = hidden[wanted], mixed[wanted]
                if weights.has_adapters:
                    adapters = RowAdapters(inputs.adapters[inputs.wanted], uses_kernel=is_numpy)
            block.output.add_to(hidden, mixed, adapters)
            halves = block.gate_and_up(kernels.rms_norm(hidden, *block.mlp_norm), adapters)
            block.down.add_to(hidden, kernels.gated_silu(halves), adapters)
        return kernels.rms_norm(hidden, *weights.final_norm)
