"""Keeps every bit of a row's logits independent of the other rows in its pass.

Integer products need that. A last bit can tip an input's rounding, and the error then grows
until it changes a token. Our kernels treat each row alike, and so do PyTorch's norms and simple
functions. Its fused activations do not: a tensor's last elements take other code.
"""

from typing import Any

import torch
from transformers.activations import ACT2FN

# The tests hold each of these types to equal bits. None has experts or recurrent layers.
MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "olmo2", "olmo3", "phi", "phi3"),
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "opt"),
)
_ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
_UNFUSED_ALREADY = ("gelu_new", "gelu_fast", "relu")


def _silu(inputs: torch.Tensor) -> torch.Tensor:
    return inputs / inputs.neg().exp_().add_(1)


_UNFUSED = {
    "silu": _silu,
    "gelu": ACT2FN["gelu_python"].forward,
    "gelu_pytorch_tanh": ACT2FN["gelu_python_tanh"].forward,
}


def can_ignore_the_batch(config: Any) -> bool:
    config = config.get_text_config()
    activations = {getattr(config, key, None) for key in _ACTIVATION_KEYS} - {None}
    return config.model_type in MODEL_TYPES and activations <= {*_UNFUSED, *_UNFUSED_ALREADY}


def unfuse_activations(model: Any) -> None:
    """Makes the model compute its activations from simple functions."""
    by_class = {type(ACT2FN[name]): function for name, function in _UNFUSED.items()}
    for module in model.modules():
        if type(module) in by_class:
            module.forward = by_class[type(module)]
