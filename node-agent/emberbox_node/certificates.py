"""Creates keys and X.509 certificates."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

BACKDATED = timedelta(days=1)
"""How long before its issue a certificate is valid, for machines whose clocks are behind."""

_PEM = serialization.Encoding.PEM
_CAN_SIGN = [
    x509.BasicConstraints(True, 0),
    x509.KeyUsage(False, False, False, False, False, True, True, False, False),
]


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_text(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        _PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )


@dataclass(frozen=True)
class Credential:
    """A certificate with its private key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def read(cls, certificate: bytes, key: bytes) -> Self:
        private = serialization.load_pem_private_key(key, None)
        if not isinstance(private, ec.EllipticCurvePrivateKey):
            raise ValueError("not an elliptic-curve key")
        return cls(x509.load_pem_x509_certificate(certificate), private)

    @property
    def text(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    @property
    def issued_at(self) -> datetime:
        return self.certificate.not_valid_before_utc + BACKDATED

    @property
    def expires_at(self) -> datetime:
        return self.certificate.not_valid_after_utc


def authority(name: str, now: datetime, lifetime: timedelta) -> Credential:
    return _issue(None, _name(name), _CAN_SIGN, now, lifetime)


def derived_authority(name: str, secret: bytes) -> Credential:
    """The same name and secret always give the same certificate, so it need not be stored."""
    key = ec.derive_private_key(int.from_bytes(secret) % (1 << 255) + 1, ec.SECP256R1())
    return _issue(None, _name(name), _CAN_SIGN, datetime(2020, 1, 2, tzinfo=UTC), timedelta(days=36500), key)


def client(
    issuer: Credential, name: str, now: datetime, lifetime: timedelta, group: str | None = None
) -> Credential:
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
    return _issue(issuer, _name(name, group), [usage], now, lifetime)


def server(
    issuer: Credential,
    name: str,
    now: datetime,
    lifetime: timedelta,
    hosts: Sequence[str],
    is_client_too: bool = False,
) -> Credential:
    names = [
        x509.IPAddress(ipaddress.ip_address(host))
        if host.replace(".", "").isdecimal()
        else x509.DNSName(host)
        for host in hosts
    ]
    usage = x509.ExtendedKeyUsage(
        [ExtendedKeyUsageOID.SERVER_AUTH] + [ExtendedKeyUsageOID.CLIENT_AUTH] * is_client_too
    )
    return _issue(issuer, _name(name), [usage, x509.SubjectAlternativeName(names)], now, lifetime)


def _issue(
    issuer: Credential | None,
    subject: x509.Name,
    extensions: Sequence[x509.ExtensionType],
    now: datetime,
    lifetime: timedelta,
    key: ec.EllipticCurvePrivateKey | None = None,
) -> Credential:
    key = key or new_key()
    key_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    signer, issuer_name = (issuer.key, issuer.certificate.subject) if issuer else (key, subject)
    serial_number = int.from_bytes(key_id.digest) >> 1
    builder = x509.CertificateBuilder(issuer_name, subject, key.public_key(), serial_number, None, None)
    builder = builder.not_valid_before(now - BACKDATED).not_valid_after(now + lifetime)
    for extension in (
        *extensions,
        key_id,
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return Credential(builder.sign(signer, hashes.SHA256(), ecdsa_deterministic=True), key)


def _name(common_name: str, group: str | None = None) -> x509.Name:
    groups = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group)] if group else []
    return x509.Name([*groups, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
