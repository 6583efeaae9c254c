"""The short Llama route's steps, on PyTorch's own kernels."""

from typing import Any

import torch
from torch.nn import functional

from specfed_mpi.models.attention import Pages


class _Matrix:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, self._weight, self._bias)

    def add_to(self, total: torch.Tensor, inputs: torch.Tensor) -> None:
        total.addmm_(inputs, self._weight.T)
        if self._bias is not None:
            total += self._bias


class TorchKernels:
    def __init__(self, pages: Pages, device: torch.device) -> None:
        self._device, self.attend = device, pages.attend

    def array(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device)

    def matrix(self, weights: list[torch.Tensor], bias: torch.Tensor | None) -> _Matrix:
        weight = self.array(torch.cat(weights))  # joined first, so that the GPU holds it once
        return _Matrix(weight, None if bias is None else self.array(bias))

    def take_rest(self, model: Any) -> None:
        self._head = model.to(self._device).lm_head.weight

    def rms_norm(self, hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        return functional.rms_norm(hidden, weight.shape, weight, epsilon)

    def gated_silu(self, halves: torch.Tensor) -> torch.Tensor:
        gate, up = halves.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def rotate(
        self, states: torch.Tensor, heads: int, cos: torch.Tensor, sin: torch.Tensor
    ) -> None:
        halves = states[:, :heads].unflatten(-1, (2, -1))
        torch.addcmul(halves * cos[:, None], halves.flip(2), sin[:, None], out=halves)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.is_cuda and hidden.dtype != torch.float32:
            # bfloat16 would round a logit near 20 to a multiple of 1/8.
            return torch.mm(hidden, self._head.T, out_dtype=torch.float32)
        return torch.mm(hidden, self._head.T)
