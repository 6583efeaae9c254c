"""What a model's weight files hold, read from their headers."""

import copy
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from specfed_mpi.models.checkpoints.architecture import auto_class
from specfed_mpi.models.checkpoints.files import ModelFiles, reading
from specfed_mpi.models.checkpoints.quantised import rounds_only_weights, stated_scheme

_WHOLE_TABLE = re.compile(r"\b(embed_tokens|embed_in|embed_out|wte|lm_head)\.(?!lora)[\w.]*weight$")


@dataclass(frozen=True)
class Storage:
    """The types in which a model's weights are held."""

    dtype: torch.dtype
    narrow_dtype: torch.dtype | None = None
    narrow_above: int = 0  # elements of a matrix; -1 is every weight

    def dtype_of(self, weight: torch.Tensor) -> torch.dtype:
        size = weight.numel() if weight.ndim > 1 else 0
        return self.narrow_dtype if self.narrow_dtype and size > self.narrow_above else self.dtype


@dataclass(frozen=True)
class Checkpoint:
    revision: str
    weights: list[torch.Tensor]  # empty, in the shapes that they have once they are read
    size: int  # bytes
    main_dtype: torch.dtype  # of most weights
    lossless: Storage  # float32, but for matrices that the files hold in 16 bits
    is_pickled: bool

    def bytes_in(self, storage: Storage) -> int:
        return sum(weight.numel() * storage.dtype_of(weight).itemsize for weight in self.weights)


def _headers(paths: list[Path]) -> dict[str, torch.Tensor]:
    return {k: t for path in paths for k, t in load_state_dict(path, map_location="meta").items()}


def _is_weight(name: str, tensor: torch.Tensor) -> bool:
    """Older checkpoints also carry rotary frequencies and masks, which transformers ignores."""
    is_mask = name.endswith("bias") and tensor.ndim in (0, 4)
    return tensor.is_floating_point() and not is_mask and not name.endswith("inv_freq")


def adapter_head_size(files: ModelFiles, allow_pickle: bool) -> int | None:
    """An adapter that adds tokens carries its own, resized embedding."""
    tensors = _headers(files.fetch_weights(allow_pickle))
    return max((len(t) for name, t in tensors.items() if _WHOLE_TABLE.search(name)), default=None)


def _expanded_weights(config: Any) -> list[torch.Tensor]:
    kind = auto_class(config)._model_mapping[type(config)]
    config = config if isinstance(config, kind.config_class) else config.get_text_config()
    with torch.device("meta"):
        return list(kind(copy.deepcopy(config)).parameters())


def fetch(files: ModelFiles, config: Any, allow_pickle: bool) -> Checkpoint:
    """Downloads the weights. The files decide the type, since a config's can be too narrow."""
    with reading(files.name, "weights"):
        paths = files.root.fetch_weights(allow_pickle)
        revision = files.root.revision(paths)
        headers = {} if files.root.gguf else _headers(paths)
        weights = [tensor for name, tensor in headers.items() if _is_weight(name, tensor)]
        counts = Counter[torch.dtype]()
        for weight in weights:
            counts[weight.dtype] += weight.numel() * (weight.itemsize > 1)
        main = torch.bfloat16 if files.root.gguf else max(counts, key=counts.__getitem__)
        main = main if main.itemsize == 2 and not files.base else torch.float32
        odd = (weight.numel() for weight in weights if weight.dtype != main and weight.ndim > 1)
        lossless = Storage(torch.float32, main, max(odd, default=0))
        if (scheme := stated_scheme(config) or {}) or files.root.gguf:
            # transformers expands such weights in the type of their scales.
            narrow = main if rounds_only_weights(scheme) else None
            weights, lossless = _expanded_weights(config), Storage(torch.float32, narrow)
        if files.base:
            revision += "+" + files.revision(files.fetch_weights(allow_pickle))
    size = sum(path.stat().st_size for path in paths)
    return Checkpoint(revision, weights, size, main, lossless, paths[0].suffix == ".bin")
