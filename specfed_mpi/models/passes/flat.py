"""The paged route: transformers' own layers on a batch's flat rows, with our attention.

A short probe cannot see a window or a chunk, so the first pass surveys what each call for
attention asks, and gives up on anything that it does not know.
"""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from specfed_mpi.models.passes import recurrent
from specfed_mpi.models.passes.attention import UNLIMITED, Layer, Pages, first_visible
from specfed_mpi.models.passes.batch import Batch
from specfed_mpi.models.passes.forward import CacheBytes, NoLayers, Transformer, Unfit
from specfed_mpi.models.passes.lora import RowAdapters
from specfed_mpi.models.passes.state_pool import StatePool

_ATTENTION_NAME = "specfed_paged"
_KNOWN_TENSORS = ("logits_to_keep", "position_ids", "s_aux")
_CURRENT: ContextVar[FlatForward] = ContextVar("flat_forward")


@dataclass(frozen=True)
class _Mask:
    """Describes an attention mask. The model is given this in place of a tensor."""

    sees: Callable[..., torch.Tensor]
    size: int | None

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> None:
        raise Unfit("it has attention code of its own")

    def limits(self, device: torch.device) -> tuple[int, int]:
        """Finds the window and chunk that give this mask, both near its edges and far away."""
        size = self.size or 1
        edges = np.array([0, size, 2 * size, 3 * size, *(2**n for n in range(21))])
        keys = np.unique((edges[:, None] + np.arange(-2, 3)).clip(0))
        queries = keys[:, None]
        zero, *indices = (torch.tensor(part, device=device) for part in (0, queries, keys))
        seen = self.sees(zero, zero, *indices).cpu().numpy()
        for limits in ((UNLIMITED, UNLIMITED), (size, UNLIMITED), (UNLIMITED, size)):
            if (seen == (keys <= queries) & (keys >= first_visible(queries, *limits))).all():
                return limits
        raise Unfit("its attention mask is not causal, a window or a chunk")


def _describe_mask(mask_function: Any, local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size)


def _attention(module: Any, *arguments: Any, **options: Any) -> tuple[torch.Tensor, None]:
    return _CURRENT.get().attend(module, *arguments, **options), None


AttentionMaskInterface.register(_ATTENTION_NAME, _describe_mask)
AttentionInterface.register(_ATTENTION_NAME, _attention)


class _NoCache(Cache):
    """Stands in for transformers' cache, and holds nothing, since our pages do."""

    def __init__(self, positions: torch.Tensor) -> None:
        super().__init__(layers=NoLayers())
        self._positions = positions

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Models add this to a row's number to find its position."""
        return self._positions - torch.arange(len(self._positions), device=self._positions.device)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0

    def get_recurrent_state(self, *arguments: Any, **options: Any) -> None:
        return None

    def get_recurrent_states_to_keep(self, *arguments: Any, **options: Any) -> int:
        return 0

    def update_recurrent_state(self, recurrent_states: Any, *args: Any, **kwargs: Any) -> Any:
        if recurrent_states is not None and recurrent_states.numel():
            raise Unfit("it has a recurrence of its own")


class FlatForward:
    def __init__(self, transformer: Transformer, pages: Pages, uses_kernels: bool) -> None:
        self._transformer, self._pages, self._uses_kernels = transformer, pages, uses_kernels
        self._calls: list[tuple[Any, Layer]] = []  # in their order
        self._is_surveyed, self._state_bytes = False, 0
        self._states = StatePool()

    def cache_bytes(self) -> CacheBytes:
        return CacheBytes(self._pages.token_bytes, self._state_bytes + self._states.state_bytes)

    def __call__(self, batch: Batch) -> torch.Tensor:
        self._called = 0
        self._surveyed: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._limits: dict[_Mask, tuple[int, int]] = {}
        logits = copy_context().run(self._run, batch)
        if self._called != len(self._calls):
            raise Unfit("the layers that it runs depend on the text")
        if batch.pieces and not self._is_surveyed:  # the CPU kernel's states are not in the pool
            self._state_bytes = sum(part.nbytes for part in batch.pieces[0].after.layers.values())
        self._is_surveyed, self._surveyed = True, []
        return logits

    def _run(self, batch: Batch) -> torch.Tensor:
        tokens, positions, wanted, adapters = self._pages.begin(batch)
        adapters = adapters if len(set(batch.adapters)) > 1 else adapters[:1]
        _CURRENT.set(self)
        with recurrent.MIXERS.active(
            recurrent.Recurrences(batch.pieces, self._states, tokens.device, self._uses_kernels)
        ):
            logits, _ = self._transformer(
                *(tokens[None], wanted, positions[None], _ATTENTION_NAME),
                adapters=RowAdapters(adapters, self._uses_kernels),
                attention_mask=torch.ones_like(tokens[None]),
                cache=_NoCache(positions),
                use_cache=True,
            )
        return logits[0]

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
    ) -> torch.Tensor:
        """Takes tensors [1, heads, rows, width], and returns [1, rows, heads, value width]."""
        if not self._is_surveyed:
            self._calls.append((module, self._survey(query, key, value, attention_mask, options)))
        expected, layer = self._calls[min(self._called, len(self._calls) - 1)]
        if module is not expected:
            raise Unfit("the layers that it runs depend on the text")
        self._called += 1
        parts = (query, key, value) if layer.writes else (query,)
        states = torch.cat([part[0].transpose(0, 1).flatten(1) for part in parts], dim=1)
        return self._pages.attend(layer, states.to(value.dtype))[None]

    def _survey(
        self, query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]
    ) -> Layer:
        if not isinstance(mask, _Mask):
            raise Unfit("it makes its own attention mask")
        for name, option in options.items():
            if isinstance(option, torch.Tensor) and name not in _KNOWN_TENSORS:
                raise Unfit(f"its attention takes {name}")
        if len(query) != 1 or query.shape[2] != key.shape[2] or key.shape[1] != value.shape[1]:
            raise Unfit("its keys and values are not one for each token")
        if mask not in self._limits:
            self._limits[mask] = mask.limits(query.device)
        self._surveyed.append((key, value))
        store = next(n for n, (k, v) in enumerate(self._surveyed) if k is key and v is value)
        sinks, scaling = options.get("s_aux"), options.get("scaling")
        return Layer(
            *(store, query.shape[1], key.shape[1], key.shape[3], value.shape[3]),
            scaling=float(key.shape[3] ** -0.5 if scaling is None else scaling),
            window=self._limits[mask][0],
            chunk=self._limits[mask][1],
            softcap=float(options.get("softcap") or 0),
            sinks=None if sinks is None else sinks.detach().float().flatten(),
            writes=store == len(self._calls),
        )
