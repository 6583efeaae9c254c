"""A card is what a rank tells the server about its model before any weights load."""

import json
from dataclasses import dataclass
from typing import Any, Self

from specfed_mpi.models.checkpoints.files import ModelFiles, reading
from specfed_mpi.models.text.tokenizer import (
    load_tokenizer,
    tokenizer_from_json,
    tokenizer_to_json,
)

_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNSTATED_CONTEXT = 2**20  # Recurrent models, and those with ALiBi, state no limit.
_MARKER = "Qz7Answer"


@dataclass(frozen=True)
class Card:
    name: str
    tokenizer: Any
    end_tokens: frozenset[int]
    context: int
    head_size: int
    generation_config: dict[str, Any]
    warnings: tuple[str, ...]
    # A site applies its chat template itself, so its card holds only a stand-in for that.
    is_site: bool = False
    has_documents: bool = False  # This is set only for a site. The settings give a rank's.

    def to_json(self) -> dict[str, Any]:
        """Returns plain JSON data, from which another host rebuilds the card without the model."""
        return vars(self) | {
            "tokenizer": tokenizer_to_json(self.tokenizer),
            "end_tokens": sorted(self.end_tokens),
            "warnings": list(self.warnings),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        rebuilt = {
            "tokenizer": tokenizer_from_json(data["tokenizer"]),
            "end_tokens": frozenset(data["end_tokens"]),
            "warnings": tuple(data["warnings"]),
        }
        return cls(**data | rebuilt)


def _stated_context(config: Any) -> int:
    stated = (getattr(config, name, None) or 0 for name in _CONTEXT_NAMES)
    context = next((int(tokens) for tokens in stated if tokens > 0), _UNSTATED_CONTEXT)
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            # Past this, LongRoPE re-encodes every earlier position, which no cache can follow.
            context = min(context, parameters["original_max_position_embeddings"])
    return context


def _scaled_context(config: Any) -> int:
    """People add a factor to config.json and leave max_position_embeddings as it was."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("yarn", "linear") or not rope.get("factor"):
        return 0
    original = rope.get("original_max_position_embeddings") or _stated_context(config)
    return int(original * rope["factor"])


def _stated_end_tokens(generation_config: dict[str, Any], config: Any) -> frozenset[int]:
    stated = generation_config.get("eos_token_id")
    stated = getattr(config, "eos_token_id", None) if stated is None else stated
    return frozenset(stated if isinstance(stated, list) else [] if stated is None else [stated])


def _end_of_turn(tokenizer: Any) -> int | None:
    """Returns the added token that the chat template writes after the assistant's text, if any."""
    question = {"role": "user", "content": "Hello"}
    turns = [question, {"role": "assistant", "content": _MARKER}]
    for messages in (turns, [*turns, question]):  # Some end a turn only as the next starts.
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:  # There is no template, or it takes no such conversation.
            return None
        if after := text.partition(_MARKER)[2].strip():
            added = tokenizer.get_added_vocab()
            found = max((t for t in added if after.startswith(t)), key=len, default=None)
            return added[found] if found else None
    return None


def describe(model: str, files: ModelFiles, config: Any, head_size: int | None) -> Card:
    """`head_size` is given only where an adapter has changed the configuration's."""
    with reading(model, "configuration"):
        config = config.get_text_config(decoder=True)
        path = files.holder_of("generation_config.json") / "generation_config.json"
        generation_config = json.loads(path.read_bytes()) if path.exists() else {}
        ends = _stated_end_tokens(generation_config, config)
        head_size = head_size or config.vocab_size
    with reading(model, "tokenizer"):
        tokenizer, warnings = load_tokenizer(model, files)
    implied = tokenizer.eos_token_id, _end_of_turn(tokenizer)
    ends |= {token for token in implied if token is not None}
    context = max(_stated_context(config), _scaled_context(config))
    return Card(model, tokenizer, ends, context, head_size, generation_config, warnings)
