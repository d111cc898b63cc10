import threading
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from flwr.app import Message
from flwr.proto.transport_pb2 import ClientMessage
from flwr.proto.transport_pb2_grpc import FlowerServiceStub

import fedpace
from fedpace.client.app import create_app
from fedpace.common.errors import InputError
from fedpace.common.model.identity import ModelId
from fedpace.common.protocol.flower_records import pack
from fedpace.common.protocol.handshake import InfoRequest, SetupRequest
from fedpace.common.protocol.messages import ModelSpec, Request
from fedpace.runtimes import wire
from fedpace.runtimes.channel import check_health, open_channel
from fedpace.runtimes.credentials import Credentials, require_tls
from fedpace.runtimes.grpc_node import GrpcNode
from fedpace.runtimes.grpc_server import listen
from fedpace.runtimes.limits import HEADER_LIMIT, MESSAGE_LIMIT, METADATA_LIMIT
from fedpace.runtimes.nodes import make_node
from tests.support import toy
from tests.support.helpers import FEDPACE, command, record, table
from tests.support.processes import free_port, wait_for


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    command("credentials", folder, "--host", "example.org")
    return folder


@pytest.fixture
def grid(secrets):
    with listen("127.0.0.1:0", Credentials.read(secrets / "server")) as listening:
        yield listening


@pytest.fixture
def mine(secrets):
    return Credentials.read(secrets / "node")


@pytest.mark.usefixtures("without_keras")
def test_a_26_mb_model_passes_over_tls(processes, secrets, tmp_path):
    data, run, address = tmp_path / "data", tmp_path / "run", f"localhost:{free_port()}"
    # A linear model of 6,603 features and 1,000 classes is as large as LEAF's CNN.
    y, classes = np.arange(40) % 2, ",".join(map(str, range(1000)))
    x = np.random.default_rng(0).normal(y[:, None] - 0.5, 1, (40, 6603))
    fedpace.prepare((x, y), data, users=2, labels=classes)
    words = "model.name=softmax rounds=2 train.steps=1 train.clients_per_round=2 --nodes 1"
    flags = "--listen", address, "--credentials", secrets / "server", "-o", run
    server = processes.fedpace("server", *words.split(), *flags)
    flags = "--server", address, "--credentials", secrets / "node", "--data", data
    processes.fedpace("client", *flags).finish()
    assert "warning" not in server.finish()
    assert [row["status"] for row in table(run, "ledger")] == ["complete"] * 4
    assert int(table(run, "rounds")[0]["bytes_up"]) == 2 * 4 * 6_604_000
    assert "PRIVATE KEY" not in str(record(run))


@pytest.mark.parametrize("token", [None, "wrong"])
def test_a_node_without_the_token_never_joins(token):
    with listen("127.0.0.1:0", Credentials("right")) as grid:
        with pytest.raises(InputError, match="token is wrong or missing"):
            GrpcNode(create_app(pytest.fail), grid.address, Credentials(token)).serve(wait=30)
        assert grid.joined == 0
        check_health(grid.address, Credentials())


@pytest.mark.parametrize(
    "parts",
    [[], [b"\x80\x04."], [b'{"message_type": "train"}', b"spare"], [b" " * (HEADER_LIMIT + 1)]],
)
def test_garbage_from_a_node_is_an_empty_reply(grid, mine, parts):
    outbox = SimpleQueue()
    with open_channel(grid.address, mine) as channel:
        stream = FlowerServiceStub(channel).Join(iter(outbox.get, None))
        (node,) = wait_for(grid.get_node_ids)

        def answer():
            next(each for each in stream if each.HasField("fit_ins"))
            outbox.put(ClientMessage(fit_res={"parameters": {"tensors": parts}}))

        threading.Thread(target=answer).start()
        (reply,) = grid.send_and_receive(
            [Message(pack(InfoRequest()), node, "query.hello")], timeout=60
        )
        outbox.put(None)
    assert len(reply.content) == 0


def test_size_limits(grid, mine):
    with pytest.raises(ValueError, match="over the limit of 512 MiB"):
        wire.decode([b"{}", *[bytes(MESSAGE_LIMIT // 64)] * 64])
    with open_channel(grid.address, mine) as channel, pytest.raises(grpc.RpcError) as refusal:
        metadata = [("padding", "x" * METADATA_LIMIT)]
        next(FlowerServiceStub(channel).Join(iter([]), metadata=metadata, timeout=30))
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    wait_for(lambda: grid.get_node_ids() == [], 10)


def test_a_server_cannot_name_code_for_a_node(toy_data, tmp_path):
    trap = tmp_path / "trap.py"
    trap.write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    for custom_model in (None, toy.model("stateful")):
        node = make_node("n", str(toy_data), custom_model)
        for model in (ModelId(name=f"{trap}:build"), ModelId.of(f"{trap}:build")):
            with pytest.raises(InputError, match=r"operator names|differs from the server's"):
                node.handle(Request(SetupRequest(model=ModelSpec(id=model))))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("flags", "where"), [([], "127.0.0.1"), (["--listen", "0.0.0.0:8080", "--insecure"], "0.0.0.0")]
)
def test_listening_beyond_loopback_is_a_choice(processes, isolated, tmp_path, flags, where):
    server = processes.start(
        *isolated, FEDPACE, "server", "--nodes", 1, *flags, "-o", tmp_path / "run"
    )
    wait_for(lambda: f"Listening on {where}:8080 for" in server.output())


@pytest.mark.parametrize("address", ["[::]:8080", "192.0.2.1:8080", "localhost.example.org:8080"])
def test_what_is_beyond_loopback(address):
    with pytest.raises(InputError, match="--insecure"):
        require_tls(address, has_credentials=False, insecure=False)


def test_nothing_goes_beyond_loopback_without_tls(processes, isolated, tmp_path):
    address = "0.0.0.0:8080"
    server = "server", "--nodes", 1, "--listen", address, "-o", tmp_path / "run"
    for words in (server, ("client", "--server", address)):
        started = processes.start(*isolated, FEDPACE, *words, env={"FEDPACE_TOKEN": "t" * 32})
        assert "--insecure" in started.finish(code=2)
    assert not (tmp_path / "run").exists()


def test_a_resumed_run_keeps_its_protection(processes, tmp_path):
    run, token = tmp_path / "run", {"FEDPACE_TOKEN": "t" * 32}

    def listening(*words, **options):
        server = processes.fedpace(*words, **options)
        wait_for(lambda: "Listening on" in server.output() or server.poll())
        assert server.poll() is None, server.output()
        server.kill()
        server.wait(30)

    listening("server", "--nodes", 1, "--listen", f"127.0.0.1:{free_port()}", "-o", run, env=token)
    assert "t" * 32 not in (run / "run.json").read_text()
    assert "Set FEDPACE_TOKEN again" in processes.fedpace("resume", run).finish(code=2)
    listening("resume", run, env=token)
    listening("resume", run, "--insecure")
