"""Which of transformers' classes runs a model as a text decoder."""

import json
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from specfed_mpi.errors import InputError
from specfed_mpi.models.checkpoints import quantised
from specfed_mpi.models.checkpoints.files import ModelFiles

_TEXT_TYPES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_IMAGE_TYPES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def auto_class(config: Any) -> Any:
    """A model that also reads images decodes text when it is given none."""
    return AutoModelForCausalLM if config.model_type in _TEXT_TYPES else AutoModelForImageTextToText


def read_config(model: str, files: ModelFiles) -> Any:
    """Refuses what the configuration alone rules out."""
    if files.gguf:
        quantised.require_gguf(model)
    else:
        stated = json.loads((files.folder / "config.json").read_bytes()).get("model_type")
        if stated not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{model} has the architecture '{stated}', which transformers "
                f"{transformers.__version__} does not know. A newer one may; "
                "specfed_mpi runs no remote code."
            )
    config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False, **files.options)
    kind = config.model_type
    if config.is_encoder_decoder or (kind not in _TEXT_TYPES and kind not in _IMAGE_TYPES):
        raise InputError(f"{model} has the architecture '{kind}', and is not a decoder-only model.")
    text = config.get_text_config(decoder=True)
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise InputError(f"{model} attends in both directions, so it cannot generate text.")
    if not files.gguf and (scheme := quantised.stated_scheme(config)):
        quantised.require_library(model, scheme)
    return config
