"""What every route through a model provides, and how it calls transformers."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from specfed_mpi.models.passes import lora
from specfed_mpi.models.passes.batch import Batch
from specfed_mpi.models.passes.overrides import Overrides


class Unfit(Exception):
    """A route cannot run this model rightly."""


class NoLayers(list[Any]):
    """Stands for the layers of our caches, which a model must not reach into."""

    def __getitem__(self, index: Any) -> Any:
        raise Unfit("it has a kind of cache of its own")


class CacheBytes(NamedTuple):
    token: int
    state: int = 0  # one state of all recurrent layers


class Forward(Protocol):
    def __call__(self, batch: Batch) -> torch.Tensor:
        """Runs the batch, and returns the logits [wanted rows, head size].

        A row whose activations are not finite spoils its logits and those of later positions of
        its branch. It has no effect on any other row, in this pass or a later one.
        """

    @property
    def cache_bytes(self) -> Callable[[], CacheBytes]:
        """Gives the size of a token and of a state in the cache, once a few passes have run."""


def are_finite(logits: torch.Tensor) -> bool:
    """Tells whether each row's best logit is finite. An impossible token may have -inf."""
    return bool(logits.amax(-1).isfinite().all())


def _attend_in_float32(
    original: Any,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Runs transformers' eager attention on widened inputs, since scores can overflow 16 bits."""
    mask = attention_mask
    if mask is not None and mask.is_floating_point() and mask.dtype != torch.float32:
        # A large score would outweigh float16's lowest number.
        is_hidden = mask <= torch.finfo(mask.dtype).min
        mask = mask.float().masked_fill(is_hidden, torch.finfo(torch.float32).min)
    widened = query.float(), key.float(), value.float()
    mixed, *rest = original(module, *widened, mask, *arguments, **options)
    return mixed.to(value.dtype), *rest


_WIDENING = Overrides({"eager_attention_forward": _attend_in_float32})


class Transformer:
    """Calls a model's own forward pass, with the options that its signature takes."""

    def __init__(
        self, model: Any, device: torch.device, updates: lora.Updates | None = None
    ) -> None:
        """`updates` holds the LoRA adapters that a pass's rows may choose from."""
        self.model, self.device, self.updates = model, device, updates or {}
        lora.install(self.updates)
        self._accepted = inspect.signature(model.forward).parameters.keys()
        configs = (getattr(module, "config", None) for module in model.modules())
        self._configs = list({id(config): config for config in configs if config}.values())
        self._attention = "eager"
        _WIDENING.install(model)

    def __call__(
        self,
        tokens: torch.Tensor,
        columns: torch.Tensor,
        positions: torch.Tensor | None = None,
        attention: str = "eager",
        *,
        adapters: lora.RowAdapters | int,
        **options: Any,
    ) -> tuple[torch.Tensor, Any]:
        """Returns logits [sequences, columns, head size] and the cache, for a batch of texts."""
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
        if isinstance(adapters, int):
            adapters = lora.RowAdapters(tokens.new_tensor([adapters]))
        with _WIDENING.active(), lora.active(adapters):
            output = self.model(input_ids=tokens, **options)
        return output.logits if picks else output.logits[:, columns], output.get(cache_name)
