"""Has transformers read a model's weights, and applies an adapter to them."""

import copy
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import core_model_loading, modeling_gguf_pytorch_utils, modeling_utils

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.models.checkpoints import adapters, gguf_config, quantised
from specfed_mpi.models.checkpoints.architecture import auto_class
from specfed_mpi.models.checkpoints.checkpoint import Checkpoint, Storage
from specfed_mpi.models.checkpoints.files import ModelFiles, reading

# The changes that `_reading_into` makes to transformers are seen by every thread.
_ONE_READER = threading.Lock()


@contextmanager
def _reading_into(storage: Storage) -> Iterator[None]:
    """Adjusts how transformers reads weights, for as long as the block runs."""
    thread = threading.get_ident()

    def narrow(module: Any, name: str, parameter: Any) -> None:
        is_ours = parameter is not None and parameter.is_meta and thread == threading.get_ident()
        if is_ours and storage.narrow_dtype and parameter.dtype == storage.dtype:
            parameter.data = parameter.data.to(storage.dtype_of(parameter))

    with (
        _ONE_READER,
        # transformers reads each weight in the type that its empty parameter has.
        register_module_parameter_registration_hook(narrow),
        # It would put all weights in one piece of GPU memory, from which the layers that a route
        # joins could never be given back.
        patch.object(modeling_utils, "caching_allocator_warmup"),
        # It would hide why a weight could not be expanded, even if memory ran out.
        patch.object(core_model_loading, "log_conversion_errors", lambda *_, **__: nullcontext()),
        patch.object(
            modeling_gguf_pytorch_utils, "get_gguf_hf_weights_map", gguf_config.names_of_weights
        ),
    ):
        yield


def read_model(
    card: Card,
    config: Any,
    files: ModelFiles,
    adapter: adapters.Adapter | None,
    checkpoint: Checkpoint,
    storage: Storage,
    device: torch.device,
    reads_images: bool,
) -> Any:
    config, base = copy.deepcopy(config), files.root
    merges = adapter is not None and not quantised.keeps_quantised_layers(config)
    # An adapter is merged in float32, on the host, since 16 bits would round most of it away. Other
    # weights go straight to their device, so that a GPU's host never holds them all.
    first_storage, first_device = (Storage(torch.float32), "cpu") if merges else (storage, device)
    options = quantised.reading_options(base, config)
    model_class = auto_class(config, reads_images)
    with reading(card.name, "weights"), warnings.catch_warnings(action="ignore"):
        with _reading_into(first_storage):
            model, report = model_class.from_pretrained(
                base.folder,
                config=config,
                dtype=first_storage.dtype,
                # Without a map, bitsandbytes takes a GPU even for a CPU rank.
                device_map={"": first_device},
                attn_implementation="eager",
                use_kernels=False,
                use_safetensors=None if base.gguf else not checkpoint.is_pickled,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are refused below, by name.
                **options,
            )
        unexpected = report["unexpected_keys"]
        if base.gguf:
            gguf_config.refuse_unread_tensors(card.name, base.folder / base.gguf, model, unexpected)
        quantised.refuse_unread_scales(card.name, model, unexpected)
        if mismatched := sorted(report["mismatched_keys"]):
            key, stored, expected = mismatched[0]
            raise InputError(
                f"{card.name} has {key} in the shape {list(stored)}, and its configuration needs "
                f"{list(expected)}."
            )
        if missing := sorted(report["missing_keys"]):  # transformers fills these at random.
            raise InputError(
                f"The checkpoint of {card.name} lacks {missing[0]} ({len(missing)} "
                "weights are missing). Save it again as a causal language model."
            )
        if adapter:
            if card.head_size != len(model.get_input_embeddings().weight):
                model.resize_token_embeddings(card.head_size, mean_resizing=False)
            if merges:
                model = adapters.merge(model, adapter, storage).to(device)
            else:
                model = adapters.attach(model, adapter)
    return model.eval().requires_grad_(False)


def distinct_weights(model: Any) -> list[torch.Tensor]:
    """Returns the tensors that a loaded model holds, with scales, and with tied ones once."""
    tensors = filter(torch.is_tensor, model.state_dict(keep_vars=True).values())
    return list({id(tensor): tensor for tensor in tensors}.values())
