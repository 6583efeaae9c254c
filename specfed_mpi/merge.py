"""`python -m specfed_mpi.merge OUT`: joins OUT/shard-I into one run, in OUT itself."""

import sys
from pathlib import Path

from specfed_mpi.command_line import Parser
from specfed_mpi.errors import InputError, exit_code_of
from specfed_mpi.records import folder as folders
from specfed_mpi.records.manifest import (
    Manifest,
    model_difference,
    read_manifest,
    setting_difference,
)


def _finished_shards(parent: Path, found: dict[int, Path]) -> list[tuple[Path, Manifest]]:
    manifests = {number: m for number, path in found.items() if (m := read_manifest(path))}
    if not manifests:
        raise InputError(f"{parent} holds no shard-I folders of a run.")
    newest = min(manifests, key=lambda number: (-manifests[number]["format_version"], number))
    standard = manifests[newest]
    count = int((standard["settings"]["shard"] or "0/0").split("/")[1])
    for number, manifest in manifests.items():
        expected = standard["settings"] | {"shard": f"{number}/{count}"}
        difference = setting_difference(manifest, expected, set())
        difference = difference or model_difference(manifest, standard)
        for key, name in [("prompts", "the prompts differ"), ("date", "the first date differs")]:
            difference = difference or (name if standard[key] != manifest[key] else None)
        if difference:
            raise InputError(f"{found[number]} does not match {found[newest]}: {difference}.")
    if missing := [
        n for n in range(count) if n not in manifests or not folders.is_finished(found[n])
    ]:
        raise InputError(
            f"Shards {', '.join(map(str, missing))} of {count} are missing or unfinished in "
            f"{parent}. Run them, then merge again."
        )
    return [(found[number], manifests[number]) for number in range(count)]


def _join(target: Path, shards: list[tuple[Path, Manifest]]) -> int:
    """Returns the number of samples."""
    standard = max((shard for _, shard in shards), key=lambda shard: shard["format_version"])
    manifest: Manifest = standard | {
        "settings": standard["settings"] | {"shard": None},
        "shards": len(shards),
    }
    manifest["attempts"], sources = [], []
    for path, shard in shards:
        sources.append((path, len(manifest["attempts"])))
        manifest["attempts"] += shard["attempts"]
    with folders.claimed(target, may_hold_shards=True), folders.writing(target):
        for path, _ in shards:
            with folders.claimed(path):  # one at a time, as each lock is an open file
                pass
        folders.begin(target, manifest)
        summary = folders.finish(target, manifest, sources)
        if any(read_manifest(path) != shard for path, shard in shards):
            folders.begin(target, manifest)  # so that it does not pass for finished
            raise InputError(f"A shard of {target} was started during the merge. Merge again.")
    return sum(summary["finish_reasons"].values())


def merge(parent: Path) -> None:
    found = folders.shard_folders(parent)
    runs = {parent: _finished_shards(parent, found)}
    for rank in range(1, len(runs[parent][0][1]["workers"]) + 1):
        members = {number: folders.member_folder(path, rank) for number, path in found.items()}
        if any(map(read_manifest, members.values())):
            target = folders.member_folder(parent, rank)
            runs[target] = _finished_shards(target, members)
    if (earlier := read_manifest(parent)) and "shards" not in earlier:
        raise InputError(f"{parent} holds a run of its own, which a merge would overwrite.")
    for target, shards in runs.items():
        print(f"Merged {len(shards)} shards, {_join(target, shards)} samples, into {target}")


def main() -> None:
    parser = Parser(prog="python -m specfed_mpi.merge", description="Join a run's shards.")
    parser.add_argument("out", type=Path, help="the --out that the shards share")
    merge(parser.parse_args().out)


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
