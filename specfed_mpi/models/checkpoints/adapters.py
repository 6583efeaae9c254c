"""Applies a PEFT adapter to its base model."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from specfed_mpi.errors import InputError
from specfed_mpi.models.checkpoints.checkpoint import Storage, read_headers
from specfed_mpi.models.checkpoints.files import ModelFiles

_WHOLE_TABLE = re.compile(r"\b(embed_tokens|embed_in|embed_out|wte|lm_head)\.(?!lora)[\w.]*weight$")
_PART_OF_IMAGE_MODEL = re.compile(r"\.(language_model|visual|vision_model|vision_tower)\.")


@dataclass(frozen=True)
class Adapter:
    """What the names and shapes of an adapter's weights say about the model that it fits."""

    folder: str
    head_size: int | None  # An adapter that adds tokens carries a resized embedding.
    reads_images: bool  # Its weights are named after the layers of the image-text class.


def read_adapter(files: ModelFiles, allow_pickle: bool) -> Adapter:
    tensors = read_headers(files.fetch_weights(allow_pickle))
    tables = (len(tensor) for name, tensor in tensors.items() if _WHOLE_TABLE.search(name))
    reads_images = any(map(_PART_OF_IMAGE_MODEL.search, tensors))
    return Adapter(str(files.folder), max(tables, default=None), reads_images)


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
