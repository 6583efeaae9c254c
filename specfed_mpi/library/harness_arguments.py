"""Turns the harness's --model_args, which may use its hf backend's names, into our keywords."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path, snapshot_download

from specfed_mpi.errors import InputError, cause_of
from specfed_mpi.records.atomic import replacing
from specfed_mpi.settings import listed

# The values of these are joined by +, because commas separate the arguments.
_OF_EACH_MODEL = ("pretrained", "revision", "gguf_file", "peft", "tokenizer")
_LISTS = ("workers", "weights", "device", "dtype", *_OF_EACH_MODEL)
_ADAPTER_CONFIG = "adapter_config.json"
_TOKENIZER_FILES = ["tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.*"]


def _is_local(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def _adapter_files(adapter: str, revision: str | None, patterns: list[str]) -> list[Path]:
    folder = Path(adapter).expanduser().absolute()
    try:
        if not _is_local(adapter):
            folder = Path(snapshot_download(adapter, revision=revision, allow_patterns=patterns))
    except Exception as error:
        raise InputError(f"The hub did not supply peft={adapter} ({cause_of(error)}).") from None
    if not (folder / _ADAPTER_CONFIG).exists():
        raise InputError(f"peft={adapter} has no {_ADAPTER_CONFIG}, so it is not a PEFT adapter.")
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _adapter_on(base: str, files: list[Path]) -> str:
    """Returns a folder that links to an adapter's files, and names `base` as its base model.

    A worker applies an adapter to the model that its configuration names, which is often a path on
    the machine that trained it. The folder is in the hub's cache, which a cluster's nodes share.
    """
    (original,) = (path for path in files if path.name == _ADAPTER_CONFIG)
    changes = {"base_model_name_or_path": base, "revision": None}
    config = json.dumps(json.loads(original.read_bytes()) | changes).encode()
    digest = hashlib.sha256(config + repr(files).encode()).hexdigest()[:16]
    folder = cached_assets_path("specfed_mpi", "adapters", f"{original.parent.name}-{digest}")
    for path in set(files) - {original}:
        with suppress(FileExistsError):
            (folder / path.name).symlink_to(path)
    if not (folder / _ADAPTER_CONFIG).exists():
        with replacing(folder / _ADAPTER_CONFIG) as file:
            file.write(config)
    return str(folder)


def _worker(given: dict[str, str], allow_pickle: bool) -> str:
    """Returns our name for the model that the hf backend loads from these arguments."""
    if "pretrained" not in given:
        raise InputError("Each worker needs pretrained, the model that it runs.")
    model, adapter, revision = given["pretrained"], given.get("peft"), given.get("revision")
    if given.get("tokenizer", model) not in (model, adapter):
        raise InputError(f"tokenizer={given['tokenizer']} should be that of pretrained or peft.")
    name = "/".join(filter(None, [model, given.get("gguf_file")]))
    if revision and not _is_local(model):
        name += f"@{revision}"
    if not adapter:
        return name
    patterns = [_ADAPTER_CONFIG, "adapter_model.safetensors"]
    if allow_pickle or _is_local(adapter):
        patterns.append("adapter_model.bin")
    if given.get("tokenizer") == adapter:
        patterns += _TOKENIZER_FILES
    base = str(Path(name).expanduser().absolute()) if _is_local(model) else name
    return _adapter_on(base, _adapter_files(adapter, revision, patterns))


def _workers(lists: dict[str, list[Any]], allow_pickle: bool) -> list[str]:
    count = max(map(len, lists.values()))
    for name, values in lists.items():
        if len(values) not in (1, count):
            raise InputError(
                f"{name} has {len(values)} values. Give 1, or {count}: one per worker."
            )
    columns = {name: values * (count // len(values)) for name, values in lists.items()}
    each = ({name: values[n] for name, values in columns.items()} for n in range(count))
    return [
        _worker({name: str(v) for name, v in given.items() if v and v != "none"}, allow_pickle)
        for given in each
    ]


def ensemble_keywords(model_args: dict[str, Any]) -> dict[str, Any]:
    keywords = {
        name: value.split("+") if name in _LISTS and isinstance(value, str) else value
        for name, value in model_args.items()
        if not (name in ("device", "batch_size") and str(value).startswith("auto"))
    }
    # The harness adds this one for its data sets' sake. A model that needs remote code is refused.
    keywords.pop("trust_remote_code", None)
    lists = {name: listed(v) for name in _OF_EACH_MODEL if (v := keywords.pop(name, None))}
    if "pretrained" in lists and "workers" in keywords:
        raise InputError("pretrained and workers mean the same. Give one of them.")
    if lists:
        lists = (
            {"pretrained": listed(keywords["workers"])} if "workers" in keywords else {}
        ) | lists
        keywords["workers"] = _workers(lists, bool(keywords.get("allow_pickle")))
    return keywords
