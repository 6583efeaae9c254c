"""Decides which workers can share one loaded model. It imports neither PyTorch nor transformers."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from safetensors import safe_open

from specfed_mpi.models.checkpoints.files import ModelFiles, find_files, reading
from specfed_mpi.models.spec import ModelSpec

_PART_OF_IMAGE_MODEL = re.compile(r"\.(language_model|visual|vision_model|vision_tower)\.")
# A layer that reads every token lies in a numbered block, and is no part of a mixture of experts.
_FACTOR = re.compile(r"(?!.*\.(experts|gate|router)\.).*\.\d+\..*\.lora_[AB]\.weight")
# These ways to start training leave the base's weights as they are, unlike PiSSA or LoftQ.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# A plain LoRA may give these settings any value. Every other setting must be off, so that an
# option which PEFT adds later is never ignored.
_PLAIN_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "megatron_core", "qalora_group_size"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "init_lora_weights", "eva_config"),
}


def names_image_layers(names: Iterable[str]) -> bool:
    """Tells whether an adapter's weights are named after the layers of an image-text class."""
    return any(map(_PART_OF_IMAGE_MODEL.search, names))


def _is_plain_lora(config: dict[str, Any], shapes: dict[str, list[int]]) -> bool:
    """Tells whether the adapter only adds two thin products to some linear layers."""
    others = (value for name, value in config.items() if name not in _PLAIN_SETTINGS)
    return (
        config.get("peft_type") == "LORA"
        and config.get("init_lora_weights", True) in _PLAIN_STARTS
        and all(not value or value == "none" for value in others)
        and bool(shapes)
        and all(_FACTOR.fullmatch(name) and len(shape) == 2 for name, shape in shapes.items())
    )


def identity(files: ModelFiles) -> tuple[str | None, ...]:
    """Names a model's weights, whichever way its folder or its revision was spelled."""
    place = files.name if files.commit else str(files.folder.resolve())
    return place, files.commit, files.gguf, *(identity(files.base) if files.base else ())


class Parts(NamedTuple):
    """Divides a worker's model into what others can share, and a plain LoRA on top of that."""

    files: ModelFiles  # This is the whole model.
    shared: ModelFiles  # This is a plain LoRA's base, and for any other model `files` again.
    key: str

    @property
    def has_lora(self) -> bool:
        return self.shared is not self.files


def find_parts(spec: ModelSpec) -> Parts:
    with reading(spec.name, "configuration"):
        files = shared = find_files(spec.name, spec.revision)
        shapes: dict[str, list[int]] = {}
        if files.base:
            paths = files.fetch_weights(spec.allow_pickle)
            # Only PyTorch can read pickled weights, so such an adapter is never shared.
            for path in (path for path in paths if path.suffix == ".safetensors"):
                with safe_open(path, "numpy") as file:
                    shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            config = json.loads((files.folder / "adapter_config.json").read_bytes())
            shared = files.base if _is_plain_lora(config, shapes) else files
    options = spec.device, spec.dtype, spec.gpu_mode, spec.allow_pickle
    return Parts(files, shared, json.dumps([identity(shared), names_image_layers(shapes), options]))


def sharing_key(spec: ModelSpec) -> str:
    """Returns a key that is equal for workers that one LocalModel can load together.

    It downloads the model's small files, and an adapter's weights.
    """
    return find_parts(spec).key
