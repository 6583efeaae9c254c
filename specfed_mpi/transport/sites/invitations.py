"""The files of a federation: the coordinator's folder of keys, and each site's invitation."""

import json
import os
import re
import shlex
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Self

import msgspec

from specfed_mpi.errors import InputError
from specfed_mpi.transport.sites import certificates
from specfed_mpi.transport.sites.certificates import Identity

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9][A-Za-z0-9._-]*):([0-9]{1,5})")
_LARGEST_FILE_BYTES = 2**16


class Credentials(msgspec.Struct):
    """What one party needs to prove who it is, and to know the other."""

    address: str  # Sites dial this HOST:PORT.
    authority: str  # This certificate has signed both parties'.
    identity: Identity


class Invitation(Credentials, tag="invitation"):
    @property
    def name(self) -> str:
        return certificates.name_in(self.identity.certificate)

    def check_expiry(self) -> None:
        if (expiry := certificates.expiry_of(self.identity.certificate)) < datetime.now(UTC):
            raise InputError(
                f"The invitation of {self.name} expired on {expiry:%Y-%m-%d}. Ask for a new one."
            )


class CoordinatorKeys(Credentials, tag="coordinator"):
    listen: str  # The coordinator binds this HOST:PORT.
    authority_key: str


def split_address(address: str) -> tuple[str, int]:
    if not (match := _ADDRESS.fullmatch(address)) or not 0 < int(match[2]) < 2**16:
        raise InputError(f"{address!r} is not HOST:PORT, as in hub.example.org:7443.")
    return match[1], int(match[2])


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} is not a site's name. Use up to 63 small letters, digits, - and _."
        )


def _write_secret(path: Path, content: Credentials) -> None:
    """A temporary file is its owner's alone from the start, and replaces an old one whole."""
    with NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
    os.replace(file.name, path)


def read_secret[Kind: Credentials](path: Path, kind: type[Kind]) -> Kind:
    try:
        with path.open("rb") as file:
            mode, data = os.fstat(file.fileno()).st_mode, file.read(_LARGEST_FILE_BYTES)
        content = msgspec.convert(json.loads(data), kind)
        split_address(content.address)
        certificates.expiry_of(content.authority)
        if isinstance(content, Invitation):
            check_name(content.name)  # The site names its log after it.
        if not certificates.is_whole(content.identity):
            raise ValueError("its key does not match its certificate")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError, TypeError, IndexError, RecursionError, msgspec.ValidationError:
        what = "an invitation" if kind is Invitation else "a coordinator's keys"
        raise InputError(f"{path} is damaged, or is not {what}.") from None
    if mode & 0o077:
        raise InputError(
            f"{path} holds a private key, and other users can open it. "
            f"Run: chmod 600 {shlex.quote(str(path))}"
        )
    return content


class FederationFolder:
    """Holds the coordinator's keys, and in members/ the certificate of each site that may join."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not self.exists(path):
            raise InputError(
                f"{path} holds no federation. Make one with: "
                "python -m specfed_mpi.invite NAME --address HOST:PORT --out DIR"
            )
        self.keys = read_secret(path / "coordinator.keys", CoordinatorKeys)

    @staticmethod
    def exists(path: Path) -> bool:
        return (path / "coordinator.keys").exists()

    @classmethod
    def create(cls, path: Path, address: str, listen: str) -> Self:
        path.mkdir(0o700, parents=True, exist_ok=True)
        (path / "members").mkdir(0o700, exist_ok=True)
        authority = certificates.new_authority()
        identity = certificates.for_coordinator(authority)
        keys = CoordinatorKeys(address, authority.certificate, identity, listen, authority.key)
        _write_secret(path / "coordinator.keys", keys)
        return cls(path)

    def listen_on(self, address: str) -> None:
        self.keys.listen = address
        _write_secret(self.path / "coordinator.keys", self.keys)

    def _certificate_path(self, name: str) -> Path:
        check_name(name)
        return self.path / "members" / f"{name}.pem"

    def is_member(self, name: str) -> bool:
        return self._certificate_path(name).exists()

    def invite(self, name: str, days: float) -> Path:
        keys, path = self.keys, self.path / f"{name}.invite"
        record = self._certificate_path(name)
        site = certificates.for_site(Identity(keys.authority_key, keys.authority), name, days)
        _write_secret(path, Invitation(keys.address, keys.authority, site))
        record.write_text(site.certificate)
        return path

    def _tokenizer_path(self, name: str) -> Path:
        return self._certificate_path(name).with_suffix(".tokenizer")

    def last_tokenizer(self, name: str) -> str:
        """A tokenizer takes megabytes, so a site sends it only if it differs from this one."""
        with suppress(OSError, ValueError):
            return self._tokenizer_path(name).read_bytes().decode()
        return ""

    def keep_tokenizer(self, name: str, tokenizer: str) -> None:
        with suppress(OSError):  # The folder may be read-only.
            self._tokenizer_path(name).write_bytes(tokenizer.encode())

    def revoke(self, name: str) -> None:
        self._certificate_path(name).unlink()
        self._tokenizer_path(name).unlink(missing_ok=True)
        (self.path / f"{name}.invite").unlink(missing_ok=True)

    def objection(self, name: str, certificate: str | None = None) -> str | None:
        """Says why a site may not take part, with this certificate or else with its latest one.

        The file is read each time, so that a running job heeds a revocation.
        """
        try:
            latest = self._certificate_path(name).read_text()
            expiry = certificates.expiry_of(latest)
        except FileNotFoundError:
            return "its invitation has been revoked, or was never made"
        except ValueError:
            return "its certificate in the federation's folder is damaged"
        fingerprints = set(map(certificates.fingerprint_of, (latest, certificate or latest)))
        if len(fingerprints) > 1:
            return "its invitation has been revoked, and a newer one made"
        if expiry < datetime.now(UTC):
            return f"its invitation expired on {expiry:%Y-%m-%d}"
        return None
