"""The folder of `fedpace credentials`: an authority, and the certificates that it has issued."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from fedpace.common.errors import InputError, short_list
from fedpace.common.files import locked_folder, write_atomically, write_record
from fedpace.runtimes import certificates, site_list
from fedpace.runtimes.certificates import Authority, Subject
from fedpace.runtimes.credentials import (
    AUTHORITY,
    CERTIFICATE,
    KEY,
    SERVER,
    SHARED,
    VALID_DAYS,
    refuse_token,
)
from fedpace.runtimes.site_list import Issued, SiteList

AUTHORITY_FOLDER, REQUEST = "authority", "request.pem"
LOOPBACK = "localhost", "127.0.0.1", "::1"
NAME_BYTES, REQUEST_BYTES = 64, 2**16

Files = dict[str, bytes]


class CredentialsFolder:
    """Changes to a credentials folder, of which none is written unless all are valid."""

    def __init__(self, path: Path, days: int) -> None:
        self._path, self._days, self._pending = path, days, dict[str, Files]()
        self.is_new = not (path / AUTHORITY_FOLDER).exists()
        if self.is_new:
            refuse_token(path / SERVER)
            if (path / SERVER).exists():
                raise InputError(
                    f"{path} has no folder {AUTHORITY_FOLDER}, whose key signs certificates. Put "
                    "it back, or choose another folder."
                )
            self._authority, self._sites = Authority.new(), SiteList()
            self._pending[AUTHORITY_FOLDER] = dict(
                zip((CERTIFICATE, KEY), self._authority, strict=True)
            )
        else:
            files = (path / AUTHORITY_FOLDER / name for name in (CERTIFICATE, KEY))
            self._authority = Authority._make(file.read_bytes() for file in files)
            self._sites = SiteList.read(path / SERVER)

    def certify_server(self, hosts: Sequence[str]) -> None:
        """Give the server a new certificate, for those hosts and any that it had."""
        old = self._path / SERVER
        key = certificates.new_key() if self.is_new else (old / KEY).read_bytes()
        known = LOOPBACK if self.is_new else Subject.of((old / CERTIFICATE).read_bytes()).hosts
        names = list(dict.fromkeys([*hosts, *known]))
        issued = self._authority.issue(SERVER, certificates.public_key(key), self._days, names)
        self._pending[SERVER] = self._files(issued) | {KEY: key}

    def add(self, name: str) -> str:
        """Make a key and a certificate for a site, and return the name of its folder."""
        key = certificates.new_key()
        name = self._certify(name, certificates.public_key(key))
        self._pending[name][KEY] = key
        return name

    def sign(self, name: str, request: Path) -> str:
        """Make a certificate for a site that keeps its own key."""
        try:
            with request.open("rb") as file:
                asked, key = certificates.read_request(file.read(REQUEST_BYTES))
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is no valid request"
            raise InputError(
                f"Cannot sign {request}: {cause}. Give the {REQUEST} that the site made with "
                "--request."
            ) from error
        if checked_name(asked) != checked_name(name):
            raise InputError(
                f"{request} asks for the name {asked!r}, and --site says {name!r}. Correct one."
            )
        return self._certify(name, key)

    def revoke(self, name: str) -> None:
        """Revoke every certificate that a site has."""
        names, name = {each.name for each in self._sites.certificates}, _normalized(name)
        if name not in names:
            hint = f"Its sites are {short_list(sorted(names))}." if names else "Check the folder."
            raise InputError(f"{self._path} has no site {name!r} to revoke. {hint}")
        for each in self._sites.certificates:
            each.revoked |= each.name == name

    def write(self) -> None:
        """Write the changes. The list goes first, so that any certificate can be revoked."""
        (self._path / SERVER).mkdir(0o700, exist_ok=True)
        write_record(self._path / SERVER / site_list.FILE_NAME, self._sites)
        for name, files in self._pending.items():
            _write_private(self._path / name, files)
            if KEY not in files:
                # It belongs to an earlier certificate, and would replace the site's own key.
                (self._path / name / KEY).unlink(missing_ok=True)

    def _certify(self, name: str, key: CertificatePublicKeyTypes) -> str:
        name = name if name == SHARED else checked_name(name)
        for each in self._sites.certificates:
            is_same = each.name.casefold() == name.casefold()
            if is_same and (each.name != name or not each.problem):
                raise InputError(
                    f"{self._path} already has the site {each.name!r}. To replace its "
                    "certificate, give that name to both --revoke and --site."
                )
        is_known = any(each.name == name for each in self._sites.certificates)
        if not is_known and (self._path / name).exists():
            raise InputError(
                f"{self._path / name} already exists. Move it, or choose another name."
            )
        issued = self._authority.issue(name, key, self._days)
        self._sites.certificates.append(Issued(**Subject.of(issued)._asdict()))
        self._pending[name] = self._files(issued)
        return name

    def _files(self, certificate: bytes) -> Files:
        return {AUTHORITY: self._authority.certificate, CERTIFICATE: certificate}


@contextmanager
def editing(path: Path, days: int = VALID_DAYS) -> Iterator[CredentialsFolder]:
    """Yield a folder to change, and write it if the block succeeds."""
    with locked_folder(path, "credentials"):
        try:
            yield (folder := CredentialsFolder(path, days))
        except ValueError as error:
            raise InputError(f"The credentials in {path} are damaged. Put them back.") from error
        folder.write()


def create(path: Path, hosts: Sequence[str], sites: Sequence[str] = (SHARED,)) -> None:
    """Write credentials for a server and those sites."""
    with editing(path) as folder:
        folder.certify_server(hosts)
        for name in sites:
            folder.add(name)


def write_request(path: Path, name: str) -> None:
    """Write a site's signing request, and its key unless it has one."""
    has_key = (path / KEY).exists()
    key = (path / KEY).read_bytes() if has_key else certificates.new_key()
    try:
        request = certificates.signing_request(checked_name(name), key)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{path / KEY} is not one of fedpace's keys. Use another folder."
        ) from error
    _write_private(path, {REQUEST: request} | ({} if has_key else {KEY: key}))


def checked_name(given: str) -> str:
    """Return a site's name, which must also serve as the name of a folder."""
    name = _normalized(given)
    is_plain = name.isprintable() and not (name.startswith(".") or set(name) & set("/\\,="))
    if not (is_plain and 0 < len(name.encode()) <= NAME_BYTES):
        raise InputError(
            f"{given!r} cannot name a site. Use up to {NAME_BYTES} printable characters, with no "
            "slash, comma, equals sign or leading dot. Repeat --site for several."
        )
    if name.casefold() in (SERVER, SHARED, AUTHORITY_FOLDER):
        raise InputError(f"The name {given!r} is reserved. Give the site another.")
    return name


def _normalized(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def _write_private(folder: Path, files: Files) -> None:
    def write(content: bytes, path: Path) -> None:
        path.touch(0o600)
        path.write_bytes(content)

    folder.mkdir(0o700, parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, partial(write, content))
