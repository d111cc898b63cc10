"""`fedpace credentials`, and mutual TLS over real gRPC."""

import shutil
import socket
import socketserver
import ssl
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from fedpace.client.app import create_app
from fedpace.common.config.sections import Nodes
from fedpace.common.errors import InputError
from fedpace.common.protocol.handshake import Terms
from fedpace.runtimes import authority
from fedpace.runtimes.channel import check_health
from fedpace.runtimes.credentials import Credentials
from fedpace.runtimes.grpc_node import GrpcNode
from fedpace.runtimes.grpc_server import ServerTransport, listen
from fedpace.server.nodes.lobby import Lobby
from tests.support import memory
from tests.support.helpers import command
from tests.support.processes import wait_for
from tests.support.stub_node import request, respond


@pytest.fixture
def secrets(tmp_path):
    command(
        "credentials", folder := tmp_path / "secrets", "--site", "north", "--site", "St. Anne's"
    )
    return folder


@pytest.fixture
def grid(secrets, monkeypatch):
    monkeypatch.setattr("fedpace.runtimes.admission.HANDSHAKE_SECONDS", 1)
    with (
        ThreadPoolExecutor() as threads,
        listen("127.0.0.1:0", Credentials.read(secrets / "server")) as found,
    ):
        found.connect = lambda app, folder, **options: threads.submit(
            GrpcNode(app, found.address, Credentials.read(folder), **options).serve, 20
        )
        yield found


def test_each_key_is_private_and_in_one_folder(secrets):
    keys = list(secrets.glob("*/key.pem"))
    assert {key.parent.name for key in keys} == {"authority", "server", "north", "St. Anne's"}
    assert len({key.read_bytes() for key in keys}) == 4
    assert {stat.S_IMODE(key.stat().st_mode) for key in keys} == {0o600}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "already holds"),
        (["--site", "new", "--site", "North"], "already has the site 'north'"),
        (["--site", "../up"], "cannot name a site"),
        (["--site", "a,b"], "Repeat --site"),
        (["--site", "Server"], "reserved"),
        (["--revoke", "north", "--revoke", "nroth"], "Its sites are St. Anne's, north"),
        (["--site", "new", "--sign", __file__], "no valid request"),
        (["--host", "example.org:8080"], "Give no port"),
    ],
)
def test_a_mistake_changes_nothing(secrets, flags, cause):
    before = {path: path.read_bytes() for path in secrets.glob("*/*")}
    assert cause in command("credentials", secrets, *flags, code=2).stderr
    assert {path: path.read_bytes() for path in secrets.glob("*/*")} == before


def test_a_site_that_keeps_its_key_is_added_to_a_running_server_under_its_own_name(
    secrets, grid, tmp_path
):
    command("credentials", mine := tmp_path / "mine", "--request", "west")
    signing = "credentials", secrets, "--sign", mine / "request.pem", "--site"
    assert "asks for the name 'west'" in command(*signing, "east", code=2).stderr
    command(*signing, "west")
    assert not (secrets / "west/key.pem").exists()
    shutil.copytree(secrets / "west", mine, dirs_exist_ok=True)
    command("credentials", secrets, "--site", "node")
    impostor = create_app(lambda _: memory.node(None, "north"))
    grid.connect(impostor, mine), grid.connect(impostor, secrets / "node")
    found = Lobby(ServerTransport(grid), Nodes(wait=30), Terms()).wait_for(2).values()
    assert {(n.info.name, n.info.site) for n in found} == {
        ("west", "west"),
        ("uncertified north", None),
    }
    assert (
        "certificate is that of 'west'"
        in command("client", "--credentials", mine, "--name", "north", code=2).stderr
    )


def test_revoking_ends_a_connection_and_a_new_certificate_mends_it(secrets, grid, tmp_path, capsys):
    old, received = shutil.copytree(secrets / "north", tmp_path / "old"), []
    node = grid.connect(lambda *given: received.append(given) or respond(*given), old)
    (number,) = wait_for(grid.get_node_ids)
    assert not grid.send_and_receive([request(number)])[0].has_error()
    command("credentials", secrets, "--revoke", "north")
    assert grid.send_and_receive([request(number)])[0].has_error() and len(received) == 1
    assert "its certificate has been revoked" in str(node.exception(30))
    assert (
        "The node north is refused, as its certificate has been revoked" in capsys.readouterr().err
    )

    command("credentials", secrets, "--site", "north")
    grid.connect(respond, secrets / "north")
    wait_for(lambda: grid.joined == 2)
    (secrets / "server/sites.json").write_text("{")
    assert "revoked" in str(grid.connect(respond, old).exception(30))


@pytest.mark.parametrize("kind", ["foreign", "mixed", "expired", "server"])
def test_a_wrong_certificate_is_named_on_both_sides_and_never_joins(
    secrets, grid, tmp_path, capsys, kind
):
    authority.create(tmp_path / "other", [], ["north"])
    folder = {"expired": secrets / "old", "server": secrets / "server"}.get(
        kind, tmp_path / "other/north"
    )
    if kind == "mixed":
        shutil.copy(secrets / "north/authority.pem", folder)
    if kind == "expired":
        with authority.editing(secrets, days=0) as changes:
            changes.add("old")
        time.sleep(1.1)
    here, there = {
        "foreign": ("from another authority", "failed TLS"),
        "mixed": ("not signed by the authority.pem", "failed TLS"),
        "expired": (
            "certificate.pem expired on",
            "The site old cannot connect, as its certificate expired",
        ),
        "server": ("needs a site's", "needs a site's"),
    }[kind]
    error, printed = grid.connect(pytest.fail, folder).exception(30), []
    assert isinstance(error, InputError) and here in str(error)
    wait_for(
        lambda: (
            grid.get_node_ids()
            or printed.append(capsys.readouterr().err)
            or there in "".join(printed)
        ),
        30,
    )
    assert grid.joined == 0


def test_a_client_without_a_certificate_gets_no_byte(secrets, grid):
    """With Python's own TLS, which is not gRPC's."""
    context = ssl.create_default_context(cafile=secrets / "north/authority.pem")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])

    def first_bytes():
        plain = socket.create_connection(("127.0.0.1", int(grid.address.rpartition(":")[2])), 30)
        with context.wrap_socket(plain, server_hostname="localhost") as connection:
            try:
                return connection.recv(9)
            except (ssl.SSLError, ConnectionError):
                return b""

    assert first_bytes() == b""
    context.load_cert_chain(secrets / "north/certificate.pem", secrets / "north/key.pem")
    assert len(first_bytes()) == 9


def test_a_site_cannot_pose_as_the_server(secrets):
    north = Credentials.read(secrets / "north").tls
    posing = Credentials(tls=replace(north, subject=north.subject._replace(name="server")))
    (secrets / "north/sites.json").write_text('{"format": 1}')
    with listen("127.0.0.1:0", posing) as grid, pytest.raises(InputError, match="TLS failed"):
        GrpcNode(pytest.fail, grid.address, Credentials.read(secrets / "St. Anne's")).serve(5)


def test_a_client_refuses_the_folder_of_the_server(secrets):
    refused = command("client", "--credentials", secrets / "server", "--wait", 1, code=2)
    assert "is the server's folder. Give this site's own" in refused.stderr


def test_credentials_with_a_token_get_their_upgrade_step(tmp_path):
    for side in ("server", "node"):
        (tmp_path / side).mkdir()
        (tmp_path / side / "token").write_text("0" * 64)
    server = "server", "--nodes", 1, "-o", tmp_path / "run", "--credentials", tmp_path / "server"
    for words in (
        server,
        ("client", "--credentials", tmp_path / "node"),
        ("credentials", tmp_path, "--site", "a"),
    ):
        assert "fedpace credentials NEW --host HOST --site NAME" in command(*words, code=2).stderr


def test_a_node_goes_through_the_proxy_that_it_is_given_and_no_other(secrets, grid, monkeypatch):
    asked = []

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Proxy(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            with socket.create_connection(
                ("127.0.0.1", int(grid.address.rpartition(":")[2]))
            ) as server:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                threading.Thread(target=pump, args=[self.connection, server], daemon=True).start()
                pump(server, self.connection)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.daemon_threads, url = True, f"127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("https_proxy", f"http://{url}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        check_health(grid.address, Credentials.read(secrets / "north"))
        assert not asked
        grid.connect(respond, secrets / "north", proxy=f"http://ann:secret@{url}/")
        (reply,) = grid.send_and_receive([request(*wait_for(grid.get_node_ids, 30), down=10**6)])
        proxy.shutdown()
    assert not reply.has_error()
    assert asked[0].startswith(f"CONNECT {grid.address} ") and "Basic YW5uOnNlY3JldA==" in asked[0]
