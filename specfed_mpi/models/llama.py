"""A shorter route through Llama-shaped models, whose small steps are dominated by call overhead."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from specfed_mpi.models.attention import Layer
from specfed_mpi.models.batch import Inputs

Array = Any  # NumPy's for the CPU kernels, torch's for the GPU's
Norm = tuple[Array, float]  # weight, epsilon


class Matrix(Protocol):
    def __call__(self, inputs: Array) -> Array: ...

    def add_to(self, total: Array, inputs: Array) -> None: ...


class Kernels(Protocol):
    """A device's way to do each step."""

    def array(self, tensor: torch.Tensor) -> Array: ...

    def matrix(self, weights: list[torch.Tensor], bias: torch.Tensor | None) -> Matrix:
        """Takes over weights that read the same input, and sets their outputs side by side."""

    def take_rest(self, model: Any) -> None:
        """Takes over the embedding, the head and the rotary frequencies."""

    def rms_norm(self, hidden: Array, weight: Array, epsilon: float) -> Array: ...

    def gated_silu(self, halves: Array) -> Array:
        """silu(left half) * right half"""

    def rotate(self, states: Array, heads: int, cos: Array, sin: Array) -> None:
        """Rotates the first `heads` of [rows, all heads, dimension] in place.

        cos and sin are [rows, 2, dimension / 2], and the first half of sin is negated.
        """

    def attend(self, layer: Layer, states: Array) -> Array: ...

    def logits(self, hidden: Array) -> torch.Tensor: ...


def fits(config: Any) -> bool:
    return (
        config.model_type in ("llama", "mistral", "qwen2", "qwen3") and config.hidden_act == "silu"
    )


def _norm(module: Any, kernels: Kernels) -> Norm:
    return kernels.array(module.weight.detach().clone()), float(module.variance_epsilon)


def _take(owner: Any, names: list[str], kernels: Kernels) -> Matrix:
    layers = [getattr(owner, name) for name in names]
    for name in names:
        delattr(owner, name)
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return kernels.matrix([layer.weight for layer in layers], bias)


class _Block:
    def __init__(self, block: Any, config: Any, kernels: Kernels) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.dimension = attention.head_dim
        window = config.sliding_window if config.model_type == "mistral" else None
        window = getattr(attention, "sliding_window", window)
        self.layer = Layer(attention.layer_idx, attention.scaling, window or 0)
        self.attention_norm = _norm(block.input_layernorm, kernels)
        self.mlp_norm = _norm(block.post_attention_layernorm, kernels)
        queries = config.num_attention_heads
        self.rotated_heads = queries + config.num_key_value_heads
        self.head_norms = []
        if hasattr(attention, "q_norm"):
            self.head_norms = [
                (slice(queries), _norm(attention.q_norm, kernels)),
                (slice(queries, self.rotated_heads), _norm(attention.k_norm, kernels)),
            ]
        self.states = _take(attention, ["q_proj", "k_proj", "v_proj"], kernels)
        self.output = _take(attention, ["o_proj"], kernels)
        self.gate_and_up = _take(mlp, ["gate_proj", "up_proj"], kernels)
        self.down = _take(mlp, ["down_proj"], kernels)


class LlamaForward:
    """Takes over a transformers model's weights."""

    def __init__(self, model: Any, kernels: Kernels, on_layer: Callable[[], None]) -> None:
        self._blocks = [_Block(block, model.config, kernels) for block in model.model.layers]
        self._final_norm = _norm(model.model.norm, kernels)
        kernels.take_rest(model)
        self._embedding, rotary = model.model.embed_tokens, model.model.rotary_emb
        # Frequencies that depend on the length change only past the context that a card allows.
        self._frequencies = torch.stack([-rotary.inv_freq, rotary.inv_freq])
        self._amplitude = rotary.attention_scaling
        self.kernels, self._on_layer = kernels, on_layer

    def __call__(self, inputs: Inputs) -> torch.Tensor:
        return self.kernels.logits(self.body(inputs))

    def body(self, inputs: Inputs) -> Array:
        """[wanted rows, width]. Reads no value on the host, so that a CUDA graph can hold it."""
        kernels, rows = self.kernels, len(inputs.tokens)
        angles = inputs.positions[:, None, None] * self._frequencies
        cos, sin = (kernels.array(part * self._amplitude) for part in (angles.cos(), angles.sin()))
        hidden = kernels.array(self._embedding(inputs.tokens))
        for block in self._blocks:
            self._on_layer()
            states = block.states(kernels.rms_norm(hidden, *block.attention_norm))
            states = states.reshape(rows, -1, block.dimension)
            for heads, norm in block.head_norms:
                normed = kernels.rms_norm(states[:, heads].reshape(-1, block.dimension), *norm)
                states[:, heads] = normed.reshape(rows, -1, block.dimension)
            kernels.rotate(states, block.rotated_heads, cos, sin)
            mixed = kernels.attend(block.layer, states).reshape(rows, -1)
            if block is self._blocks[-1]:  # only keys and values are needed of the other rows
                wanted = kernels.array(inputs.wanted)
                hidden, mixed = hidden[wanted], mixed[wanted]
            block.output.add_to(hidden, mixed)
            halves = block.gate_and_up(kernels.rms_norm(hidden, *block.mlp_norm))
            block.down.add_to(hidden, kernels.gated_silu(halves))
        return kernels.rms_norm(hidden, *self._final_norm)
