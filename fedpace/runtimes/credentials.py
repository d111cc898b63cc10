"""The TLS certificate and the shared token: creating them, reading them and requiring them."""

import ipaddress
import os
import secrets
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from fedpace.common.errors import InputError
from fedpace.runtimes import address
from fedpace.server.storage.run_record import Runtime

CERTIFICATE, KEY, TOKEN = "certificate.pem", "key.pem", "token"
TOKEN_VARIABLE, FOLDER_VARIABLE = "FEDPACE_TOKEN", "FEDPACE_CREDENTIALS"
VALID_DAYS = 825


@dataclass(frozen=True, repr=False)
class Credentials:
    """The token, the server's certificate and, on the server, its private key."""

    token: str | None = None
    certificate: bytes | None = None
    key: bytes | None = None

    def __post_init__(self) -> None:
        token = self.token
        if token is not None and not (token and token.isascii() and token.isprintable()):
            raise InputError("A token must be one line of ASCII text, and not empty.")

    @classmethod
    def read(cls, folder: str | Path | None, *, with_key: bool) -> Self:
        """Read a credentials folder. Without one, use no TLS, and $FEDPACE_TOKEN if it is set."""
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
            raise InputError(
                f"The credentials in {path} are damaged: {error}. Copy them again."
            ) from error
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename}: {error.strerror}. Give the "
                f"{'server' if with_key else 'node'} folder that `fedpace credentials` made."
            ) from error
        return cls(token, certificate, key)


def create(folder: Path, hosts: list[str]) -> None:
    """Write new credentials to server/ and node/. Nodes trust only this self-signed certificate."""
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


def require_tls(host_port: str, has_credentials: bool, insecure: bool) -> None:
    """Refuse a non-loopback address without TLS, unless `insecure` allows it."""
    if has_credentials and insecure:
        raise InputError("--credentials turns TLS on, and --insecure turns it off. Give one.")
    if not (address.is_loopback(host_port) or has_credentials or insecure):
        raise InputError(
            f"{host_port} is beyond this machine, and without TLS anybody on the network could "
            "read or poison the model. Give --credentials, from `fedpace credentials`, or "
            "--insecure on a network that you trust."
        )


def server_runtime(
    nodes: int | None, listen: str, credentials: str | None, insecure: bool
) -> Runtime:
    """Check a server's security flags, and return the `Runtime` that records them."""
    require_tls(listen, bool(credentials), insecure)
    has_token = bool(os.environ.get(TOKEN_VARIABLE))
    return Runtime(
        on="server",
        nodes=nodes,
        listen=listen,
        credentials=credentials,
        has_token=has_token,
        insecure=insecure,
    )


def check_no_weaker(before: Runtime, after: Runtime, insecure: bool) -> None:
    """Refuse to resume a run without the TLS or the token it had, unless `insecure` allows it."""
    if before.on != "server" or after.credentials or insecure:
        return
    if before.credentials:
        raise InputError("The run had TLS. Give --credentials, or --insecure to resume without it.")
    if before.has_token is not False and not after.has_token:
        had = "had" if before.has_token else "may have had"
        raise InputError(
            f"The run {had} a token. Set {TOKEN_VARIABLE} again, or give --insecure to admit "
            "any node."
        )
