"""What every route through a model provides, and how it calls transformers."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from specfed_mpi.models.passes.batch import Batch


class Unfit(Exception):
    """A route cannot run this model rightly."""


class NoLayers(list[Any]):
    """The layers of a stand-in for transformers' cache."""

    def __getitem__(self, index: Any) -> Any:
        raise Unfit("it has a kind of cache of its own")


class CacheBytes(NamedTuple):
    token: int
    state: int = 0  # one state of all recurrent layers


class Forward(Protocol):
    def __call__(self, batch: Batch) -> torch.Tensor:
        """[wanted rows, head size]"""

    @property
    def cache_bytes(self) -> Callable[[], CacheBytes]:
        """Known after the first passes."""


class Transformer:
    """A model's own forward pass."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self._accepted = inspect.signature(model.forward).parameters.keys()
        configs = (getattr(module, "config", None) for module in model.modules())
        self._configs = list({id(config): config for config in configs if config}.values())
        self._attention = "eager"

    def __call__(
        self,
        tokens: torch.Tensor,
        columns: torch.Tensor,
        positions: torch.Tensor | None = None,
        attention: str = "eager",
        **options: Any,
    ) -> tuple[torch.Tensor, Any]:
        """tokens [sequences, length] -> logits [sequences, columns, head size], and the cache."""
        if attention != self._attention:
            self._attention = attention
            for config in self._configs:
                config._attn_implementation = attention
        if positions is not None and "position_ids" in self._accepted:
            options["position_ids"] = positions
        if picks := "logits_to_keep" in self._accepted:
            options["logits_to_keep"] = columns
        cache_name = "state" if "state" in self._accepted else "cache"
        if "cache" in options:
            options[cache_name] = options.pop("cache")
        output = self.model(input_ids=tokens, **options)
        return output.logits if picks else output.logits[:, columns], output.get(cache_name)
