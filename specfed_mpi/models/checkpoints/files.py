"""Finds a model's files, in a folder or on the hub."""

import errno
import hashlib
import json
import os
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
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # Any one will do.
_CONTENT = "content-"  # A local folder's revision starts with this.
_NAMED_TEMPLATES = "additional_chat_templates/*"  # One of them may be for tools.
# Python and PyTorch's GPU allocator have classes for a failed allocation. The CPU's allocator, CUDA
# and cuBLAS each raise a RuntimeError with one of the other phrases.
_NO_MEMORY = (
    "MemoryError",
    "allocate memory",
    "out of memory",
    "ALLOC_FAILED",
    os.strerror(errno.ENOMEM),
)


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether the error, or one that led to it, is a failed allocation."""
    return isinstance(error, MemoryError) or any(text in cause_of(error) for text in _NO_MEMORY)


@contextmanager
def reading(model: str, part: str) -> Iterator[None]:
    """Names the model in any failure, since libraries raise many types for a damaged file."""
    try:
        yield
    except JobEnd:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise JobEnd(
                f"Memory ran out while reading the {part} of {model} ({cause_of(error)}). Ask for "
                "more memory, spread the ranks over more hosts or GPUs, or choose a smaller model."
            ) from error
        raise InputError(f"Cannot read the {part} of {model}: {cause_of(error)}") from error


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str | None  # A local folder has none.
    base: ModelFiles | None = None  # A PEFT adapter applies to this model.
    gguf: str | None = None  # This one file holds all of a GGUF model.

    @property
    def options(self) -> dict[str, str]:
        """Returns the options that transformers' `from_pretrained` needs beside the folder."""
        return {"gguf_file": self.gguf} if self.gguf else {}

    @property
    def root(self) -> ModelFiles:
        return self.base or self

    def holder_of(self, *names: str) -> Path:
        """Returns the adapter's folder if it has one of these files, and else its base model's."""
        has_one = any((self.folder / name).exists() for name in names)
        return self.folder if has_one else self.root.folder

    def _file(self, name: str) -> Path | None:
        if self.commit and not is_offline_mode():
            with suppress(hub_errors.RemoteEntryNotFoundError):
                hf_hub_download(self.name, name, revision=self.commit)
        return self.folder / name if (self.folder / name).exists() else None

    def _checkpoint(self, name: str) -> list[Path]:
        """Returns the file, or else the shards that its index lists, as transformers chooses."""
        index = self.folder / f"{name}.index.json"
        if (path := self._file(name)) or not index.exists():
            return [path] if path else []
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if missing := [shard for shard in shards if not self._file(shard)]:
            raise InputError(f"{self.name} lacks {missing[0]}.{_offline_hint()}")
        return [self.folder / shard for shard in shards]

    def fetch_weights(self, allow_pickle: bool) -> list[Path]:
        """Downloads the weights. The hub's file locks let ranks share a cache as they do so."""
        if self.gguf:
            return [self.folder / self.gguf]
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
        """Returns the hub's commit, or a hash of a folder's content."""
        if self.commit:
            return self.commit
        small = {path for pattern in _SMALL_FILES for path in self.folder.glob(pattern)}
        small = set() if self.gguf else small
        digest = xxhash.xxh3_128()
        for path in sorted(filter(Path.is_file, {*small, *weights})):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())
        return f"{_CONTENT}{digest.hexdigest()}"


def _offline_hint() -> str:
    hint = " The hub is off; first run python -m specfed_mpi.download with the same flags."
    return hint if is_offline_mode() else ""


def _from_hub(model: str, name: str, revision: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision or None, allow_patterns=patterns))
    except Exception as error:
        raise InputError(
            f"'{model}' is not a folder, and the hub did not supply it ({cause_of(error)}). "
            f"Check the spelling; a private or gated model needs 'hf auth login'."
            f"{_offline_hint()}"
        ) from None


def locate(model: str, recorded: str = "") -> ModelFiles:
    """Finds a model that a library is about to read, and turns off kernels from the hub."""
    from specfed_mpi.models.checkpoints.hub_kernels import forbid_hub_kernels  # It imports PyTorch.

    forbid_hub_kernels()
    return find_files(model, recorded)


def find_files(model: str, recorded: str = "") -> ModelFiles:
    """Finds `model`, which is a folder, NAME or NAME@REVISION, and downloads its small files.

    FILE.gguf may follow the folder or the name. That file holds the configuration, so it is
    downloaded at once. `recorded` is the revision that a run began with. For an adapter it is the
    base model's revision, a +, and the adapter's.
    """
    name, folder, commit, gguf = model, Path(model).expanduser(), None, None
    base_recorded, _, recorded = recorded.rpartition("+")
    if folder.is_file() and folder.suffix == ".gguf":
        return ModelFiles(name, folder.parent, None, gguf=folder.name)
    if not folder.is_dir():
        name, _, revision = model.partition("@")
        if name.endswith(".gguf") and name.count("/") > 1:
            owner, repository, gguf = name.split("/", 2)
            name = f"{owner}/{repository}"
        if model.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise InputError(f"The model {'file' if gguf else 'folder'} {model} does not exist.")
        if recorded and not recorded.startswith(_CONTENT):
            revision = recorded
        folder = _from_hub(
            model, name, revision, [gguf] if gguf else [*_SMALL_FILES, _NAMED_TEMPLATES]
        )
        commit = folder.name
    if gguf:
        if not (folder / gguf).exists():
            raise InputError(f"{name} has no {gguf}.{_offline_hint()}")
        return ModelFiles(name, folder, commit, gguf=gguf)
    if (folder / "adapter_config.json").exists():
        return ModelFiles(name, folder, commit, _locate_base(model, folder, base_recorded))
    if not (folder / "config.json").exists():
        raise InputError(
            f"{model} has no config.json, so it is not a transformers model. "
            f"For a GGUF model, name the file: {name}/FILE.gguf."
        )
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
    return find_files(f"{base}@{adapter['revision']}" if pinned else base, recorded)
