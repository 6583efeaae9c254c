"""Builds a model's configuration from everything that its GGUF file states.

transformers reads some of a file's keys and tensors, and drops the others in silence. This module
applies those that transformers' models can express, and refuses the rest by name.
"""

import math
import re
from collections import UserDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from transformers import AutoConfig, PreTrainedConfig
from transformers import modeling_gguf_pytorch_utils as gguf_tensors
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf.gguf_config_mapping import GGUF_CONFIG_ARCHS, get_gguf_config
from transformers.integrations.gguf.reader import read_gguf_metadata
from transformers.modeling_gguf_pytorch_utils import get_gguf_hf_weights_map as _transformers_names

from specfed_mpi.errors import InputError

_EPSILONS = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_epsilon", "norm_eps")
# Each key sets whichever of its attributes the model's configuration has.
_ATTRIBUTES = {
    "attention.key_length_swa": ("head_dim",),
    "attention.layer_norm_epsilon": _EPSILONS,
    "attention.layer_norm_rms_epsilon": _EPSILONS,
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "context_length": ("n_positions",),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "feed_forward_length": ("n_inner",),
    "final_logit_softcapping": ("final_logit_softcapping",),
}
# These keys leave the logits alone, or only repeat a shape that is checked as the weights are read.
_HARMLESS_KEYS = re.compile(
    r"(vision|audio|mm)\..*|vocab_size|context_length|pooling_type|tensor_data_layout"
    r"|use_parallel_residual|(expert_)?feed_forward_length|attention\.head_count(_kv)?"
    r"|attention\.value_length(_swa)?|rope\.dimension_count_swa"
    r"|rope\.scaling\.(finetuned|original_context_length)"
)
# A key has no effect at the value given here. A key that is not listed has none at zero.
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_WINDOWED_TYPES = ("gemma2", "gemma3_text", "gemma4_text", "mistral", "phi3", "starcoder2")
_PARTLY_ROTATED_TYPES = ("minimax_m2", "nemotron", "phi3", "stablelm")
# No file states Gemma's attention scale. It differs in the 27B models, which have these depths.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}
_ROPE_FACTORS = "rope_freqs.weight"
_SHORT_FACTORS, _LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
_ROPE_TENSORS = (_ROPE_FACTORS, _SHORT_FACTORS, _LONG_FACTORS)
_NOT_TEXT_TENSORS = ("v.", "a.", "mm.")  # These belong to the encoders of images and audio.
_UNROTATED_FACTOR = 1e9  # A frequency that is divided by more than this stands for no rotation.


class _NotingReads(UserDict[str, Any]):
    """A dictionary that notes which of its keys have been read."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)


class _GgufFile:
    """A file's header. Its keys are named without their prefix, such as `llama.`."""

    def __init__(self, model: str, path: Path) -> None:
        self._model, self._path = model, path
        metadata, self.tensor_names = read_gguf_metadata(str(path))
        self.architecture = metadata["general.architecture"]
        self._prefix = f"{self.architecture}."
        self._metadata = _NotingReads(metadata)

    def get(self, key: str, default: Any = None) -> Any:
        """Returns a key's value. The caller must apply it, since it is no longer refused."""
        return self._metadata.get(self._prefix + key, default)

    def states(self, key: str) -> bool:
        return self._prefix + key in self._metadata

    def transformers_settings(self) -> dict[str, Any]:
        """Returns the configuration as transformers reads it, by the newer or the older reader."""
        if self.architecture in GGUF_CONFIG_ARCHS:
            return get_gguf_config(self._metadata, self.tensor_names)  # type: ignore[arg-type]
        settings, _ = PreTrainedConfig.get_config_dict(self._path.parent, gguf_file=self._path.name)
        attributes: Any = GGUF_CONFIG_MAPPING[settings["model_type"].removesuffix("_text")]
        self._metadata.read |= {self._prefix + key for key in attributes if attributes[key]}
        return settings

    def rope_tensors(self) -> dict[str, list[float]]:
        if not set(_ROPE_TENSORS) & set(self.tensor_names):
            return {}
        from gguf import GGUFReader, dequantize

        return {
            tensor.name: dequantize(tensor.data, tensor.tensor_type).tolist()
            for tensor in GGUFReader(self._path).tensors
            if tensor.name in _ROPE_TENSORS
        }

    def refuse(self, key: str) -> NoReturn:
        _refuse(self._model, f"{self._prefix}{key} = {self.get(key)!r}")

    def refuse_tensor(self, name: str) -> NoReturn:
        _refuse(self._model, f"the tensor {name}")

    def refuse_unread_keys(self) -> None:
        for name in sorted(self._metadata.keys() - self._metadata.read):
            key = name.removeprefix(self._prefix)
            may_matter = key != name and not _HARMLESS_KEYS.fullmatch(key)
            if may_matter and self.get(key) != _NEUTRAL_VALUES.get(key, 0):
                self.refuse(key)


def _refuse(model: str, statement: str) -> NoReturn:
    raise InputError(
        f"{model} has {statement}, which may change the logits and cannot be applied. "
        "Use the model's safetensors checkpoint."
    )


def _layer_settings(file: _GgufFile, settings: dict[str, Any], defaults: Any) -> dict[str, Any]:
    """Returns the settings that transformers leaves out, apart from the rotary embedding's."""
    added, model_type = {}, defaults.model_type
    if head_size := file.get("attention.key_length"):
        added["global_head_dim" if "global_head_dim" in settings else "head_dim"] = head_size
    for key, attributes in _ATTRIBUTES.items():
        for attribute in attributes:
            if attribute in vars(defaults) and file.states(key):
                added[attribute] = (file.get(key) or None) if "capping" in key else file.get(key)
    for attribute, tensor in [("attention_bias", "attn_q"), ("mlp_bias", "ffn_up")]:
        if attribute in vars(defaults) and f"blk.0.{tensor}.bias" in file.tensor_names:
            added[attribute] = True
    if model_type in _WINDOWED_TYPES and file.states("attention.sliding_window"):
        added["sliding_window"] = file.get("attention.sliding_window") or None
    if model_type.startswith("gemma") and (pattern := file.get("attention.sliding_window_pattern")):
        if isinstance(pattern, int):  # The last layer of each period has no window.
            pattern = [(layer + 1) % pattern for layer in range(file.get("block_count"))]
        added["layer_types"] = ["sliding_attention" if p else "full_attention" for p in pattern]
    if "vocab_size_per_layer_input" in vars(defaults):
        added["vocab_size_per_layer_input"] = settings["vocab_size"]
    if model_type in _GEMMA_27B_LAYERS:
        is_27b = file.get("block_count") == _GEMMA_27B_LAYERS[model_type]
        head_share = file.get("embedding_length") // file.get("attention.head_count")
        added["query_pre_attn_scalar"] = head_share if is_27b else head_size or head_share
    return added


def _scaling(file: _GgufFile, context: int) -> dict[str, Any]:
    """Returns the linear or YaRN scaling that the file's keys state, in transformers' terms."""
    kind = file.get("rope.scaling.type", "linear")
    factors = file.get("rope.scaling.factor"), file.get("rope.scale_linear")
    factor = next(filter(None, factors), 1.0)
    if kind not in ("none", "linear", "yarn", "longrope"):
        file.refuse("rope.scaling.type")
    if kind in ("none", "longrope") or factor == 1:  # LongRoPE's factors are tensors.
        return {}
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    amplitude = 1 + 0.1 * math.log(max(factor, 1))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": _original_context(file, context),
        "attention_factor": amplitude * file.get("rope.scaling.attn_factor", 1.0),
        "beta_fast": file.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": file.get("rope.scaling.yarn_beta_slow", 1.0),
    }


def _original_context(file: _GgufFile, context: int) -> int:
    return int(file.get("rope.scaling.original_context_length") or context)


def _scaling_by_frequency(file: _GgufFile, rope: dict[str, Any], context: int) -> dict[str, Any]:
    """Returns the scaling that the file's tensors state: each frequency has its own divisor.

    transformers calls that LongRoPE. Llama 3 has one set of divisors for texts of every length.
    """
    if not (tensors := file.rope_tensors()):
        return {}
    factors = tensors.get(_ROPE_FACTORS)
    if factors and rope["rope_type"] == "proportional":  # Gemma 4 rotates its first pairs alone.
        rotated = factors.count(1)
        if min(factors[rotated:], default=math.inf) < _UNROTATED_FACTOR:
            file.refuse_tensor(_ROPE_FACTORS)
        return {"partial_rotary_factor": rotated / len(factors)}
    is_complete = tensors.keys() in ({_ROPE_FACTORS}, {_SHORT_FACTORS, _LONG_FACTORS})
    if not is_complete or rope["rope_type"] != "default":
        file.refuse_tensor(f"{min(tensors)} beside {rope['rope_type']} RoPE")
    original = context if factors else _original_context(file, context)
    return {
        "rope_type": "longrope",
        "short_factor": factors or tensors[_SHORT_FACTORS],
        "long_factor": factors or tensors[_LONG_FACTORS],
        "factor": context / original,
        "original_max_position_embeddings": original,
        "attention_factor": file.get("rope.scaling.attn_factor", 1.0),
    }


def _apply_rope(file: _GgufFile, config: Any) -> None:
    rope, context = config.rope_parameters, config.max_position_embeddings
    if windowed := rope.get("sliding_attention"):  # Gemma scales only its layers with no window.
        windowed["rope_theta"] = file.get("rope.freq_base_swa", windowed["rope_theta"])
        rope = rope["full_attention"]
    rope["rope_theta"] = file.get("rope.freq_base", rope["rope_theta"])
    head_size = file.get("attention.key_length") or vars(config).get("head_dim")
    head_size = head_size or config.hidden_size // config.num_attention_heads
    if rotated := file.get("rope.dimension_count"):
        if config.model_type in _PARTLY_ROTATED_TYPES:
            rope["partial_rotary_factor"] = rotated / head_size
        elif rotated not in (head_size, head_size * rope.get("partial_rotary_factor", 1)):
            file.refuse("rope.dimension_count")
    rope |= _scaling(file, context)
    rope |= _scaling_by_frequency(file, rope, context)
    if hasattr(config, "original_max_position_embeddings"):  # Phi-3 prefers this copy.
        original = rope.get("original_max_position_embeddings", context)
        config.original_max_position_embeddings = original


def read_gguf_config(model: str, path: Path) -> Any:
    file = _GgufFile(model, path)
    settings = file.transformers_settings()
    defaults = AutoConfig.for_model(settings["model_type"])
    config = type(defaults).from_dict(settings | _layer_settings(file, settings, defaults))
    if getattr(config, "rope_parameters", None):
        _apply_rope(file, config)
    if not config.is_encoder_decoder:  # Those are refused for their architecture.
        file.refuse_unread_keys()
    return config


def names_of_weights(*arguments: Any, **options: Any) -> dict[str, str]:
    """Maps the names of a file's tensors to the names of a model's weights, for the older reader.

    A file adds `.weight` to a name that has no suffix in the model, such as Gemma 4's scale of each
    layer. transformers' map lacks those names.
    """
    names: dict[str, str] = _transformers_names(*arguments, **options)
    bare = (name for name in names if not name.endswith((".weight", ".bias")))
    return {f"{name}.weight": names[name] for name in bare} | names


def refuse_unread_tensors(name: str, path: Path, model: Any, unexpected: Iterable[str]) -> None:
    """Refuses a file that has weights for which the loaded `model` has no place.

    The newer of transformers' two readers reports those as `unexpected`, and the older is silent.
    """
    file = _GgufFile(name, path)
    if file.architecture not in GGUF_CONFIG_ARCHS:
        processor: Any = gguf_tensors.TENSOR_PROCESSORS.get(
            file.architecture, gguf_tensors.TensorProcessor
        )
        unexpected = {*file.tensor_names} - {*names_of_weights(model, processor())}
    # A layer that reads an earlier layer's cache never uses its key and value weights.
    depth, sharing = file.get("block_count"), file.get("attention.shared_kv_layers", 0)
    unused = (
        f"blk.{layer}.attn_{part}" for layer in range(depth - sharing, depth) for part in "kv"
    )
    harmless = (*_ROPE_TENSORS, *_NOT_TEXT_TENSORS, *unused)
    for tensor in sorted(unexpected):
        if not tensor.startswith(harmless):
            file.refuse_tensor(tensor)
