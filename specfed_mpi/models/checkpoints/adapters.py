"""Applies a PEFT adapter to its base model."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from specfed_mpi.errors import InputError
from specfed_mpi.models.checkpoints.checkpoint import Storage, read_headers
from specfed_mpi.models.checkpoints.files import ModelFiles, reading
from specfed_mpi.models.passes.lora import Factors, Update, Updates
from specfed_mpi.models.sharing import names_image_layers

_WHOLE_TABLE = re.compile(r"\b(embed_tokens|embed_in|embed_out|wte|lm_head)\.(?!lora)[\w.]*weight$")


@dataclass(frozen=True)
class Adapter:
    """What the names and shapes of an adapter's weights say about the model that it fits."""

    name: str
    folder: str
    size: int  # It has this many weights.
    head_size: int | None  # An adapter that adds tokens carries a resized embedding.
    reads_images: bool  # Its weights are named after the layers of the image-text class.


def read_adapter(files: ModelFiles, allow_pickle: bool) -> Adapter:
    tensors = read_headers(files.fetch_weights(allow_pickle))
    tables = (len(tensor) for name, tensor in tensors.items() if _WHOLE_TABLE.search(name))
    size, head_size = sum(map(torch.numel, tensors.values())), max(tables, default=None)
    return Adapter(files.name, str(files.folder), size, head_size, names_image_layers(tensors))


def _adapted(model: Any, adapter: Adapter) -> Any:
    from peft import PeftConfig, PeftModel

    adapted = PeftModel(model, PeftConfig.from_pretrained(adapter.folder))
    report = adapted.load_adapter(adapter.folder, "default", torch_device="cpu")
    # PEFT only warns of weights that do not fit, and then runs the base model. It also saves a
    # resized embedding a second time, under a name that it does not read.
    unexpected = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
    for kind, keys in [("missing", report.missing_keys), ("unexpected", unexpected)]:
        if keys:
            raise InputError(
                f"{adapter.folder} does not fit its base model: {kind} adapter keys {keys[:3]}."
            )
    return adapted.eval()


def _read_factors(model: Any, adapter: Adapter) -> dict[Any, Factors]:
    """Returns a plain LoRA's factors for each layer that it adapts, and leaves the model as it was.

    PEFT finds the layers, since it knows their older names and each one's rank and scale.
    """
    from peft.tuners.lora.layer import LoraLayer, ParamWrapper

    with reading(adapter.name, "weights"), warnings.catch_warnings(action="ignore"):
        adapted, factors = _adapted(model, adapter), {}
        for layer in (layer for layer in adapted.modules() if isinstance(layer, LoraLayer)):
            if isinstance(layer, ParamWrapper):
                raise InputError(f"{adapter.name} targets experts, and has no weights for them.")
            parts: tuple[Any, Any] = layer.lora_A["default"], layer.lora_B["default"]
            down, up = (part.weight.detach() for part in parts)
            if not (down.isfinite().all() and up.isfinite().all()):
                raise InputError(f"{adapter.name} has NaN or infinite weights.")
            factors[layer.get_base_layer()] = down, up.T * layer.scaling["default"]
        adapted.unload()
    return factors


def read_updates(
    model: Any, loras: list[Adapter | None], dtype: torch.dtype, device: torch.device
) -> Updates:
    """Reads plain LoRAs to run beside the model's layers. None stands for the bare model."""
    factors = [_read_factors(model, lora) if lora else {} for lora in loras]
    layers = dict.fromkeys(layer for adapter in factors for layer in adapter)
    return {
        layer: Update([adapter.pop(layer, None) for adapter in factors], dtype, device)
        for layer in layers
    }


def attach(model: Any, adapter: Adapter) -> Any:
    """Puts PEFT's layers beside the model's. Merging into quantised weights would round them."""
    return _adapted(model, adapter).get_base_model()


def merge(model: Any, adapter: Adapter, storage: Storage) -> Any:
    """Adds the adapter to a float32 model's weights, and then stores those as `storage` says."""
    head = model.get_output_embeddings()
    # Merging into a tied matrix would change the embedding and the head at once.
    head.weight = torch.nn.Parameter(head.weight.clone())
    model = _adapted(model, adapter).merge_and_unload()
    for parameter in model.parameters():  # Rotary frequencies are buffers, and stay float32.
        parameter.data = parameter.data.to(storage.dtype_of(parameter))
    return model
