"""Has transformers read a model, and merges an adapter into it."""

import copy
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils

from specfed_mpi.errors import InputError
from specfed_mpi.models.card import Card
from specfed_mpi.models.checkpoints import quantised
from specfed_mpi.models.checkpoints.architecture import auto_class
from specfed_mpi.models.checkpoints.checkpoint import Checkpoint, Storage
from specfed_mpi.models.checkpoints.files import ModelFiles, reading


@contextmanager
def _storing(storage: Storage) -> Iterator[None]:
    """transformers reads each weight in the type that its empty parameter has."""
    thread = threading.get_ident()

    def narrow(module: Any, name: str, parameter: Any) -> None:
        is_ours = parameter is not None and parameter.is_meta and thread == threading.get_ident()
        if is_ours and storage.narrow_dtype and parameter.dtype == storage.dtype:
            parameter.data = parameter.data.to(storage.dtype_of(parameter))

    with register_module_parameter_registration_hook(narrow):
        yield


def read_model(
    card: Card,
    config: Any,
    files: ModelFiles,
    checkpoint: Checkpoint,
    storage: Storage,
    device: torch.device,
) -> Any:
    config = copy.deepcopy(config)
    options = quantised.reading_options(files.root, config)
    if device.type != "cpu" and not files.base:  # so that the host never holds all the weights
        options["device_map"] = {"": device}
    # Merging an adapter in 16 bits would round most of it away.
    first = Storage(torch.float32) if files.base else storage
    with reading(card.name, "weights"), warnings.catch_warnings(action="ignore"):
        # transformers would put all weights in one piece of GPU memory, from which the layers
        # that a route joins could never be given back.
        with _storing(first), patch.object(modeling_utils, "caching_allocator_warmup"):
            model, report = auto_class(config).from_pretrained(
                files.root.folder,
                config=config,
                dtype=first.dtype,
                attn_implementation="eager",
                use_safetensors=None if files.root.gguf else not checkpoint.is_pickled,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
        if missing := sorted(report["missing_keys"]):  # transformers fills these at random
            raise InputError(
                f"The checkpoint of {card.name} lacks {missing[0]} ({len(missing)} "
                "weights are missing). Save it again as a causal language model."
            )
        if files.base:
            if quantised.has_quantised_layers(model):
                raise InputError(f"{card.name} cannot be merged into its quantised base model.")
            if card.head_size != len(model.get_input_embeddings().weight):
                model.resize_token_embeddings(card.head_size, mean_resizing=False)
            model = _merge_adapter(model, str(files.folder), storage).to(device)
    return model.eval().requires_grad_(False)


def _merge_adapter(model: Any, folder: str, storage: Storage) -> Any:
    from peft import PeftConfig, PeftModel

    head = model.get_output_embeddings()
    # Merging into a tied matrix would change the embedding and the head at once.
    head.weight = torch.nn.Parameter(head.weight.clone())
    adapted = PeftModel(model, PeftConfig.from_pretrained(folder))
    report = adapted.load_adapter(folder, "default", torch_device="cpu")
    # PEFT only warns of weights that do not fit, and then runs the base model. It also saves a
    # resized embedding a second time, under a name that it does not read.
    unexpected = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
    for kind, keys in [("missing", report.missing_keys), ("unexpected", unexpected)]:
        if keys:
            raise InputError(
                f"{folder} does not fit its base model: {kind} adapter keys {keys[:3]}."
            )
    model = adapted.eval().merge_and_unload()
    for parameter in model.parameters():  # rotary frequencies are buffers, and stay float32
        parameter.data = parameter.data.to(storage.dtype_of(parameter))
    return model
