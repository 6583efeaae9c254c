"""Downloads a model's weights, and learns their shapes and types from the files' headers."""

import copy
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from specfed_mpi.models.checkpoints import quantised
from specfed_mpi.models.checkpoints.architecture import auto_class
from specfed_mpi.models.checkpoints.files import ModelFiles, reading


@dataclass(frozen=True)
class Storage:
    """The types in which a model's weights are held.

    Matrices with more than `narrow_above` elements take `narrow_dtype`, and the other weights take
    `dtype`.
    """

    dtype: torch.dtype
    narrow_dtype: torch.dtype | None = None
    narrow_above: int = 0

    def dtype_of(self, weight: torch.Tensor) -> torch.dtype:
        size = weight.numel() if weight.ndim > 1 else 0
        return self.narrow_dtype if self.narrow_dtype and size > self.narrow_above else self.dtype


@dataclass(frozen=True)
class Checkpoint:
    revision: str
    weights: list[torch.Tensor]  # These are empty, with the shapes that they have once read.
    size: int  # The files take this many bytes.
    main_dtype: torch.dtype  # Most weights have this type.
    lossless: Storage  # This is float32, except for matrices that the files hold in 16 bits.
    is_pickled: bool

    def bytes_in(self, storage: Storage) -> int:
        return sum(weight.numel() * storage.dtype_of(weight).itemsize for weight in self.weights)


def read_headers(paths: list[Path]) -> dict[str, torch.Tensor]:
    return {k: t for path in paths for k, t in load_state_dict(path, map_location="meta").items()}


def _is_weight(name: str, tensor: torch.Tensor) -> bool:
    """Older checkpoints also carry rotary frequencies and masks, which transformers ignores."""
    is_mask = name.endswith("bias") and tensor.ndim in (0, 4)
    return tensor.is_floating_point() and not is_mask and not name.endswith("inv_freq")


def _expanded_weights(config: Any, reads_images: bool) -> list[torch.Tensor]:
    kind = auto_class(config, reads_images)._model_mapping[type(config)]
    config = config if isinstance(config, kind.config_class) else config.get_text_config()
    with torch.device("meta"):
        return list(kind(copy.deepcopy(config)).parameters())


def adapter_revision(files: ModelFiles, allow_pickle: bool) -> str:
    with reading(files.name, "weights"):
        return files.revision(files.fetch_weights(allow_pickle))


def fetch(files: ModelFiles, config: Any, allow_pickle: bool, reads_images: bool) -> Checkpoint:
    """Downloads the weights. The files decide the type, since a config's can be too narrow."""
    with reading(files.name, "weights"):
        paths = files.root.fetch_weights(allow_pickle)
        revision = files.root.revision(paths)
        headers = {} if files.root.gguf else read_headers(paths)
        weights = [tensor for name, tensor in headers.items() if _is_weight(name, tensor)]
        counts = Counter[torch.dtype]()
        for weight in weights:
            counts[weight.dtype] += weight.numel() * (weight.itemsize > 1)
        main = torch.bfloat16 if files.root.gguf else max(counts, key=counts.__getitem__)
        merges_adapter = files.base and not quantised.keeps_quantised_layers(config)
        main = main if main.itemsize == 2 and not merges_adapter else torch.float32
        odd = (weight.numel() for weight in weights if weight.dtype != main and weight.ndim > 1)
        lossless = Storage(torch.float32, main, max(odd, default=0))
        if quantised.stated_scheme(config) or files.root.gguf:
            narrow = main if quantised.expands_exactly_to(config, main) else None
            weights = _expanded_weights(config, reads_images)
            lossless = Storage(torch.float32, narrow)
        if files.base:
            revision += "+" + adapter_revision(files, allow_pickle)
    size = sum(path.stat().st_size for path in paths)
    return Checkpoint(revision, weights, size, main, lossless, paths[0].suffix == ".bin")
