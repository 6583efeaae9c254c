"""Checkpoints that are stored in fewer bits. transformers and the format's library read them."""

from contextlib import suppress
from typing import Any

from transformers import GgufConfig
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.utils.import_utils import is_gguf_available

from specfed_mpi.errors import InputError, cause_of
from specfed_mpi.models.checkpoints.files import ModelFiles

_PACKAGES = {
    "awq": "gptqmodel",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "gptq": "gptqmodel optimum",
    "hqq": "hqq",
    "quanto": "optimum-quanto",
    "torchao": "torchao",
}


def stated_scheme(config: Any) -> dict[str, Any] | None:
    holders = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(c, "quantization_config", None) for c in holders)), None)


def require_gguf(model: str) -> None:
    if not is_gguf_available():
        raise InputError(f"{model} is a GGUF file, which needs a library: pip install gguf")


def require_library(model: str, scheme: dict[str, Any]) -> None:
    """Before the download. transformers would read an unknown format's bits as plain weights."""
    method = scheme.get("quant_method", "bitsandbytes")
    if not AutoHfQuantizer.supports_quant_method(scheme):
        raise InputError(f"{model} is quantised with '{method}', which transformers cannot read.")
    try:
        # Any other complaint may depend on the device, and comes again as the weights are read.
        with suppress(RuntimeError, ValueError):
            quantizer = AutoHfQuantizer.from_config(scheme, pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
    except ImportError as error:
        remedy = f"pip install {_PACKAGES[method]}" if method in _PACKAGES else cause_of(error)
        raise InputError(
            f"{model} is quantised with {method}, which needs a library: {remedy}"
        ) from None


def rounds_only_weights(scheme: dict[str, Any]) -> bool:
    return scheme.get("quant_method") == "compressed-tensors" and not _rounds_activations(scheme)


def _rounds_activations(scheme: dict[str, Any]) -> bool:
    groups = (scheme.get("config_groups") or {}).values()
    return bool(scheme.get("kv_cache_scheme") or scheme.get("transform_config")) or any(
        not isinstance(group, dict)
        or group.get("input_activations")
        or group.get("output_activations")
        for group in groups
    )


def is_expanded(scheme: dict[str, Any], is_gpu: bool) -> bool:
    """Whether transformers holds its weights in the arithmetic's type, and not as stored."""
    method = scheme.get("quant_method")
    return method == "compressed-tensors" or (method in ("fp8", "mxfp4") and not is_gpu)


def reading_options(files: ModelFiles, config: Any) -> dict[str, Any]:
    """Where only the weights are rounded, expanding them at once opens the fast routes.

    It may change `config`.
    """
    if files.gguf:  # otherwise transformers would fetch a kernel from the hub
        return {"gguf_file": files.gguf, "quantization_config": GgufConfig(dequantize=True)}
    scheme = stated_scheme(config) or {}
    if rounds_only_weights(scheme):
        scheme["dequantize"] = True
    return {}


def has_quantised_layers(model: Any) -> bool:
    quantizer = getattr(model, "hf_quantizer", None)
    return bool(quantizer and not getattr(quantizer.quantization_config, "dequantize", False))
