"""What a rank tells the server about its model before any weights load."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_utils import load_state_dict

from specfed_mpi.errors import InputError
from specfed_mpi.models.files import ModelFiles, locate, reading

# Each is tested against uncached transformers logits. Anything else is refused, because a model
# that mixes tokens outside the attention function would run without error and be wrong.
MODEL_TYPES = (
    "gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral",
    "mixtral", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip


@dataclass(frozen=True)
class Card:
    name: str
    tokenizer: Any
    end_tokens: frozenset[int]
    context: int
    head_size: int
    cache_shape: tuple[int, int, int]  # layers, key-value heads, head dimension


@dataclass(frozen=True)
class Checkpoint:
    revision: str
    parameters: int
    dtype: torch.dtype  # holds every weight without loss
    is_pickled: bool


def _context(config: Any) -> int:
    context = int(config.max_position_embeddings)
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            # Past this, LongRoPE re-encodes every earlier position, which no cache can follow.
            context = min(context, parameters["original_max_position_embeddings"])
    return context


def _end_tokens(files: ModelFiles, config: Any) -> frozenset[int]:
    generation = files.holder_of("generation_config.json") / "generation_config.json"
    stated = (
        json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
    )
    stated = config.eos_token_id if stated is None else stated
    tokens = stated if isinstance(stated, list) else [stated]
    return frozenset(token for token in tokens if token is not None and token < config.vocab_size)


def describe(model: str) -> tuple[ModelFiles, Card]:
    with reading(model, "configuration"):
        files = locate(model)
        stated = json.loads((files.root.folder / "config.json").read_bytes())
        if stated.get("model_type") not in MODEL_TYPES:
            raise InputError(
                f"{model} has the architecture '{stated.get('model_type')}', which is not "
                "supported. The runner must roll a model's state back, which rules out recurrent "
                "and hybrid models, and it runs no remote code. "
                f"Use one of: {', '.join(MODEL_TYPES)}."
            )
        if stated.get("quantization_config"):
            raise InputError(f"{model} is quantised. Use its 16-bit or 32-bit checkpoint.")
        config = AutoConfig.from_pretrained(files.root.folder, trust_remote_code=False)
        config = config.get_text_config()
        end_tokens = _end_tokens(files, config)
        if getattr(config, "use_bidirectional_attention", False):
            raise InputError(f"{model} attends in both directions, so it cannot generate text.")
    with reading(model, "tokenizer"):
        names = ("tokenizer.json", "tokenizer.model", "vocab.json")
        folder = files.holder_of(*names)
        if not any((folder / name).exists() for name in names):
            raise InputError(f"{model} has no tokenizer. Save it there with save_pretrained.")
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    heads = config.num_attention_heads
    cache_shape = (
        config.num_hidden_layers,
        getattr(config, "num_key_value_heads", None) or heads,
        getattr(config, "head_dim", None) or config.hidden_size // heads,
    )
    return files, Card(
        model, tokenizer, end_tokens, _context(config), config.vocab_size, cache_shape
    )


def fetch(files: ModelFiles, allow_pickle: bool) -> Checkpoint:
    """Downloads the weights and reads their headers."""
    with reading(files.name, "weights"):
        paths = files.root.fetch_weights(allow_pickle)
        revision = files.root.revision(paths)
        tensors = [t for path in paths for t in load_state_dict(path, map_location="meta").values()]
        # The files decide, since a config's dtype can be narrower than its weights.
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        if files.base:
            revision += "+" + files.revision(files.fetch_weights(allow_pickle))
            dtypes = set()  # merging in 16 bits would round most of the adapter away
    is_narrow = dtypes in ({torch.float16}, {torch.bfloat16})
    dtype = dtypes.pop() if is_narrow else torch.float32
    return Checkpoint(revision, sum(map(torch.numel, tensors)), dtype, paths[0].suffix == ".bin")
