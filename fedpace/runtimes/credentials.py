"""TLS and the shared token: making them, and reading one side's share."""

import ipaddress
import os
import secrets
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from fedpace.common.errors import InputError

CERTIFICATE, KEY, TOKEN = "certificate.pem", "key.pem", "token"
TOKEN_VARIABLE, FOLDER_VARIABLE = "FEDPACE_TOKEN", "FEDPACE_CREDENTIALS"
VALID_DAYS = 825


@dataclass(frozen=True, repr=False)
class Credentials:
    token: str | None = None
    certificate: bytes | None = None
    key: bytes | None = None

    def __post_init__(self) -> None:
        token = self.token
        if token is not None and not (token and token.isascii() and token.isprintable()):
            raise InputError("A token is one line of ASCII text, and not empty.")

    @classmethod
    def read(cls, folder: str | Path | None, *, with_key: bool) -> Self:
        """Without a folder there is no TLS, and a token only if the environment has one."""
        if folder is None:
            return cls(os.environ.get(TOKEN_VARIABLE) or None)
        path = Path(folder)
        try:
            token = (path / TOKEN).read_text(encoding="utf-8-sig").strip()
            certificate = (path / CERTIFICATE).read_bytes()
            key = (path / KEY).read_bytes() if with_key else None
            # gRPC would report a damaged file only as a failure to connect.
            check = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            check.load_verify_locations(path / CERTIFICATE)
            if with_key:
                check.load_cert_chain(path / CERTIFICATE, path / KEY, password="")
        except (ssl.SSLError, UnicodeDecodeError) as error:
            raise InputError(f"The credentials in {path} are damaged: {error}.") from error
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename}: {error.strerror}. Give the "
                f"{'server' if with_key else 'node'} folder that `fedpace credentials` made."
            ) from error
        return cls(token, certificate, key)


def create(folder: Path, hosts: list[str]) -> None:
    """Write server/ and node/. Nodes trust this one self-signed certificate and no other."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def alternative_name(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            if not host.isascii() or not host or set(host) & set(":/ ,"):
                raise InputError(f"{host!r} is no host name or address. Give no port.") from None
            return x509.DNSName(host)

    names = [alternative_name(h) for h in dict.fromkeys([*hosts, "localhost", "127.0.0.1", "::1"])]
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fedpace server")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=VALID_DAYS))
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    shared = {CERTIFICATE: certificate.public_bytes(pem), TOKEN: secrets.token_hex(32).encode()}
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    sides = {folder / "server": shared | {KEY: private}, folder / "node": shared}
    if any(side.exists() for side in sides):
        raise InputError(f"{folder} already holds credentials. Choose another folder.")
    for side, files in sides.items():
        side.mkdir(mode=0o700, parents=True)
        for name, content in files.items():
            (side / name).touch(mode=0o600)
            (side / name).write_bytes(content)
