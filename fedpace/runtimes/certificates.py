"""Keys, X.509 certificates and signing requests, as PEM."""

import ipaddress
import secrets
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedpace.common.errors import InputError

PEM = serialization.Encoding.PEM
AUTHORITY_DAYS = 7305


def new_key() -> bytes:
    """Return a new private key."""
    key, unencrypted = ec.generate_private_key(ec.SECP256R1()), serialization.NoEncryption()
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, unencrypted)


def public_key(key: bytes) -> CertificatePublicKeyTypes:
    """Return the public half of a private key."""
    return _private(key).public_key()


def signing_request(name: str, key: bytes) -> bytes:
    """Return a request for a certificate of that name, which does not reveal the key."""
    request = x509.CertificateSigningRequestBuilder(_subject(name))
    return request.sign(_private(key), hashes.SHA256()).public_bytes(PEM)


def read_request(pem: bytes) -> tuple[str, CertificatePublicKeyTypes]:
    """Return a request's name and public key. Raise ValueError if it is not a valid one."""
    request = x509.load_pem_x509_csr(pem)
    if not request.is_signature_valid:
        raise ValueError("its signature is wrong")
    return _name_in(request.subject), request.public_key()


class Subject(NamedTuple):
    """What a certificate says of its holder."""

    name: str
    serial: str
    expires: datetime
    hosts: list[str]

    @classmethod
    def of(cls, pem: bytes) -> Self:
        """Read a certificate."""
        found = x509.load_pem_x509_certificate(pem)
        hosts = [
            str(host.value)
            for extension in found.extensions
            if isinstance(extension.value, x509.SubjectAlternativeName)
            for host in extension.value
        ]
        serial = f"{found.serial_number:x}"
        return cls(_name_in(found.subject), serial, found.not_valid_after_utc, hosts)

    @property
    def has_expired(self) -> bool:
        """Whether the certificate is past its end."""
        return self.expires < datetime.now(UTC)


def is_signed_by(certificate: bytes, authority: bytes) -> bool:
    """Return whether that authority issued a certificate."""
    issued, issuer = map(x509.load_pem_x509_certificate, (certificate, authority))
    try:
        issued.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


class Authority(NamedTuple):
    """A certificate authority."""

    certificate: bytes
    key: bytes

    @classmethod
    def new(cls) -> Self:
        """Return an authority with a new key."""
        key, name = new_key(), _subject(f"fedpace authority {secrets.token_hex(4)}")
        builder = _builder(name, name, public_key(key), AUTHORITY_DAYS)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
        return cls(builder.sign(_private(key), hashes.SHA256()).public_bytes(PEM), key)

    def issue(
        self, name: str, key: CertificatePublicKeyTypes, days: int, hosts: list[str] | None = None
    ) -> bytes:
        """Return a certificate. Only one with `hosts` can be a server's."""
        issuer = x509.load_pem_x509_certificate(self.certificate).subject
        # The server is also a client, of its own health check.
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH] + [ExtendedKeyUsageOID.SERVER_AUTH] * bool(hosts)
        builder = (
            _builder(_subject(name), issuer, key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
            .add_extension(x509.ExtendedKeyUsage(uses), False)
        )
        if hosts:
            names = x509.SubjectAlternativeName(list(map(_host_name, hosts)))
            builder = builder.add_extension(names, False)
        return builder.sign(_private(self.key), hashes.SHA256()).public_bytes(PEM)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: CertificatePublicKeyTypes, days: int
) -> x509.CertificateBuilder:
    # From yesterday, for machines whose clocks are behind.
    start, end = (datetime.now(UTC) + timedelta(days=offset) for offset in (-1, days))
    return x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), start, end)


def _private(key: bytes) -> ec.EllipticCurvePrivateKey:
    loaded = serialization.load_pem_private_key(key, None)
    if not isinstance(loaded, ec.EllipticCurvePrivateKey):
        raise ValueError("it is not an elliptic-curve key")
    return loaded


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _name_in(subject: x509.Name) -> str:
    (name,) = subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(name.value)


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host.isascii() or not host or set(host) & set(":/ ,"):
            raise InputError(f"{host!r} is no host name or address. Give no port.") from None
        return x509.DNSName(host)
