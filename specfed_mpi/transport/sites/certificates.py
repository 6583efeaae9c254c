"""Makes a federation's X.509 certificates. Its authority signs the coordinator's and each site's.

A site's certificate is good only for a client, so no site can pose as the coordinator.
"""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# Each federation has an authority of its own, so one name serves at any address.
COORDINATOR_NAME = "coordinator.specfed.invalid"
LONGEST_DAYS = 3650
_CLOCK_ERROR = timedelta(days=1)


class Identity(NamedTuple):
    """A private key and its certificate, both as PEM."""

    key: str
    certificate: str


def _issue(
    name: str, days: float, authority: Identity | None, *extensions: x509.ExtensionType
) -> Identity:
    """Without an authority, the certificate signs itself and becomes one."""
    signer = key = ec.generate_private_key(ec.SECP256R1())
    issuer = subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    if authority:
        loaded = serialization.load_pem_private_key(authority.key.encode(), None)
        assert isinstance(loaded, ec.EllipticCurvePrivateKey)
        signer, issuer = loaded, _parsed(authority.certificate).subject
    now, serial = datetime.now(UTC), x509.random_serial_number()
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), serial, now - _CLOCK_ERROR, now + timedelta(days)
    )
    for extension in (x509.BasicConstraints(not authority, None), *extensions):
        builder = builder.add_extension(extension, critical=True)
    pem, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return Identity(
        key.private_bytes(pem, key_format, serialization.NoEncryption()).decode(),
        builder.sign(signer, hashes.SHA256()).public_bytes(pem).decode(),
    )


def new_authority() -> Identity:
    return _issue("The federation's authority", 2 * LONGEST_DAYS, None)


def for_coordinator(authority: Identity) -> Identity:
    name = x509.SubjectAlternativeName([x509.DNSName(COORDINATOR_NAME)])
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return _issue(COORDINATOR_NAME, 2 * LONGEST_DAYS, authority, name, usage)


def for_site(authority: Identity, name: str, days: float) -> Identity:
    return _issue(name, days, authority, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))


def _parsed(certificate: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(certificate.encode())


def name_in(certificate: str) -> str:
    return str(_parsed(certificate).subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)


def expiry_of(certificate: str) -> datetime:
    return _parsed(certificate).not_valid_after_utc


def fingerprint_of(certificate: str) -> str:
    return _parsed(certificate).fingerprint(hashes.SHA256()).hex()


def is_whole(identity: Identity) -> bool:
    """Says whether the key is the certificate's. It raises ValueError if either is not PEM."""
    key = serialization.load_pem_private_key(identity.key.encode(), None)
    return key.public_key() == _parsed(identity.certificate).public_key()
