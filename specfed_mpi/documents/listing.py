"""Finds a corpus's files, and a digest of each one's content."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from specfed_mpi.documents.faults import Faults, Unusable
from specfed_mpi.documents.progress import ProgressLines
from specfed_mpi.documents.readers import reader_of

_HIDDEN_PREFIXES = (".", "~$")  # Office names its lock files ~$NAME.
_HIDDEN_BY_WINDOWS = {"thumbs.db", "desktop.ini"}
# File systems round times, by up to 2 s. A file this new can change again and keep its stamp.
SETTLING_NANOSECONDS = 2 * 10**9


class DocumentFile(NamedTuple):
    name: str  # relative to the corpus
    path: str
    digest: str


def digest_of(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _walk(root: Path, faults: Faults) -> Iterator[tuple[str, str, os.stat_result]]:
    """Yields each file's name, path and status, in an order that depends only on the names."""
    # A link to a folder above the corpus is a loop too, and would bring in the corpus's neighbours.
    seen_folders = {(above.st_dev, above.st_ino) for above in map(os.stat, root.resolve().parents)}
    pending = [("" if root.is_dir() else root.name, str(root))]
    while pending:
        relative, path = pending.pop()
        # A file's name need not be valid UTF-8, but a passage's name must be.
        name = os.fsencode(relative).decode(errors="backslashreplace")
        try:
            status = os.stat(path)
            if not stat.S_ISDIR(status.st_mode):
                yield name, path, status
            elif (status.st_dev, status.st_ino) not in seen_folders:
                seen_folders.add((status.st_dev, status.st_ino))
                pending += [
                    (os.path.join(relative, child), os.path.join(path, child))
                    for child in sorted(os.listdir(path), reverse=True)
                    if not child.startswith(_HIDDEN_PREFIXES)
                    and child.lower() not in _HIDDEN_BY_WINDOWS
                ]
        except OSError as error:
            faults.add(name or ".", Unusable.from_system(error))


def list_files(
    root: Path, known_digests: dict[str, str], faults: Faults, progress: ProgressLines
) -> tuple[list[DocumentFile], dict[str, str]]:
    """Returns the files, and the `known_digests` for the next call.

    `known_digests` maps a file's stamp to its digest, so that an untouched file is not read.
    A stamp includes the ctime, which no program can restore after a change.
    """
    files: list[DocumentFile] = []
    digests: dict[str, str] = {}
    settled_before = time.time_ns() - SETTLING_NANOSECONDS
    for name, path, status in _walk(root, faults):
        progress.report("Checked {} files for changes", len(files))
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {name}"
        try:
            if not stat.S_ISREG(status.st_mode):
                raise Unusable("Is a pipe, a socket or a device. Save its text in a file.")
            reader_of(name)
            files.append(DocumentFile(name, path, known_digests.get(stamp) or digest_of(path)))
        except Unusable as fault:
            faults.add(name, fault)
        except OSError as error:
            faults.add(name, Unusable.from_system(error))
        else:
            if status.st_ctime_ns < settled_before:
                digests[stamp] = files[-1].digest
    return files, digests
