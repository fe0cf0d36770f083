"""A certificate authority for TLS on loopback."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tests.support.janitor import scratch_directory
from tests.support.ports import HOST


@dataclass(frozen=True)
class KeyPair:
    """The paths of a certificate and its private key, both PEM."""

    cert: Path
    key: Path


class Certificates:
    """A new authority (`ca`), with a `server` and a `client` pair that it has signed.

    A `sparse` one leaves out key usage and key ids, as Google Cloud's Redis does.
    """

    def __init__(self, *, sparse: bool = False) -> None:
        self._sparse = sparse
        self.directory = scratch_directory("tls")
        # Servers that run as another user read these too.
        self.directory.chmod(0o755)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"Test authority {self.directory.name}")
        signs_certificates = x509.KeyUsage(
            False, False, False, False, False, True, True, False, False
        )
        authority = self._draft(self._name, self._key, timedelta(days=2)).add_extension(
            x509.BasicConstraints(ca=True, path_length=0), critical=True
        )
        if not sparse:
            authority = authority.add_extension(signs_certificates, critical=True)
        self.ca = self._write("ca", authority, self._key).cert
        self.server = self.issue("server")
        self.client = self.issue("client")

    def issue(
        self, name: str, hosts: Sequence[str] = ("localhost",), *, expired: bool = False
    ) -> KeyPair:
        """Sign a pair for 127.0.0.1 and `hosts`, good for either end. It replaces any of `name`."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = [_alternative_name(host) for host in (HOST, *hosts)]
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        draft = (
            self._draft(_name(name), key, timedelta(hours=-1 if expired else 24))
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        if not self._sparse:
            draft = draft.add_extension(issuer, critical=False)
        return self._write(name, draft, key)

    def _draft(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, remaining: timedelta
    ) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        return x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + remaining,
        ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)

    def _write(
        self, name: str, draft: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey
    ) -> KeyPair:
        pair = KeyPair(self.directory / f"{name}.crt", self.directory / f"{name}.key")
        pem = serialization.Encoding.PEM
        pair.cert.write_bytes(draft.sign(self._key, hashes.SHA256()).public_bytes(pem))
        pair.key.write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return pair


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
