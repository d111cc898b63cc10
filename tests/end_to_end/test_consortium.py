"""Sites as real processes on Keras, which serve one run after another over mutual TLS."""

import http.client
import json
import re
import shutil

import pandas as pd
import pytest

import fedpace
from tests.support.helpers import command, record, table
from tests.support.processes import free_port, wait_for, wait_for_round
from tests.support.sites import patients

MARKUP = "<img src=x onerror=alert(1)>"


def serving(client, times):
    wait_for(lambda: client.output().count("has ended the run") >= times or client.poll())
    assert client.poll() is None, client.output()


def test_two_sites_serve_statistics_runs_and_a_study(processes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = {"north": patients("north"), "south": patients("south", 80, ("dull", "none"), shift=9)}
    command("credentials", "secrets", "--site", "north", "--site", "south")
    (tmp_path / "policy.toml").write_text("min_rows = 5\nshare_own_model = true\n")
    address, clients = f"localhost:{free_port()}", []
    for name, rows in tables.items():
        pd.DataFrame(rows).to_csv(f"{name}.csv", index=False)
        command("prepare", f"{name}.csv", "-o", f"data/{name}")
        flags = (
            f"--data data/{name} --credentials secrets/{name} --state state/{name} -o out/{name}"
        )
        flags += f" --server {address} --policy policy.toml --keep-running"
        clients.append(processes.fedpace("client", *flags.split()))
    server = "--nodes", 2, "--listen", address, "--credentials", "secrets/server"

    assert "is none" in command("statistics", *server, "-o", "statistics.csv").stdout
    assert table(tmp_path, "statistics")[0] == {
        "column": "",
        "figure": "training rows",
        "north": "45",
        "south": "60",
    }
    declined = command("server", "eval.metric=auc", *server, "-o", "declined", code=2).stderr
    assert "rule min_rows = 5" in declined and not (tmp_path / "declined").exists()
    wait_for(lambda: any("rule min_rows = 5" in client.output() for client in clients))

    command("server", "rounds=5", *server, "-o", "run")
    pooled = fedpace.prepare(pd.concat(map(pd.DataFrame, tables.values())), "pooled")
    command("run", f"data.path={pooled.path}", "rounds=5", "-o", "together")
    for folder in ("run", "out/south", "together"):
        command("predict", folder, "north.csv", "-o", f"{folder}/north.csv")
    ours, at_site, together = (
        pd.read_csv(f"{f}/north.csv").probability_yes for f in ("run", "out/south", "together")
    )
    assert list(ours) == list(at_site) == pytest.approx(list(together), abs=1e-5)
    command("predict", "run", "data/north", "-o", "tested.csv")
    right = pd.read_csv("tested.csv").eval("prediction == label").mean()
    assert (
        json.loads((tmp_path / "out/north/result.json").read_text())["scores"]["federated"] == right
    )
    assert "scored at south" in command("report", "run").stdout
    assert (
        "is exact"
        in command("replay", "run", "--data", "data/south", "--data", "data/north").stdout
    )

    # Its checkpoint is the last one, so it predicts as the finished run did.
    unfinished = shutil.copytree("run", tmp_path / "unfinished")
    (unfinished / "model.keras").unlink()
    (unfinished / "run.json").write_text(json.dumps(record(unfinished) | {"status": "interrupted"}))
    assert (
        "checkpoint after round 5"
        in command("predict", unfinished, "north.csv", "-o", "early.csv").stderr
    )
    assert list(pd.read_csv("early.csv").probability_yes) == list(ours)

    (tmp_path / "study.toml").write_text("rounds = 2\nstudy.seeds = [0, 1]\n")
    assert "scored at north" in command("study", "study.toml", *server, "-o", "study").stdout
    assert "trained with --nodes" in command("study", "study.toml", "-o", "study", code=2).stderr
    for name, client in zip(tables, clients, strict=True):
        serving(client, 2)
        assert len(list((tmp_path / "out" / name / "earlier").iterdir())) == 2


@pytest.mark.usefixtures("without_keras")
def test_the_live_page_a_failed_resume_and_going_on_without_a_site(processes, browser, tmp_path):
    address, run, clients = f"127.0.0.1:{free_port()}", tmp_path / "run", {}
    for name, user in (("north", "north"), (MARKUP, "west")):
        data = fedpace.prepare(patients(user), tmp_path / user).path
        flags = "--server", address, "--data", data, "--name", name, "--step-rate", 40
        clients[name] = processes.fedpace(
            "client", *flags, env={"TRIPWIRE": tmp_path / f"{user}.trip"}
        )
    words = ["rounds=100000", "train.steps=2", "eval.every=3", "--nodes", "2"]
    server = processes.fedpace("server", *words, "--listen", address, "-o", run)
    wait_for_round(run, 1)
    (url, port), page = (
        re.findall(r"(http://127\.0\.0\.1:(\d+)/)", server.output())[0],
        browser.new_page(),
    )
    page.goto(url)
    first = page.inner_text(".headline")
    (tmp_path / "west.trip").touch()
    page.wait_for_selector("#nodes td:has-text('tripped')")
    page.wait_for_selector("#scores th:has-text('test accuracy')")
    assert page.inner_text(".headline") != first and "left" in page.inner_text(".headline")
    assert page.inner_text("#nodes tbody th") == MARKUP and page.locator("img").count() == 0
    page.close()
    for method, host, status in (("GET", "evil.example", 403), ("POST", "localhost", 501)):
        connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=30)
        connection.request(method, "/", headers={"Host": host})
        assert connection.getresponse().status == status
    assert re.search(r"north +(working|idle) +[\d.]+ ", command("status", run).stdout)

    server.kill(), clients[MARKUP].kill(), server.wait(30)
    facts = record(run)
    facts["config"]["rounds"] = facts["rounds_done"] + 3
    (run / "run.json").write_text(json.dumps(facts))
    assert "--without" in processes.fedpace("resume", run, "nodes.wait=2").finish(code=2)
    processes.fedpace("resume", run, "--without", MARKUP).finish()
    assert clients["north"].finish().count("has ended the run") == 1
    assert table(run, "ledger")[-1]["node"] == "north"


@pytest.mark.usefixtures("without_keras")
def test_a_client_that_has_declined_a_run_exits_1(processes, toy_data, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    (policy := tmp_path / "policy.toml").write_text("require_dp_sgd = true")
    client = processes.fedpace(
        "client", "--server", address, "--data", toy_data, "--policy", policy
    )
    command("server", "--nodes", 1, "--listen", address, "-o", tmp_path / "run", code=2)
    assert "rule require_dp_sgd" in client.finish(code=1)
