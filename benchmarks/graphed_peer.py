"""transformers at its fastest on a GPU: a static cache, compiled small steps and CUDA graphs."""

from functools import cache

import torch
from transformers import StaticCache
from transformers.models.llama import modeling_llama as llama

LONGEST_GRAPH = 8  # tokens; a model that was not drawn for a while has several to read


@cache
def compile_small_steps():
    """All layers share these functions, so this takes seconds where a whole model takes minutes."""
    torch._dynamo.config.recompile_limit = 64
    llama.LlamaRMSNorm.forward = torch.compile(llama.LlamaRMSNorm.forward)
    llama.LlamaMLP.forward = torch.compile(llama.LlamaMLP.forward)
    llama.apply_rotary_pos_emb = torch.compile(llama.apply_rotary_pos_emb)


class GraphedModel:
    """Has the interface of `peers.TransformersModel`. Finished rows keep their places."""

    def __init__(self, model, sequences, length):
        compile_small_steps()
        self._model, self._graphs = model, {}
        self._cache = StaticCache(config=model.config, max_cache_len=length)
        self._tokens, self._mask = torch.zeros(2, sequences, length, dtype=int, device="cuda")
        self._read_on_device = torch.zeros((), dtype=int, device="cuda")

    def start(self):
        self._cache.reset()
        self._mask.fill_(1)
        self._read_on_device.zero_()
        self._read, self._rows = 0, None

    def _step(self, count):
        columns = self._read_on_device + torch.arange(count, device="cuda")
        is_earlier = torch.arange(self._mask.shape[1], device="cuda") <= columns[:, None]
        output = self._model(
            input_ids=self._tokens[:, columns],
            attention_mask=self._mask.bool()[:, None, None] & is_earlier,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, columns],
            cache=self._cache,
            logits_to_keep=1,
        )
        self._read_on_device += count
        return output.logits[:, -1].float().softmax(-1)

    def probabilities(self, tokens, mask):
        rows = slice(len(tokens)) if self._rows is None else self._rows
        count, self._read = tokens.shape[1] - self._read, tokens.shape[1]
        self._tokens[rows, : self._read], self._mask[rows, : self._read] = tokens, mask
        if count in self._graphs:
            graph, result = self._graphs[count]
            graph.replay()
            return result[rows]
        result = self._step(count)
        if count <= LONGEST_GRAPH:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._graphs[count] = graph, self._step(count)
        return result[rows]

    def keep(self, rows):
        self._rows = rows if self._rows is None else self._rows[rows]
