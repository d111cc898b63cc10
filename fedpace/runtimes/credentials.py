"""The credentials of one server or node: reading them, and requiring them."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fedpace.common.errors import InputError
from fedpace.runtimes import address

if TYPE_CHECKING:
    from fedpace.runtimes.certificates import Subject

AUTHORITY, CERTIFICATE, KEY = "authority.pem", "certificate.pem", "key.pem"
TOKEN_VARIABLE, FOLDER_VARIABLE = "FEDPACE_TOKEN", "FEDPACE_CREDENTIALS"
VALID_DAYS = 825
SERVER = "server"
SHARED = "node"
"""The name of the certificate that any number of nodes may share. It stands for no site."""


@dataclass(frozen=True, repr=False)
class Tls:
    """One side's files for mutual TLS."""

    folder: Path
    authority: bytes
    certificate: bytes
    key: bytes
    subject: "Subject"

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a folder that `fedpace credentials` made."""
        from fedpace.runtimes.certificates import Subject

        refuse_token(folder)
        try:
            authority, certificate, key = (
                (folder / name).read_bytes().decode("utf-8-sig").encode()
                for name in (AUTHORITY, CERTIFICATE, KEY)
            )
            # gRPC would report a damaged file only as a failure to connect.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                folder / CERTIFICATE, folder / KEY, password=""
            )
            Subject.of(authority)
            return cls(folder, authority, certificate, key, Subject.of(certificate))
        except (ssl.SSLError, ValueError) as error:
            is_mismatch = "KEY_VALUES_MISMATCH" in str(error)
            cause = f"{KEY} is not the key of {CERTIFICATE}" if is_mismatch else "a file is damaged"
            raise InputError(
                f"The credentials in {folder} cannot be used: {cause}. Copy them again."
            ) from error
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename}: {error.strerror}. Give the server's or a site's "
                f"folder from `fedpace credentials`, with its {AUTHORITY}, {CERTIFICATE} and {KEY}."
            ) from error

    @property
    def site(self) -> str | None:
        """The name of the site that the certificate stands for, if any."""
        return None if self.subject.name in (SERVER, SHARED) else self.subject.name

    def problem(self) -> str | None:
        """Return why no peer would accept the certificate, as far as its files can tell."""
        from fedpace.runtimes.certificates import is_signed_by

        if not is_signed_by(self.certificate, self.authority):
            return f"{self.folder / CERTIFICATE} was not signed by the {AUTHORITY} beside it"
        if self.subject.has_expired:
            return f"{self.folder / CERTIFICATE} expired on {self.subject.expires:%Y-%m-%d}"
        return None


@dataclass(frozen=True, repr=False)
class Credentials:
    """What admits a node: a certificate, or without TLS a shared token, or nothing."""

    token: str | None = None
    tls: Tls | None = None

    def __post_init__(self) -> None:
        token = self.token
        if token is not None and not (token and token.isascii() and token.isprintable()):
            raise InputError("A token must be one line of ASCII text, and not empty.")

    @classmethod
    def read(cls, folder: str | Path | None) -> Self:
        """Read a credentials folder. Without one, use no TLS, and $FEDPACE_TOKEN if it is set."""
        if folder is None:
            return cls(os.environ.get(TOKEN_VARIABLE) or None)
        return cls(tls=Tls.read(Path(folder)))


def refuse_token(folder: Path) -> None:
    """Refuse the credentials of fedpace 0.4 or earlier, and say how to replace them."""
    if (folder / "token").exists() and not (folder / AUTHORITY).exists():
        raise InputError(
            f"{folder} holds a shared token from fedpace 0.4 or earlier, and each side now needs a "
            "certificate. Run `fedpace credentials NEW --host HOST --site NAME` with a --site for "
            "each site, and give each its new folder. A run goes on with `fedpace resume RUN "
            "--credentials NEW/server`."
        )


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
