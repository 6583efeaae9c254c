"""Swaps a transformers model's matrices for packed ones, leaving all arithmetic in float32."""

import ctypes
import mmap
import sys
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from specfed_mpi.models.cpu.matmul import PackedMatrix, Packing

_LIBC = ctypes.CDLL(None)


class PackedLinear(nn.Module):
    def __init__(self, matrix: PackedMatrix) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        out = self.matrix(inputs.reshape(-1, inputs.shape[-1]).numpy())
        return torch.from_numpy(out).view(*inputs.shape[:-1], self.matrix.columns)


class PackedEmbedding(nn.Module):
    def __init__(self, matrix: PackedMatrix, scale: float) -> None:
        super().__init__()
        self.matrix, self.scale = matrix, scale

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.matrix.weight_rows(ids.flatten().numpy()).view(*ids.shape, -1) * self.scale


class PackedExperts(nn.Module):
    def __init__(self, experts: Any, packing: Packing) -> None:
        super().__init__()
        self.activation = experts.act_fn
        self.ups, self.downs = (
            [PackedLinear(consume([weight], None, packing)) for weight in weights]
            for weights in (experts.gate_up_proj, experts.down_proj)
        )

    def forward(
        self, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
    ) -> torch.Tensor:
        """hidden [rows, width]; chosen and shares [rows, experts per token]"""
        out = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            rows, choice = (chosen == expert).nonzero(as_tuple=True)
            gate, up = self.ups[expert](hidden[rows]).chunk(2, dim=-1)
            result = self.downs[expert](self.activation(gate) * up)
            out.index_add_(0, rows, result * shares[rows, choice, None])
        return out


def consume(
    weights: list[torch.Tensor], bias: torch.Tensor | None, packing: Packing
) -> PackedMatrix:
    """Packs weights that nothing reads again.

    A mapped checkpoint stays resident until its last tensor goes, which would double the peak.
    """
    matrix = PackedMatrix(weights, bias, packing)
    for weight in weights:
        start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if sys.platform == "linux" and size > 0:
            _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
    return matrix


def pack_model(model: Any, packing: Packing) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = embedding.weight.data_ptr() == head.weight.data_ptr()
    head_matrix = consume([head.weight], head.bias, packing)
    table = head_matrix if is_tied else consume([embedding.weight], None, packing)
    model.set_output_embeddings(PackedLinear(head_matrix))
    model.set_input_embeddings(
        PackedEmbedding(table, getattr(embedding, "scalar_embed_scale", 1.0))
    )
    # By name, so that each original is freed as soon as it is replaced.
    for name in [name for name, _ in model.named_modules()]:
        module = model.get_submodule(name) if ".experts." not in name else None
        if isinstance(module, nn.Linear | Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            model.set_submodule(name, PackedLinear(consume([weight], module.bias, packing)))
        elif name.endswith(".experts"):
            model.set_submodule(name, PackedExperts(module, packing))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32, copy=True)
