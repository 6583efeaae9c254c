"""Keeps indexes between runs, in a folder that only its owner can read.

    secret                        the key of every HMAC
    versions/VERSION              the files and the method of a version
    indexes/PATH/digests          each file's digest, by its stamp
    indexes/PATH/METHOD-CONTENT/  an entry: the passages, or a search index over them

The names in capitals are hashes.
"""

import fcntl
import hashlib
import hmac
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from specfed_mpi.documents.progress import ProgressLines
from specfed_mpi.records.atomic import replacing

_SECONDS_BETWEEN_TRIES = 0.05
_CHECKSUM = "checksum"


def cache_folder() -> Path:
    """The XDG specification says to ignore a relative XDG_CACHE_HOME."""
    home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (home if home.is_absolute() else Path.home() / ".cache") / "specfed_mpi" / "documents"


def _private_folder(path: Path) -> Path:
    path.mkdir(0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    return path


@contextmanager
def _locked(folder: Path, progress: ProgressLines) -> Iterator[None]:
    """The system releases the lock of a process that is killed."""
    with (folder / "lock").open("w") as file:
        os.fchmod(file.fileno(), 0o600)
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                progress.report("Waiting for another process that is indexing the documents")
                time.sleep(_SECONDS_BETWEEN_TRIES)
        yield


def write_record(path: Path, value: Any) -> None:
    """Writes JSON below a line with its checksum."""
    body = json.dumps(value).encode()
    with replacing(path) as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(xxhash.xxh3_128_hexdigest(body).encode() + b"\n" + body)


def read_record(path: Path) -> Any:
    """Returns None if the record is missing or damaged."""
    checksum, _, body = (path.read_bytes() if path.is_file() else b"").partition(b"\n")
    return json.loads(body) if xxhash.xxh3_128_hexdigest(body).encode() == checksum else None


def _checksums(entry: Path) -> dict[str, str]:
    checksums = {}
    for path in entry.iterdir():
        if path.name != _CHECKSUM:
            with path.open("rb") as file:
                hasher: Any = xxhash.xxh3_128
                checksums[path.name] = hashlib.file_digest(file, hasher).hexdigest()
    return checksums


class IndexFolder:
    """The entries of one corpus path. Only the holder of the folder's lock uses them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.digests_path = folder / "digests"

    def find(self, method: str, content: str = "*") -> Path | None:
        """Returns an undamaged entry, of any content unless one is given."""
        entries = sorted(self._folder.glob(f"{method}-{content}"))
        return next((e for e in entries if read_record(e / _CHECKSUM) == _checksums(e)), None)

    @contextmanager
    def writing(self, method: str, content: str) -> Iterator[Path]:
        """Yields an empty entry. Once it is complete, it replaces the method's other entries."""
        entry = self._folder / f"{method}-{content}"
        if entry.exists():
            shutil.rmtree(entry)
        yield _private_folder(entry)
        for path in entry.iterdir():
            path.chmod(0o600)
        write_record(entry / _CHECKSUM, _checksums(entry))
        for older in set(self._folder.glob(f"{method}-*")) - {entry}:
            shutil.rmtree(older)

    def remove_all_but(self, content: str) -> None:
        for entry in self._folder.glob("*-*"):
            if not entry.name.endswith(f"-{content}"):
                shutil.rmtree(entry)


class Cache:
    def __init__(self, folder: Path, progress: ProgressLines) -> None:
        self._folder, self._progress = _private_folder(folder), progress
        with _locked(folder, progress):
            if not (secret := read_record(folder / "secret")):
                secret = secrets.token_hex(32)
                write_record(folder / "secret", secret)
        self._secret = bytes.fromhex(secret)

    def sign(self, *values: Any) -> str:
        """Returns an HMAC, with which only the secret's holder can test a guess at the values."""
        message = json.dumps(values, sort_keys=True).encode()
        return hmac.new(self._secret, message, "sha256").hexdigest()[:32]

    @contextmanager
    def index_folder(self, corpus_path: Path) -> Iterator[IndexFolder]:
        indexes = _private_folder(self._folder / "indexes")
        folder = _private_folder(indexes / xxhash.xxh3_128_hexdigest(os.fsencode(corpus_path)))
        with _locked(folder, self._progress):
            yield IndexFolder(folder)

    def _version_path(self, version: str) -> Path:
        """A version comes from another machine. Once it is signed, it cannot name another path."""
        return _private_folder(self._folder / "versions") / self.sign("record", version)

    def remember_version(self, version: str, description: Any) -> None:
        path = self._version_path(version)
        with _locked(self._folder, self._progress):
            if read_record(path) is None:
                write_record(path, description)

    def recall_version(self, version: str) -> Any:
        return read_record(self._version_path(version))
