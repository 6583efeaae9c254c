"""Reads a model's configuration, and chooses the class that runs it as a text decoder."""

import json
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from specfed_mpi.errors import InputError
from specfed_mpi.models.checkpoints import quantised
from specfed_mpi.models.checkpoints.files import ModelFiles
from specfed_mpi.models.checkpoints.gguf_config import read_gguf_config

_TEXT_TYPES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_IMAGE_TYPES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def auto_class(config: Any, prefers_images: bool = False) -> Any:
    """Returns the text class, unless there is only an image-text class or that one is preferred.

    An image-text model decodes text when it is given no image.
    """
    is_preferred = prefers_images and config.model_type in _IMAGE_TYPES
    is_text = config.model_type in _TEXT_TYPES and not is_preferred
    return AutoModelForCausalLM if is_text else AutoModelForImageTextToText


def read_config(model: str, files: ModelFiles) -> Any:
    """Returns the configuration, and refuses a model that the configuration alone rules out."""
    if files.gguf:
        quantised.require_gguf(model)
        config = read_gguf_config(model, files.folder / files.gguf)
    else:
        stated = json.loads((files.folder / "config.json").read_bytes()).get("model_type")
        if stated not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{model} has the architecture '{stated}', which transformers "
                f"{transformers.__version__} does not know. A newer one may; "
                "specfed_mpi runs no remote code."
            )
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    # A config.json may name hub kernels for its attention and for its experts.
    config._attn_implementation, config._experts_implementation = "eager", None
    kind = config.model_type
    if config.is_encoder_decoder or (kind not in _TEXT_TYPES and kind not in _IMAGE_TYPES):
        raise InputError(f"{model} has the architecture '{kind}', and is not a decoder-only model.")
    text = config.get_text_config(decoder=True)
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise InputError(f"{model} attends in both directions, so it cannot generate text.")
    if not files.gguf and (scheme := quantised.stated_scheme(config)):
        quantised.require_library(model, scheme)
    return config
