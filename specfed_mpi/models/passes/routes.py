"""The ways through a loaded model, the fastest first, and the choice of the first that is right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from specfed_mpi.errors import Abandoned, JobEnd, cause_of
from specfed_mpi.models.checkpoints.files import is_out_of_memory
from specfed_mpi.models.cpu.kernels import CpuKernels
from specfed_mpi.models.cpu.pages import CpuPages
from specfed_mpi.models.cpu.weights import WrongProduct
from specfed_mpi.models.gpu.kernels import GpuKernels
from specfed_mpi.models.passes import llama, recurrent
from specfed_mpi.models.passes.attention import Pages, TorchPages
from specfed_mpi.models.passes.flat import FlatForward
from specfed_mpi.models.passes.forward import CacheBytes, Forward, Transformer, Unfit
from specfed_mpi.models.passes.general import OwnCacheForward, PaddedForward, UncachedForward
from specfed_mpi.models.passes.lora import MixedRows
from specfed_mpi.models.passes.proof import PROBE_BLOCKS, PROBE_ROWS, Proof

# A pass's most rows. Few keep the activations in a processor's cache; a GPU needs many to be full.
CPU_ROWS, GPU_ROWS = 192, 2048
_ANY_STATES = 2**30


class Route(NamedTuple):
    name: str
    build: Callable[[int, int], Forward]  # from the cache's blocks and a pass's most rows
    most_states: int = 0


@dataclass(frozen=True)
class Routes:
    """Lists the routes that may suit a model, the fastest first. They share its weights."""

    transformer: Transformer
    mode: str  # `packed`, which is the CPU kernels, or one of the GPU modes; `plain` runs anywhere
    context: int
    is_quantised: bool  # its layers are a quantisation library's
    on_layer: Callable[[], None]
    arithmetic: str

    @cached_property
    def _llama(self) -> llama.LlamaWeights:
        kernels = CpuKernels() if self.mode == "packed" else GpuKernels()
        return llama.LlamaWeights(self.transformer.model, kernels, self.transformer.updates)

    def _fast_pages(self, blocks: int, rows: int) -> Any:
        if self.mode == "packed":
            return CpuPages(blocks, self.arithmetic)
        # Triton comes only with PyTorch's CUDA build.
        from specfed_mpi.models.gpu.pages import FusedPages

        return FusedPages(blocks, self.transformer.device, rows)

    def _graphs(self, blocks: int, rows: int) -> Forward:
        from specfed_mpi.models.gpu.graphs import GraphedForward

        pages = self._fast_pages(blocks, rows)
        return GraphedForward(llama.LlamaForward(self._llama, pages, self.on_layer), pages, rows)

    def _short(self, blocks: int, rows: int) -> Forward:
        return llama.LlamaForward(self._llama, self._fast_pages(blocks, rows), self.on_layer)

    def _paged(self, is_plain: bool, blocks: int, rows: int) -> Forward:
        device = self.transformer.device
        pages: Pages = TorchPages(blocks, device) if is_plain else self._fast_pages(blocks, rows)
        return FlatForward(self.transformer, pages, self.mode == "packed" and not is_plain)

    def __iter__(self) -> Iterator[Route]:
        transformer = self.transformer
        mixers = recurrent.MIXERS.install(transformer.model)
        states = _ANY_STATES if mixers else 0
        if self.mode != "plain":
            if llama.fits(transformer.model.config) and not self.is_quantised:
                if self.mode == "graphs":
                    yield Route("graphs", self._graphs)
                yield Route("short", self._short)
            yield Route("paged", partial(self._paged, False), states)
        yield Route("plain", partial(self._paged, True), states)
        yield Route("padded", lambda blocks, _: PaddedForward(transformer, blocks, self.context))
        yield Route("unpadded", lambda blocks, _: PaddedForward(transformer, blocks, 0))
        # Every state that these keep costs a call, so they keep the fewest.
        if recurrent.FORGETFUL not in mixers:
            yield Route("own cache", lambda *_: OwnCacheForward(transformer, is_stepwise=False), 1)
        yield Route("stepwise", lambda *_: OwnCacheForward(transformer, is_stepwise=True), 1)
        yield Route("uncached", lambda blocks, _: UncachedForward(transformer, blocks))


def first_proved(
    routes: Routes, proof: Proof, failures: dict[str, str]
) -> tuple[Route, CacheBytes] | None:
    """Returns the first route that passes the check, and adds to `failures` why others did not."""
    for route in routes:
        try:
            forward = route.build(PROBE_BLOCKS, PROBE_ROWS)
            proof.check(forward, route.most_states, routes.context)
            return route, forward.cache_bytes()
        except Abandoned, JobEnd, WrongProduct:
            raise
        except Exception as error:  # a model's code may fail in any way on what it does not expect
            reason = str(error) if isinstance(error, Unfit | MixedRows) else cause_of(error)
            if is_out_of_memory(error):
                raise JobEnd(
                    f"The model ran out of memory on {routes.transformer.device} in its first "
                    f"passes. Free some memory, or use a smaller model or --dtype. {reason}"
                ) from None
            failures[route.name] = reason[:200]
    return None
