"""Stands in for a model's matrices, so that its own code multiplies by the packed kernel.

A matrix is packed by its first product, which shows which way round it is used. All else that the
model computes stays float32.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from specfed_mpi.models.cpu.matmul import PackedMatrix, Packing

_LIBC = ctypes.CDLL(None)
_SAMPLES = 4  # rows of each weight that are kept to check its packed form
# By the integers' bits, these bound an error as a share of the product of its factors' norms.
_TOLERANCES = {0: 1e-5, 16: 3e-4, 8: 1e-2}


class WrongProduct(Exception):
    """The packed kernel differs from PyTorch on this processor."""


def _release(weight: torch.Tensor) -> None:
    """Frees a weight's pages. A mapped checkpoint would otherwise stay until its last tensor."""
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()
    if sys.platform == "linux" and size > 0 and is_dense:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class _Checked:
    """Packs weights and frees the originals. The first product is compared with PyTorch's."""

    def __init__(self, weights: list[torch.Tensor], packing: Packing) -> None:
        widest = max(weights, key=lambda weight: weight.itemsize).dtype
        self.matrix = PackedMatrix([weight.to(widest) for weight in weights], packing)
        self.starts = [0, *accumulate(map(len, weights))]
        rows = [np.linspace(0, len(weight) - 1, _SAMPLES, dtype=np.int64) for weight in weights]
        self._sampled = np.concatenate([r + at for r, at in zip(rows, self.starts, strict=False)])
        self._sample = torch.cat([w[r] for w, r in zip(weights, rows, strict=True)]).float()
        self._tolerance = _TOLERANCES[packing.bits]
        self._is_checked, self._is_shared = False, len(weights) > 1
        self._last: tuple[torch.Tensor, torch.Tensor] | None = None
        for weight in weights:
            _release(weight)

    def _check(self, ours: torch.Tensor, wanted: torch.Tensor, scale: torch.Tensor) -> None:
        if wanted.isfinite().all() and not (ours - wanted).norm() <= self._tolerance * scale:
            raise WrongProduct("a packed matrix differs from PyTorch's")

    def product(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._last and self._last[0] is inputs:  # another of the joined layers
            return self._last[1]
        flat = inputs.reshape(-1, inputs.shape[-1])
        out = torch.from_numpy(self.matrix(flat.numpy()))
        if len(flat) and not self._is_checked:
            self._is_checked, sample = True, self._sample
            self._check(out[:, self._sampled], flat @ sample.T, flat.norm() * sample.norm())
        out = out.view(*inputs.shape[:-1], out.shape[1])
        self._last = (inputs, out) if self._is_shared else None
        return out

    def check_rows(self) -> None:
        self._check(self.matrix.weight_rows(self._sampled), self._sample, 8 * self._sample.norm())


class Weight:
    """Acts as a float32 matrix, or a stack of them. Any use but a product unpacks it for good."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, stored: torch.Tensor, packing: Packing) -> None:
        self.shape, self.ndim, self._packing = stored.shape, stored.ndim, packing
        self._stored: torch.Tensor | None = stored if stored.ndim == 2 else None
        self._plain: torch.Tensor | None = None
        self._packed: _Checked | None = None
        self._columns, self._is_transposed, self._has_given_rows = slice(0), False, False
        self._parts = [Weight(part, packing) for part in stored] if stored.ndim == 3 else []
        self._siblings: list[Weight] = []
        for part in self._parts:
            part._siblings = self._parts

    def _is_packed(self, is_transposed: bool) -> bool:
        """Packs the matrix on its first use, and tells whether the packed form suits this use.

        A layer's experts are all packed together, so that none is packed in the middle of a job.
        """
        if self._stored is not None:
            for weight in self._siblings or [self]:
                if weight._stored is not None:
                    pack_together([weight], is_transposed)
        return self._plain is None and self.ndim == 2 and self._is_transposed == is_transposed

    def _unpacked(self) -> torch.Tensor:
        if self._plain is None:
            if self._parts:
                self._plain = torch.stack([part._unpacked() for part in self._parts])
                self._parts = []
            elif self._stored is not None:
                self._plain, self._stored = self._stored.to(self.dtype, copy=True), None
            else:
                assert self._packed
                rows = self._packed.matrix.weight_rows(np.r_[self._columns])
                self._plain = rows.T if self._is_transposed else rows
        return self._plain

    def _times(self, inputs: torch.Tensor, is_transposed: bool) -> torch.Tensor:
        if not self._is_packed(is_transposed):
            return inputs @ (self._unpacked() if is_transposed else self._unpacked().mT)
        assert self._packed
        out = self._packed.product(inputs)
        return out if len(self._packed.starts) == 2 else out[..., self._columns].contiguous()

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        if not self._is_packed(False):
            return self._unpacked()[ids]
        assert self._packed
        if not self._has_given_rows:
            self._has_given_rows = True
            self._packed.check_rows()
        if ids.numel() and int(ids.max()) >= self.shape[0]:
            raise IndexError("index out of range in an embedding")
        rows = self._packed.matrix.weight_rows(ids.flatten().numpy() + self._columns.start)
        return rows.view(*ids.shape, self.shape[1])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        product, at = _PRODUCTS.get(function, (None, 0))
        if product and len(arguments) > at and isinstance(arguments[at], cls):
            return product(*arguments, **options or {})
        arguments, options = tree_map_only(cls, cls._unpacked, (arguments, options or {}))
        return function(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._unpacked(), name)

    def __getitem__(self, index: Any) -> Any:
        is_one = isinstance(index, int) or getattr(index, "ndim", None) == 0
        return self._parts[index] if self._parts and is_one else self._unpacked()[index]

    def __matmul__(self, other: torch.Tensor) -> torch.Tensor:
        if self.ndim == 2 and other.ndim >= 2:
            return self._times(other.mT, False).mT
        return self._unpacked() @ other

    def __len__(self) -> int:
        return self.shape[0]

    def is_floating_point(self) -> bool:
        return True

    def to(self, *arguments: Any, **options: Any) -> Any:
        stays = torch.empty(0).to(*arguments, **options).dtype == self.dtype
        return self if stays else self._unpacked().to(*arguments, **options)

    type = to

    def float(self) -> Weight:
        return self


def pack_together(weights: list[Weight], is_transposed: bool = False) -> PackedMatrix:
    """Packs weights that read the same input as one matrix, with their outputs side by side."""
    stored = [w._stored.T if is_transposed else w._stored for w in weights if w._stored is not None]
    packed = _Checked(stored, weights[0]._packing)
    for weight, start, end in zip(weights, packed.starts, packed.starts[1:], strict=False):
        weight._stored, weight._packed = None, packed
        weight._columns, weight._is_transposed = slice(start, end), is_transposed
    return packed.matrix


def _linear(inputs: torch.Tensor, weight: Weight, bias: torch.Tensor | None = None) -> torch.Tensor:
    out = weight._times(inputs, False)
    return out if bias is None else out.add_(bias)


def _matmul(inputs: torch.Tensor, weight: Weight) -> torch.Tensor:
    if weight._parts and inputs.ndim == 3 and len(inputs) == len(weight):
        return torch.stack(list(map(_matmul, inputs, weight._parts, strict=True)))
    return weight._times(inputs, True)


# By function: its stand-in, and which argument is the weight.
_PRODUCTS: dict[Any, tuple[Callable[..., torch.Tensor], int]] = {
    functional.linear: (_linear, 1),
    functional.embedding: (lambda ids, weight, **_: weight._rows(ids), 1),
    torch.addmm: (lambda bias, inputs, weight: _matmul(inputs, weight).add_(bias), 2),
    **dict.fromkeys(
        (torch.bmm, torch.mm, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__),
        (_matmul, 1),
    ),
}


def _is_matrix(module: nn.Module, parameter: torch.Tensor) -> bool:
    if parameter.ndim == 3:  # experts
        return not isinstance(module, nn.Conv1d) and min(parameter.shape) > 1
    return parameter.ndim == 2 and isinstance(module, nn.Linear | nn.Embedding | Conv1D)


def stand_in(model: Any, bits: int) -> None:
    """Puts a Weight in the place of each of the model's matrices, and widens the rest."""
    packing, routers = Packing(bits), Packing()
    model.config._experts_implementation = "eager"  # the one that multiplies expert by expert
    weights: dict[Any, Weight] = {}  # tied parameters get the same one
    for path, module in model.named_modules():
        is_router = path.endswith((".gate", ".router"))  # its rounding would change the experts
        parameters: dict[str, Any] = module._parameters
        for name, parameter in parameters.items():
            if parameter is None or not parameter.is_floating_point():
                continue
            if _is_matrix(module, parameter):
                key = parameter.data_ptr(), parameter.shape
                if key not in weights:
                    weights[key] = Weight(parameter.data, routers if is_router else packing)
                parameters[name] = weights[key]
            else:  # a copy, since the checkpoint's file may change
                parameter.data = parameter.data.to(torch.float32, copy=True)
