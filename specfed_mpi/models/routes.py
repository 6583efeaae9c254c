"""The ways from a loaded transformers model to a forward pass over the paged cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from specfed_mpi.models import llama
from specfed_mpi.models.attention import Pages, TorchPages
from specfed_mpi.models.batch import Batch, Inputs
from specfed_mpi.models.cpu import tile
from specfed_mpi.models.cpu.kernels import CpuKernels
from specfed_mpi.models.cpu.matmul import Packing
from specfed_mpi.models.cpu.modules import pack_model
from specfed_mpi.models.cpu.pages import CpuPages
from specfed_mpi.models.gpu.kernels import TorchKernels

Forward = Callable[[Batch], torch.Tensor]

# A pass's most rows. Few keep the activations in a processor's cache; a GPU needs many to be full.
CPU_ROWS, GPU_ROWS = 192, 2048


def choose_route(device: torch.device, dtype: str, gpu_mode: str) -> str:
    """`packed`, which is the CPU kernels, or one of the GPU modes; `plain` runs anywhere."""
    if device.type == "cuda":
        return "plain" if gpu_mode == "auto" else gpu_mode
    # torch reaches the matrix units of a processor with AMX, and the packed kernel does not.
    packs_bfloat16 = tile.CAN_MULTIPLY_PAIRS and "+amx-bf16" not in tile.FEATURES
    is_packed = dtype in ("auto", "float32") or (dtype == "bfloat16" and packs_bfloat16)
    return "packed" if is_packed else "plain"


def _through_transformers(
    model: Any, pages: Pages, on_layer: Callable[[], None], inputs: Inputs
) -> torch.Tensor:
    logits: torch.Tensor = model(
        input_ids=inputs.tokens[None],
        position_ids=inputs.positions[None],
        logits_to_keep=inputs.wanted,
        use_cache=False,
        pages=pages,
        on_layer=on_layer,
    ).logits
    return logits[0]


def _over(pages: Pages, layers: Callable[[Inputs], torch.Tensor]) -> Forward:
    return lambda batch: layers(pages.begin(batch))


@dataclass(frozen=True)
class Routes:
    """Each method takes over the model's weights."""

    model: Any
    cache_shape: tuple[int, int, int]
    blocks: int
    on_layer: Callable[[], None]

    def _own_layers(self, pages: Pages, device: torch.device) -> Forward:
        model = self.model.to(device)
        return _over(pages, partial(_through_transformers, model, pages, self.on_layer))

    def packed(self, packing: Packing) -> Forward:
        pages = CpuPages(self.cache_shape, self.blocks)
        if llama.fits(self.model.config):
            kernels = CpuKernels(pages, packing)
            return _over(pages, llama.LlamaForward(self.model, kernels, self.on_layer))
        pack_model(self.model, packing)
        return self._own_layers(pages, torch.device("cpu"))

    def plain(self, device: torch.device, dtype: torch.dtype) -> Forward:
        return self._own_layers(TorchPages(self.cache_shape, self.blocks, device, dtype), device)

    def fused(self, device: torch.device, dtype: torch.dtype, with_graphs: bool) -> Forward:
        # Triton comes only with PyTorch's CUDA build.
        from specfed_mpi.models.gpu.graphs import GraphedForward
        from specfed_mpi.models.gpu.pages import FusedPages

        pages = FusedPages(self.cache_shape, self.blocks, device, dtype, GPU_ROWS)
        if not llama.fits(self.model.config):
            return self._own_layers(pages, device)
        layers = llama.LlamaForward(self.model, TorchKernels(pages, device), self.on_layer)
        return GraphedForward(layers, pages) if with_graphs else _over(pages, layers)
