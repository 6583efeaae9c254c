"""The short Llama route's steps, on NumPy arrays."""

from typing import Any

import numpy as np
import torch

from specfed_mpi.models.cpu import elementwise
from specfed_mpi.models.cpu.matmul import Floats, PackedMatrix, Packing
from specfed_mpi.models.cpu.modules import consume, pack_model
from specfed_mpi.models.cpu.pages import CpuPages


class CpuKernels:
    def __init__(self, pages: CpuPages, packing: Packing) -> None:
        self._packing, self.attend = packing, pages.attend_arrays
        self.gated_silu, self.rotate = elementwise.gated_silu, elementwise.rotate

    def array(self, tensor: torch.Tensor) -> Any:
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()

    def matrix(self, weights: list[torch.Tensor], bias: torch.Tensor | None) -> PackedMatrix:
        return consume(weights, bias, self._packing)

    def take_rest(self, model: Any) -> None:
        pack_model(model, self._packing)
        self._head = model.lm_head.matrix

    def rms_norm(self, hidden: Floats, weight: Floats, epsilon: float) -> Floats:
        return elementwise.rms_norm(np.ascontiguousarray(hidden), weight, epsilon)

    def logits(self, hidden: Floats) -> torch.Tensor:
        return torch.from_numpy(self._head(hidden))
