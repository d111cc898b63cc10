"""Serving a run's status as a page that reloads itself. It has no script, and changes nothing."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from typing_extensions import override

from fedpace.common.console import err
from fedpace.common.errors import InputError
from fedpace.report.status import RunStatus
from fedpace.runtimes import address

DEFAULT, OFF = "127.0.0.1:0", "off"
RELOAD_SECONDS, REQUEST_SECONDS = 2, 10


class _Server(socketserver.ThreadingTCPServer):
    """Unlike `HTTPServer`, it looks up no host name."""

    daemon_threads = allow_reuse_address = True

    def __init__(self, host_port: str, folder: Path) -> None:
        self.folder, self.is_loopback = folder, address.is_loopback(host_port)
        host, port = address.split(host_port)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    @override
    def handle_error(self, *_: object) -> None:
        """A browser that hangs up is no concern of the run's."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = REQUEST_SECONDS

    def do_GET(self) -> None:
        if self.server.is_loopback and not _names_loopback(self.headers.get("Host", "")):
            # Or any web page could read it, through a name of its own that points here.
            return self.send_error(HTTPStatus.FORBIDDEN)
        if self.path.partition("?")[0] != "/":
            return self.send_error(HTTPStatus.NOT_FOUND)
        page = render(self.server.folder).encode(errors="replace")
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(page)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(page)

    @override
    def log_message(self, *_: object) -> None:
        """Requests are not printed among the run's progress."""


def render(folder: Path) -> str:
    """Return the page for a run's folder, or for the latest run within a folder."""
    from fedpace.report.page import TEMPLATES

    try:
        status = RunStatus.read(folder)
    except (InputError, OSError):
        status = RunStatus(folder, "The run is starting.", [], [], [])
    return TEMPLATES.get_template("status.html").render(status=status, seconds=RELOAD_SECONDS)


@contextmanager
def serving(host_port: str | None, folder: Path) -> Iterator[None]:
    """Serve the page at that address, by default at a free port of loopback."""
    if (host_port := host_port or DEFAULT) == OFF:
        yield
        return
    try:
        server = _Server(host_port, folder)
    except OSError as error:
        raise InputError(
            f"Cannot serve the status page at {host_port}: {error.strerror}. Choose another "
            "--status-page."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        url = f"http://{host_port.rpartition(':')[0]}:{server.server_address[1]}/"
        err.print(
            f"The status page is {url}" + ", which has no password." * (not server.is_loopback)
        )
        try:
            yield
        finally:
            server.shutdown()


def _names_loopback(host: str) -> bool:
    try:
        return address.is_loopback(host if host.rpartition(":")[2].isdecimal() else f"{host}:80")
    except InputError:
        return False
