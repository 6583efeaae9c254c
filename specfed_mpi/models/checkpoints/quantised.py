"""Decides how transformers reads a checkpoint whose weights are stored in fewer bits."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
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
# transformers multiplies by these formats only with hub kernels. It can expand the first group.
_EXPANDED_METHODS = ("fp8", "mxfp8", "mxfp4", "metal")
_HUB_KERNEL_METHODS = ("eetq", "nvfp4")


def stated_scheme(config: Any) -> dict[str, Any] | None:
    holders = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(c, "quantization_config", None) for c in holders)), None)


def require_gguf(model: str) -> None:
    if not is_gguf_available():
        raise InputError(f"{model} is a GGUF file, which needs a library: pip install gguf")


def require_library(model: str, scheme: dict[str, Any]) -> None:
    """Refuses a format that cannot run here, before its weights are downloaded."""
    method = scheme.get("quant_method", "bitsandbytes")
    if method in _HUB_KERNEL_METHODS:
        raise InputError(
            f"{model} is quantised with {method}, which runs only with a kernel from the hub, and "
            "specfed_mpi runs no remote code. Use another checkpoint of this model."
        )
    # transformers would read an unknown format's bits as plain weights.
    if not AutoHfQuantizer.supports_quant_method(scheme):
        raise InputError(f"{model} is quantised with '{method}', which transformers cannot read.")
    if method in _EXPANDED_METHODS:  # transformers would warn of kernels that are never used.
        scheme = scheme | {"dequantize": True}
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


def _rounds_only_weights(scheme: dict[str, Any]) -> bool:
    return scheme.get("quant_method") == "compressed-tensors" and not _rounds_activations(scheme)


def _rounds_activations(scheme: dict[str, Any]) -> bool:
    groups = (scheme.get("config_groups") or {}).values()
    return bool(scheme.get("kv_cache_scheme") or scheme.get("transform_config")) or any(
        not isinstance(group, dict)
        or group.get("input_activations")
        or group.get("output_activations")
        for group in groups
    )


def keeps_quantised_layers(config: Any) -> bool:
    """Says whether the format's library runs the layers, and not PyTorch on expanded weights."""
    if not (scheme := stated_scheme(config)):
        return False
    return not (scheme.get("quant_method") in _EXPANDED_METHODS or _rounds_only_weights(scheme))


def stays_as_stored(config: Any) -> bool:
    """Says whether the weights take only as much memory as their files do.

    The layers of compressed-tensors expand their weights during the first pass.
    """
    method = (stated_scheme(config) or {}).get("quant_method")
    return keeps_quantised_layers(config) and method != "compressed-tensors"


def expands_exactly_to(config: Any, dtype: torch.dtype) -> bool:
    """Says whether expanded weights lose nothing in `dtype`, the type of the unquantised ones.

    compressed-tensors expands in that type itself. An MXFP4 value is a two-bit number times a
    power of two, which bfloat16 holds.
    """
    scheme = stated_scheme(config) or {}
    is_mxfp4 = scheme.get("quant_method") == "mxfp4"
    return _rounds_only_weights(scheme) or (is_mxfp4 and dtype == torch.bfloat16)


def reading_options(files: ModelFiles, config: Any) -> dict[str, Any]:
    """Returns options for `from_pretrained`, and marks in `config` weights that are to be expanded.

    Expanded weights need no hub kernel, and can take the fast routes.
    """
    if files.gguf:
        return {"gguf_file": files.gguf, "quantization_config": GgufConfig(dequantize=True)}
    if (scheme := stated_scheme(config)) and not keeps_quantised_layers(config):
        scheme["dequantize"] = True
    return {}


def refuse_unread_scales(name: str, model: Any, unexpected: Iterable[str]) -> None:
    """Refuses a checkpoint whose rounded weights transformers has read without their scales.

    `unexpected` names the tensors that it did not read. Some belong to layers that `model` lacks.
    """
    layers = {path for path, _ in model.named_modules()}
    for key in sorted(unexpected):
        layer, _, tensor = key.rpartition(".")
        if tensor.startswith("weight_scale") and layer in layers:
            raise InputError(
                f"{name} has the scale {key}, which transformers would leave out. "
                "Use another checkpoint of this model."
            )
