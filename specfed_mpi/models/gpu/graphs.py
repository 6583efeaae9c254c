"""Short passes as CUDA graphs: one launch in place of a dozen for each layer."""

from collections.abc import Callable
from functools import partial

import torch

from specfed_mpi.models.gpu.pages import FusedPages
from specfed_mpi.models.passes.batch import Batch
from specfed_mpi.models.passes.llama import LlamaForward

# A pass is padded to one of these numbers of rows, which is nearly free while reading the weights
# sets the time. Past the last size, the GPU takes longer over a pass than Python does.
SIZES = (1, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512)

Pass = Callable[[], torch.Tensor]


class GraphCapturer:
    """Records graphs that share their memory, so any replay overwrites the last one's result."""

    def __init__(self) -> None:
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, run: Pass) -> Pass:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()  # kernels cannot be compiled or loaded during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, self._stream):
            result = run()

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay


class GraphedForward:
    @torch.inference_mode()
    def __init__(self, llama: LlamaForward, pages: FusedPages, most_rows: int) -> None:
        self._llama, self._pages = llama, pages
        self.cache_bytes = llama.cache_bytes
        recorder, example = GraphCapturer(), Batch([0], [0], [(0, 1, 0)], [[0]])
        self._replays = {  # the largest first, so that the others fit in its memory
            rows: recorder.record(partial(llama.body, pages.begin(example, rows)))
            for rows in reversed(SIZES)
            if rows <= most_rows
        }

    def __call__(self, batch: Batch) -> torch.Tensor:
        rows = min((rows for rows in self._replays if rows >= len(batch.tokens)), default=0)
        if not rows:
            return self._llama(batch)
        self._pages.begin(batch, rows)
        return self._llama.logits(self._replays[rows]()[: len(batch.wanted)])
