"""Reads rows through the `datasets` library."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from specfed_mpi.errors import InputError, first_line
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


def _open(name: str, settings: Settings) -> Any:
    """A data set, or a list of the plain files that make it up."""
    folder = Path(name)
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        saved = datasets.load_from_disk(name)
        is_whole = isinstance(saved, datasets.Dataset)
        if settings.subset or (is_whole and settings.split):
            raise InputError(f"{name} was saved without such parts. Drop --subset or --split.")
        return saved if is_whole else _split_of(saved, settings)
    if folder.is_dir():
        builder = datasets.load_dataset_builder(name, settings.subset)
        # The library guesses types in text files, which turns NA into nothing and 007 into 7.
        if builder.name in ("csv", "json", "text") and not getattr(builder.config, "field", None):
            return list(_split_of(builder.config.data_files, settings))
    return datasets.load_dataset(name, settings.subset, split=settings.split or "test")


def data_set_rows(name: str, settings: Settings) -> Iterator[Row]:
    try:
        data = _open(name, settings)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot open the data set {name}: {first_line(error)} "
            "Check --dataset, --subset and --split; for a single file, use --prompts."
        ) from None
    if isinstance(data, list):
        for path in data:
            yield from InputFile(Path(path), settings.encoding, 0, settings.quoting == "on").rows()
    else:
        batches = data.with_format("arrow").iter(1024)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Row(f"{name}, row {number}", row)
