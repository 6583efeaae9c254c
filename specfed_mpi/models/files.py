"""Finds a model's files, in a folder or on the hub."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, is_offline_mode, snapshot_download

from specfed_mpi.errors import InputError, JobEnd, cause_of

_SMALL_FILES = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "*.index.json",
]
_CONTENT = "content-"  # starts a folder's revision
_NAMED_TEMPLATES = "additional_chat_templates/*"  # such as the one for tools


@contextmanager
def reading(model: str, part: str) -> Iterator[None]:
    """Libraries raise errors of many types for a damaged file."""
    try:
        yield
    except (JobEnd, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"Cannot read the {part} of {model}: {cause_of(error)}") from error


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str | None  # None for a local folder
    base: "ModelFiles | None" = None  # what a PEFT adapter applies to

    @property
    def root(self) -> "ModelFiles":
        return self.base or self

    def holder_of(self, *names: str) -> Path:
        """An adapter's own copy of a file wins over its base model's."""
        has_own = any((self.folder / name).exists() for name in names)
        return self.folder if has_own else self.root.folder

    def _file(self, name: str) -> Path | None:
        if self.commit and not is_offline_mode():
            with suppress(hub_errors.RemoteEntryNotFoundError):
                hf_hub_download(self.name, name, revision=self.commit)
        return self.folder / name if (self.folder / name).exists() else None

    def _checkpoint(self, name: str) -> list[Path]:
        """The file, or else the shards that its index lists, as transformers chooses."""
        index = self.folder / f"{name}.index.json"
        if (path := self._file(name)) or not index.exists():
            return [path] if path else []
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if missing := [shard for shard in shards if not self._file(shard)]:
            raise InputError(f"{self.name} lacks {missing[0]}.{_offline_hint()}")
        return [self.folder / shard for shard in shards]

    def fetch_weights(self, allow_pickle: bool) -> list[Path]:
        """The hub's file locks make ranks that share a cache download each file once."""
        safe, pickled = ("adapter_model",) * 2 if self.base else ("model", "pytorch_model")
        may_unpickle = allow_pickle or not self.commit
        paths = self._checkpoint(f"{safe}.safetensors")
        if not paths and may_unpickle:
            paths = self._checkpoint(f"{pickled}.bin")
        if not paths:
            hint = "" if may_unpickle else " To load pickled .bin weights, add --allow-pickle."
            raise InputError(f"{self.name} has no {safe}.safetensors.{_offline_hint()}{hint}")
        return paths

    def revision(self, weights: list[Path]) -> str:
        """The hub's commit, or a hash of a folder's content."""
        if self.commit:
            return self.commit
        small = {path for pattern in _SMALL_FILES for path in self.folder.glob(pattern)}
        digest = xxhash.xxh3_128()
        for path in sorted(filter(Path.is_file, {*small, *weights})):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())
        return f"{_CONTENT}{digest.hexdigest()}"


def _offline_hint() -> str:
    hint = " The hub is off; first run python -m specfed_mpi.download with the same flags."
    return hint if is_offline_mode() else ""


def locate(model: str, recorded: str = "") -> ModelFiles:
    """`model` is a folder, NAME or NAME@REVISION. Only small files are downloaded.

    recorded: the revision that a run began with; for an adapter, its base's, a +, and its own.
    """
    name, folder, commit = model, Path(model).expanduser(), None
    base_recorded, _, recorded = recorded.rpartition("+")
    if not folder.is_dir():
        if model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise InputError(f"The model folder {model} does not exist.")
        name, _, revision = model.partition("@")
        if recorded and not recorded.startswith(_CONTENT):
            revision = recorded
        try:
            patterns = [*_SMALL_FILES, _NAMED_TEMPLATES]
            found = snapshot_download(name, revision=revision or None, allow_patterns=patterns)
        except Exception as error:
            raise InputError(
                f"'{model}' is not a folder, and the hub did not supply it ({cause_of(error)}). "
                f"Check the spelling; a private or gated model needs 'hf auth login'."
                f"{_offline_hint()}"
            ) from None
        folder = Path(found)
        commit = folder.name
    if (folder / "adapter_config.json").exists():
        return ModelFiles(name, folder, commit, _locate_base(model, folder, base_recorded))
    if not (folder / "config.json").exists():
        raise InputError(f"{model} has no config.json, so it is not a transformers model.")
    return ModelFiles(name, folder, commit)


def _locate_base(model: str, folder: Path, recorded: str) -> ModelFiles:
    adapter = json.loads((folder / "adapter_config.json").read_bytes())
    if adapter.get("num_virtual_tokens") or adapter.get("alora_invocation_tokens"):
        raise InputError(
            f"{model} is a {adapter.get('peft_type')} adapter that cannot be merged into its base "
            "model's weights. Use one that can, such as plain LoRA."
        )
    base = adapter.get("base_model_name_or_path")
    if not base:
        raise InputError(f"{model}: adapter_config.json names no base_model_name_or_path.")
    pinned = adapter.get("revision") and not Path(base).is_dir()
    return locate(f"{base}@{adapter['revision']}" if pinned else base, recorded)
