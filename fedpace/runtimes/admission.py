"""Deciding which connections the gRPC server admits, and telling its operator of the others."""

import hmac
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc

from fedpace.common.console import WarningLog
from fedpace.common.errors import InputError
from fedpace.runtimes import wire
from fedpace.runtimes.certificates import Subject
from fedpace.runtimes.credentials import SERVER, Credentials, Tls
from fedpace.runtimes.site_list import LiveSiteList, SiteList

# A connection that has made no call after this long has failed its handshake.
HANDSHAKE_SECONDS = 5.0


class Admission(grpc.ServerInterceptor):  # type: ignore[misc]
    """The checks on a server's connections. TLS itself checks a certificate's signature."""

    def __init__(self, credentials: Credentials) -> None:
        self._token, self._tls = credentials.token, credentials.tls
        if self._tls:
            _check_own(self._tls)
        self._sites = LiveSiteList(self._tls.folder) if self._tls else None
        self._handshakes: deque[float] = deque()
        self._lock, self._warnings = threading.Lock(), WarningLog()

    @property
    def sites(self) -> SiteList:
        """The certificates that the server knows to have been issued."""
        return self._sites.current() if self._sites else SiteList()

    def bind(self, server: Any, host_port: str) -> int:
        """Make a server listen at the address, and return its port."""
        if not (tls := self._tls):
            return int(server.add_insecure_port(host_port))
        own = grpc.ssl_server_certificate_configuration([(tls.key, tls.certificate)], tls.authority)
        # gRPC tells Python nothing of a failed handshake, but it calls this before each one.
        secrets = grpc.dynamic_ssl_server_credentials(
            own, lambda: self._handshakes.append(time.monotonic()), True
        )
        return int(server.add_secure_port(host_port, secrets))

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        """Count a call as the end of a handshake, since a node makes one call on a connection."""
        with self._lock:
            if self._handshakes:
                self._handshakes.pop()
        return continuation(details)

    def subject_of(self, context: Any) -> Subject | None:
        """Return who has called, if it has a certificate. Abort a call with a wrong token."""
        offered = dict(context.invocation_metadata()).get(wire.TOKEN_KEY, "")
        if self._token and not hmac.compare_digest(offered.encode(), self._token.encode()):
            self._warn("A node was refused, as its token is wrong or missing.")
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "its token is wrong or missing")
        return Subject.of(context.auth_context()["x509_pem_cert"][0]) if self._tls else None

    def refusal(self, subject: Subject | None) -> str | None:
        """Return why that caller may not take part now, if it may not."""
        reason = self._sites.refusal(subject) if self._sites and subject else None
        if reason and subject:
            self._warn(f"The node {subject.name} is refused, as {reason}.")
        return reason

    def report_failed_handshakes(self) -> None:
        """Warn if a connection has not got through TLS."""
        has_failed, limit = False, time.monotonic() - HANDSHAKE_SECONDS
        with self._lock:
            while self._handshakes and self._handshakes[0] < limit:
                has_failed = bool(self._handshakes.popleft())
        if has_failed:
            expired = [
                f" The site {name} cannot connect, as {reason}."
                for name, reason in self.sites.barred().items()
                if "expired" in reason
            ]
            self._warn(
                "A connection failed TLS, and got nothing. Its certificate is missing, expired or "
                f"from other credentials, or it did not accept the server's.{''.join(expired)}"
            )

    def _warn(self, text: str) -> None:
        with self._lock:
            self._warnings.add(text)


def _check_own(tls: Tls) -> None:
    if tls.subject.name != SERVER:
        raise InputError(
            f"{tls.folder} is the folder of the node {tls.subject.name}. Give the server folder."
        )
    if problem := tls.problem():
        raise InputError(f"{problem}. `fedpace credentials FOLDER --host HOST` renews it.")
