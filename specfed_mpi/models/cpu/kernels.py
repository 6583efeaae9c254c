"""The short Llama route's steps, on NumPy arrays."""

from typing import Any

import numpy as np
import torch

from specfed_mpi.models.cpu import elementwise
from specfed_mpi.models.cpu.matmul import Floats, PackedMatrix
from specfed_mpi.models.cpu.pages import CpuPages
from specfed_mpi.models.cpu.weights import pack_together
from specfed_mpi.models.passes.attention import Layer


class _Biased:
    def __init__(self, matrix: PackedMatrix, bias: Floats) -> None:
        self._matrix, self._bias = matrix, bias

    def __call__(self, inputs: Floats) -> Floats:
        out = self._matrix(inputs)
        out += self._bias
        return out

    def add_to(self, total: Floats, inputs: Floats) -> None:
        self._matrix.add_to(total, inputs)
        total += self._bias


class CpuKernels:
    def __init__(self) -> None:
        self.gated_silu, self.rotate = elementwise.gated_silu, elementwise.rotate

    def array(self, tensor: torch.Tensor) -> Any:
        return tensor.numpy()

    def matrix(self, layers: list[Any], bias: torch.Tensor | None) -> PackedMatrix | _Biased:
        matrix = pack_together([layer.weight for layer in layers])
        return matrix if bias is None else _Biased(matrix, bias.numpy())

    def rms_norm(self, hidden: Floats, weight: Floats, epsilon: float) -> Floats:
        return elementwise.rms_norm(np.ascontiguousarray(hidden), weight, epsilon)

    def attend(self, pages: CpuPages, layer: Layer, states: Floats) -> Floats:
        return pages.attend_arrays(layer, states)

    def logits(self, head: PackedMatrix, hidden: Floats) -> torch.Tensor:
        return torch.from_numpy(head(hidden))
