"""Decides which workers live on which rank. Workers on one base model can share a rank."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

from specfed_mpi.errors import InputError
from specfed_mpi.models.spec import ModelSpec


def _splitting_rules(folder: Path) -> str:
    """Describes how a folder's tokenizer splits text, however its file is laid out."""
    from tokenizers import Tokenizer

    try:
        description = json.loads(Tokenizer.from_file(str(folder / "tokenizer.json")).to_str())
    except Exception:  # The library raises no narrower type. Loading the model names the cause.
        return str(folder)
    added = [(token["id"], token["content"]) for token in description["added_tokens"]]
    return json.dumps([added, *map(description.get, ("model", "normalizer", "pre_tokenizer"))])


def _grouped(workers: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for worker in workers:
        groups[key(worker)].append(worker)
    return list(groups.values())


def sharing_groups(specs: list[ModelSpec]) -> list[list[int]]:
    """Groups the workers that have the same base weights and the same tokenizer."""
    from specfed_mpi.models.checkpoints.files import TOKENIZER_FILES
    from specfed_mpi.models.sharing import find_parts

    keys: dict[ModelSpec, Hashable] = {}
    folders: dict[ModelSpec, Path] = {}
    for spec in set(specs):
        try:
            parts = find_parts(spec)
            keys[spec], folders[spec] = parts.key, parts.files.holder_of(*TOKENIZER_FILES)
        except InputError:  # It may be on a worker's host alone. If not, that worker says so.
            keys[spec], folders[spec] = spec, Path()
    groups = []
    for group in _grouped(range(len(specs)), lambda worker: keys[specs[worker]]):
        if len(distinct := {folders[specs[worker]] for worker in group}) == 1:
            groups.append(group)
        else:
            rules = {folder: _splitting_rules(folder) for folder in distinct}
            groups += _grouped(group, {w: rules[folders[specs[w]]] for w in group}.__getitem__)
    return groups


def place(specs: list[ModelSpec], ranks: int) -> list[list[int]]:
    """Lists the workers of each worker rank. There are more lists than `ranks` if it is too few."""
    if not 0 < ranks < len(specs):
        return [[worker] for worker in range(len(specs))]
    groups = sharing_groups(specs)
    while len(groups) < ranks:
        groups.remove(largest := max(groups, key=len))
        groups += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return sorted(groups)
