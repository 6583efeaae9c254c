"""The short Llama route's steps, on a GPU: PyTorch's products and norms, and our Triton kernels."""

from typing import Any

import torch
from torch.nn import functional

from specfed_mpi.models.passes.attention import Layer, Pages


class _Matrix:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.weight, self._bias = weight, bias

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, self.weight, self._bias)

    def add_to(self, total: torch.Tensor, inputs: torch.Tensor) -> None:
        total.addmm_(inputs, self.weight.T)
        if self._bias is not None:
            total += self._bias


class GpuKernels:
    def __init__(self) -> None:
        from specfed_mpi.models.gpu import elementwise  # Only PyTorch's CUDA build has Triton.

        self.gated_silu, self.rotate = elementwise.gated_silu, elementwise.rotate

    def array(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def matrix(self, layers: list[Any], bias: torch.Tensor | None) -> _Matrix:
        if len(layers) == 1:
            return _Matrix(layers[0].weight, bias)
        joined = torch.cat([layer.weight for layer in layers])
        parts = joined.split([len(layer.weight) for layer in layers])
        for layer, part in zip(layers, parts, strict=True):
            layer.weight.data = part
        torch.cuda.empty_cache()  # the parts' old memory, which another rank may be waiting for
        return _Matrix(joined, bias)

    def attend(self, pages: Pages, layer: Layer, states: torch.Tensor) -> torch.Tensor:
        return pages.attend(layer, states)

    def rms_norm(self, hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        return functional.rms_norm(hidden, weight.shape, weight, epsilon)

    def logits(self, head: _Matrix, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.is_cuda and hidden.dtype != torch.float32:
            # bfloat16 would round a logit near 20 to a multiple of 1/8.
            return torch.mm(hidden, head.weight.T, out_dtype=torch.float32)
        return head(hidden)
