"""Claims a run's folder, and finishes it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import IO, Any

from specfed_mpi.errors import InputError, JobEnd
from specfed_mpi.records import manifest as manifests
from specfed_mpi.records import summary as summaries
from specfed_mpi.records.atomic import TEMPORARY_SUFFIX, write_json
from specfed_mpi.records.batch_output import write_batch_output
from specfed_mpi.records.generations import write_in_order
from specfed_mpi.records.manifest import Manifest, read_manifest
from specfed_mpi.records.metrics import merge_metrics
from specfed_mpi.records.teacher import write_teacher_file

LOCK = ".lock"
_PRIVATE_LOCK = ".lock-private"
# This is a link whose target is the date, since a link is made in one step or not at all.
_DATE = ".first-date"
_SCRATCH_FILES = {LOCK, _PRIVATE_LOCK, _DATE, manifests.FILE_NAME + TEMPORARY_SUFFIX}


def new_folder() -> Path:
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        folder = Path("runs", stamp if number == 1 else f"{stamp}-{number}")
        with _claiming(folder), suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def shard_folders(parent: Path) -> dict[int, Path]:
    found = {path.name.removeprefix("shard-"): path for path in parent.glob("shard-*/")}
    return {int(number): path for number, path in found.items() if number.isdecimal()}


def member_folder(folder: Path, rank: int) -> Path:
    return folder / f"member-{rank}"


@contextmanager
def _claiming(folder: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise InputError(
            f"Another job is using {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from None


def _refuse_foreign(folder: Path, may_hold_shards: bool) -> None:
    if not folder.is_dir() or read_manifest(folder):
        return
    shards = {path.name for path in shard_folders(folder).values()} if may_hold_shards else set()
    if foreign := sorted({path.name for path in folder.iterdir()} - _SCRATCH_FILES - shards):
        raise InputError(
            f"{folder} holds '{foreign[0]}' and is not this run's folder. Choose another --out."
        )


def _try_lock(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.lockf(file, kind | fcntl.LOCK_NB)  # On GPFS, flock would span one node only.
    except BlockingIOError, PermissionError:  # POSIX allows either for a lock that is taken.
        return False
    return True


def _lock(folder: Path, open_files: ExitStack) -> None:
    """Keeps other jobs out of the folder until `open_files` is closed.

    Anyone who can read LOCK can hold a read lock on it, which must not stop a job. The job then
    takes a read lock too, and excludes jobs that do the same with a file that others cannot read.
    """
    public = open_files.enter_context((folder / LOCK).open("a+b"))
    if _try_lock(public, fcntl.LOCK_EX):
        return
    if _try_lock(public, fcntl.LOCK_SH):
        descriptor = os.open(folder / _PRIVATE_LOCK, os.O_WRONLY | os.O_CREAT, 0o622)
        if _try_lock(open_files.enter_context(os.fdopen(descriptor, "wb")), fcntl.LOCK_EX):
            return
    raise BlockingIOError


@contextmanager
def claimed(folder: Path, may_hold_shards: bool = False, is_ours: bool = False) -> Iterator[None]:
    """The kernel drops the lock when a job dies, so there is never one to clear by hand."""
    with ExitStack() as open_files:
        with _claiming(folder):
            _refuse_foreign(folder, may_hold_shards)
            is_ours = is_ours or not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            _lock(folder, open_files)
        try:
            yield
        finally:
            if is_ours and os.listdir(folder) == [LOCK]:  # a refused job leaves nothing behind
                with suppress(OSError):
                    (folder / LOCK).unlink()
                    folder.rmdir()


def check_shard_parent(parent: Path) -> None:
    with _claiming(parent):
        _refuse_foreign(parent, may_hold_shards=True)
    if read_manifest(parent) and not shard_folders(parent):
        raise InputError(f"{parent} holds a run without shards. Choose another --out.")


def shared_date(parent: Path, today: str) -> str:
    """Returns the date of whichever shard started first."""
    with _claiming(parent), suppress(FileExistsError):
        (parent / _DATE).symlink_to(today)
    return os.readlink(parent / _DATE)


def is_finished(folder: Path) -> bool:
    return (folder / summaries.FILE_NAME).exists()


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JobEnd(
            f"Cannot write to {folder}: {error.strerror or error}. Finished generations are saved. "
            f"Fix the cause, then run the same command with the same --out to resume."
        ) from None


def begin(folder: Path, manifest: Manifest) -> None:
    (folder / summaries.FILE_NAME).unlink(missing_ok=True)
    write_json(folder / manifests.FILE_NAME, manifest)


def finish(folder: Path, manifest: Manifest, sources: list[tuple[Path, int]]) -> dict[str, Any]:
    """Every step can be repeated after a crash. The summary comes last, and marks the run done."""
    write_in_order([source for source, _ in sources], folder)
    latest = {name: manifest["attempts"][-1][name] for name in ("hosts", "versions")}
    merge_metrics(sources, folder, manifest | latest)
    if manifest["has_requests"]:
        write_batch_output(folder, manifest)
    if top_k := manifest["settings"]["teacher_top_k"]:
        write_teacher_file(folder, top_k)
    summary = summaries.summarize(folder, manifest)
    write_json(folder / summaries.FILE_NAME, summary)
    return summary
