"""Loads a checkpoint's tokenizer, and turns it into plain JSON data and back."""

import base64
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from tokenizers import AddedToken, Tokenizer, models
from transformers import AutoTokenizer, PythonBackend, TokenizersBackend
from transformers.utils import logging as transformers_logging

from specfed_mpi.errors import InputError
from specfed_mpi.models.checkpoints.files import TOKENIZER_FILES, ModelFiles

# These are attributes of every tokenizer and arguments of its constructor. None names a file.
_OPTIONS = (
    "chat_control_tokens",
    "chat_template",
    "clean_up_tokenization_spaces",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    "extra_special_tokens",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "response_template",
    "sanitize_control_tokens",
    "split_special_tokens",
    "truncation_side",
)


def _settings_of(tokenizer: Any) -> dict[str, Any]:
    """Returns what a tokenizer knows besides how to split text."""
    settings = {name: getattr(tokenizer, name) for name in _OPTIONS}
    return settings | {"name": tokenizer.name_or_path, "named_tokens": tokenizer.special_tokens_map}


def _constructor_arguments(settings: dict[str, Any]) -> dict[str, Any]:
    other_tokens = dict(settings["named_tokens"])
    usual = {name: other_tokens.pop(name, None) for name in PythonBackend.SPECIAL_TOKENS_ATTRIBUTES}
    options = {name: settings[name] for name in _OPTIONS}
    return options | usual | {"model_specific_special_tokens": other_tokens}


def _wrapped(backend: Tokenizer, settings: dict[str, Any]) -> Any:
    """Returns a tokenizer of transformers' generic class, which splits text as `backend` does.

    The constructor would copy the backend and add tokens to it, so it is given an empty one.
    """
    empty = Tokenizer(models.BPE())
    tokenizer = TokenizersBackend(tokenizer_object=empty, **_constructor_arguments(settings))
    tokenizer._tokenizer, tokenizer.name_or_path = backend, settings["name"]
    return tokenizer


@contextmanager
def _recorded_warnings() -> Iterator[list[logging.LogRecord]]:
    logger, recorder = transformers_logging.get_logger("transformers"), BufferingHandler(10**6)
    level, handlers = logger.level, logger.handlers
    logger.setLevel(logging.WARNING)
    logger.handlers = [recorder]
    try:
        yield recorder.buffer
    finally:
        logger.setLevel(level)
        logger.handlers = handlers


def load_tokenizer(model: str, files: ModelFiles) -> tuple[Any, tuple[str, ...]]:
    """Returns the tokenizer, and transformers' warnings, which say that it may split wrongly.

    A family's class in transformers takes only the vocabulary from tokenizer.json, and puts its
    own rules in place of the file's. So the class only names the special tokens and templates.
    """
    folder = files.holder_of(*TOKENIZER_FILES)
    if not files.root.gguf and not any((folder / name).exists() for name in TOKENIZER_FILES):
        raise InputError(f"{model} has no tokenizer. Save it there with save_pretrained.")
    options = files.root.options if folder == files.root.folder else {}
    has_file = (folder / "tokenizer.json").exists() and "gguf_file" not in options
    with _recorded_warnings() as records:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
        settings = _settings_of(tokenizer)
        if has_file and type(tokenizer) is not TokenizersBackend:
            tokenizer = TokenizersBackend.from_pretrained(folder)
    warnings = tuple(dict.fromkeys(record.getMessage() for record in records))
    if not tokenizer.is_fast:
        return tokenizer, warnings
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None  # Dropout serves training, and would split text at random.

    def is_known(token: str) -> bool:
        """A class has default special tokens, which this checkpoint may lack."""
        return backend.token_to_id(token) is not None

    settings["named_tokens"] = {n: t for n, t in settings["named_tokens"].items() if is_known(t)}
    settings["extra_special_tokens"] = list(filter(is_known, settings["extra_special_tokens"]))
    return _wrapped(backend, settings), warnings


def tokenizer_to_json(tokenizer: Any) -> dict[str, Any]:
    """Takes a tokenizer that `load_tokenizer` or `tokenizer_from_json` has returned."""
    settings = _settings_of(tokenizer)
    if tokenizer.is_fast:
        return settings | {"backend": tokenizer.backend_tokenizer.to_str()}
    # A few old families, such as CTRL and BioGPT, split text in transformers' own Python code.
    with TemporaryDirectory() as folder:
        tokenizer.save_vocabulary(folder)
        files = {p.name: base64.b64encode(p.read_bytes()).decode() for p in Path(folder).iterdir()}
    return settings | {
        "class": type(tokenizer).__name__,
        "files": files,
        "switches": _switches(tokenizer.init_kwargs),
        "added_tokens": [[n, t.__getstate__()] for n, t in tokenizer.added_tokens_decoder.items()],
    }


def _switches(arguments: dict[str, Any]) -> dict[str, bool]:
    return {name: value for name, value in arguments.items() if isinstance(value, bool)}


def tokenizer_from_json(data: dict[str, Any]) -> Any:
    """Runs no code that the data holds, and opens no file that the data names."""
    if "backend" in data:
        return _wrapped(Tokenizer.from_str(data["backend"]), data)
    kind = getattr(transformers, data["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, PythonBackend)):
        raise InputError(f"transformers has no tokenizer class {data['class']!r} on this host.")
    arguments = _switches(data["switches"]) | _constructor_arguments(data)
    arguments["added_tokens_decoder"] = {n: AddedToken(**t) for n, t in data["added_tokens"]}
    with TemporaryDirectory() as folder:
        for argument, name in kind.vocab_files_names.items():
            if name in data["files"]:
                Path(folder, name).write_bytes(base64.b64decode(data["files"][name]))
                arguments[argument] = str(Path(folder, name))
        tokenizer = kind(**arguments)
    tokenizer.name_or_path = data["name"]
    return tokenizer
