"""Reads rows through the `datasets` library."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import datasets

from specfed_mpi.errors import InputError, cause_of
from specfed_mpi.prompts.arrow import arrow_rows
from specfed_mpi.prompts.files import InputFile, Row
from specfed_mpi.settings import Settings


def _split_of(splits: Any, settings: Settings) -> Any:
    wanted = settings.split or "test"
    if wanted not in splits:
        raise InputError(
            f"{settings.dataset} has no split '{wanted}'. "
            f"Choose one with --split: {', '.join(map(str, splits))}."
        )
    return splits[wanted]


def _prepare_split(name: str, settings: Settings) -> Any:
    """Downloads one split. load_dataset would fetch all, such as WMT14's 4.5 million pairs."""
    split = settings.split or "test"
    # The split gets a separate cache folder, or other programs would take it for the whole set.
    cache = Path(datasets.config.HF_DATASETS_CACHE, "specfed_mpi", quote(split, safe=""))
    try:
        builder = datasets.load_dataset_builder(name, settings.subset, cache_dir=str(cache))
    except ConnectionError:  # Offline, a copy that another program has prepared will do.
        return datasets.load_dataset(name, settings.subset, split=split)
    if files := builder.config.data_files:
        # The library guesses types in text files, which turns NA into nothing and 007 into 7.
        is_plain = builder.name in ("csv", "json", "text")
        if Path(name).is_dir() and is_plain and not getattr(builder.config, "field", None):
            return list(_split_of(files, settings))
        named = set(re.findall(r"[\w.]+", split))  # A split may be test[:10]+validation.
        wanted = [part for part in files if part in named or split == "all"]
        builder.config.data_files = datasets.data_files.DataFilesDict(
            {part: files[part] for part in wanted} or {split: _split_of(files, settings)}
        )
    # The library's checks would fail, as they expect every split.
    builder.download_and_prepare(verification_mode="no_checks")
    return builder.as_dataset(split)


def _open(name: str, settings: Settings) -> Any:
    """Returns a data set, or a list of the plain files that make it up."""
    folder = Path(name)
    if not (folder / "state.json").exists() and not (folder / "dataset_dict.json").exists():
        return _prepare_split(name, settings)
    saved = datasets.load_from_disk(name)
    is_whole = isinstance(saved, datasets.Dataset)
    if settings.subset or (is_whole and settings.split):
        raise InputError(f"{name} was saved without such parts. Drop --subset or --split.")
    return saved if is_whole else _split_of(saved, settings)


def data_set_rows(name: str, settings: Settings) -> Iterator[Row]:
    try:
        data = _open(name, settings)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot open the data set {name}: {cause_of(error)} "
            "Check --dataset, --subset and --split; for a single file, use --prompts."
        ) from None
    if isinstance(data, list):
        for path in data:
            yield from InputFile(Path(path), settings.encoding, 0, settings.quoting == "on").rows()
    else:
        yield from arrow_rows(name, data.with_format("arrow").iter(1024))
