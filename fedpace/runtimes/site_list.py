"""sites.json: the certificates that have been issued, and which of them are revoked."""

import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import AwareDatetime, BaseModel

from fedpace.common.console import warn
from fedpace.common.errors import InputError
from fedpace.common.files import read_record
from fedpace.runtimes.credentials import SERVER

if TYPE_CHECKING:
    from fedpace.runtimes.certificates import Subject

FILE_NAME, FORMAT = "sites.json", 1


class Issued(BaseModel):
    """One certificate."""

    name: str
    serial: str
    expires: AwareDatetime
    revoked: bool = False

    @property
    def problem(self) -> str | None:
        """Why it is no longer valid, if it is not."""
        if self.revoked:
            return "has been revoked"
        return f"expired on {self.expires:%Y-%m-%d}" if self.expires < datetime.now(UTC) else None


class SiteList(BaseModel):
    """The content of sites.json."""

    format: int = FORMAT
    certificates: list[Issued] = []

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the list in a server's credentials folder."""
        return read_record(folder / FILE_NAME, cls, FORMAT, "list of sites")

    def barred(self) -> dict[str, str]:
        """Return the sites that have no valid certificate, each with the reason."""
        valid = {each.name for each in self.certificates if not each.problem}
        return {
            each.name: f"its certificate {each.problem}"
            for each in self.certificates
            if each.name not in valid
        }


class LiveSiteList:
    """A running server's view of the list, which is read again whenever the file changes."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._stamp, self._list = self._file_stamp(), SiteList.read(folder)

    def current(self) -> SiteList:
        """Return the list. If the file has become unreadable, the last good one holds."""
        with self._lock:
            if (stamp := self._file_stamp()) != self._stamp:
                self._stamp = stamp
                try:
                    self._list = SiteList.read(self._folder)
                except InputError as error:
                    warn(f"{error} The server keeps to the list that it read before.")
            return self._list

    def refusal(self, subject: "Subject") -> str | None:
        """Return why a certificate that the authority signed may not take part, if it may not.
        One that the list lacks may, so that a new site needs no new copy of the list."""
        if subject.name == SERVER:
            return "it has the server's certificate, and needs a site's"
        is_revoked = any(
            each.revoked for each in self.current().certificates if each.serial == subject.serial
        )
        problem = Issued(**subject._asdict(), revoked=is_revoked).problem
        return problem and f"its certificate {problem}"

    def _file_stamp(self) -> tuple[int, ...]:
        try:
            found = (self._folder / FILE_NAME).stat()
        except OSError:
            return ()
        return found.st_ino, found.st_mtime_ns, found.st_size
