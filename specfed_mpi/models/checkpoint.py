"""What a model's weight files hold, read from their headers."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers.modeling_utils import load_state_dict

from specfed_mpi.models.files import ModelFiles, reading

_WHOLE_TABLE = re.compile(r"\b(embed_tokens|embed_in|embed_out|wte|lm_head)\.(?!lora)[\w.]*weight$")


@dataclass(frozen=True)
class Checkpoint:
    revision: str
    parameters: int
    size: int  # bytes
    lossless_dtype: torch.dtype  # holds every weight as it is
    main_dtype: torch.dtype  # of most weights
    is_pickled: bool


def _headers(paths: list[Path]) -> dict[str, torch.Tensor]:
    return {k: t for path in paths for k, t in load_state_dict(path, map_location="meta").items()}


def _is_weight(name: str, tensor: torch.Tensor) -> bool:
    """Older checkpoints also carry rotary frequencies and masks, which transformers ignores."""
    is_bias = name.endswith("bias") and tensor.ndim == 1
    return tensor.is_floating_point() and (is_bias or name.endswith(("weight", "_proj")))


def adapter_head_size(files: ModelFiles, allow_pickle: bool) -> int | None:
    """An adapter that adds tokens carries its own, resized embedding."""
    tensors = _headers(files.fetch_weights(allow_pickle))
    return max((len(t) for name, t in tensors.items() if _WHOLE_TABLE.search(name)), default=None)


def fetch(files: ModelFiles, allow_pickle: bool) -> Checkpoint:
    """Downloads the weights. The files decide the type, since a config's can be too narrow."""
    with reading(files.name, "weights"):
        paths = files.root.fetch_weights(allow_pickle)
        revision = files.root.revision(paths)
        counts = Counter[torch.dtype]()
        for name, tensor in _headers(paths).items():
            if _is_weight(name, tensor):
                counts[tensor.dtype] += tensor.numel()
        main = max(counts, key=counts.__getitem__)
        if files.base:
            revision += "+" + files.revision(files.fetch_weights(allow_pickle))
    # Merging an adapter in 16 bits would round most of it away.
    main = main if main in (torch.float16, torch.bfloat16) and not files.base else torch.float32
    lossless = main if len(counts) == 1 else torch.float32
    size = sum(path.stat().st_size for path in paths)
    return Checkpoint(revision, counts.total(), size, lossless, main, paths[0].suffix == ".bin")
