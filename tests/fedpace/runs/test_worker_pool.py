"""Worker processes that crash, and parents that are killed."""

import sys
from concurrent.futures import Future

import pytest

from fedpace.common.config.settings import to_config
from fedpace.runs.worker_pool import JobResult, RunJob, WorkerPool
from tests.support import toy
from tests.support.helpers import record
from tests.support.processes import wait_for, wait_for_round

pytestmark = pytest.mark.usefixtures("without_keras")

ALGORITHMS = """
import os
import fedpace

class Killed(fedpace.AlgorithmPart):
    def step(self, change):
        os.kill(os.getpid(), 9)

class Exits(fedpace.AlgorithmPart):
    def step(self, change):
        print("last words", flush=True)
        os._exit(3)
"""
SCRIPT = """
import sys
import fedpace

print("The script starts.", flush=True)
fedpace.run({"data.path": sys.argv[1], "rounds": 100_000}, out="run")
"""


def test_a_crash_fails_only_its_own_run(toy_data, tmp_path, capfd):
    (file := tmp_path / "algorithms.py").write_text(ALGORITHMS)
    names = {"killed": f"{file}:Killed", "sound": "fedavg", "exits": f"{file}:Exits"}
    jobs = [
        RunJob(
            config=to_config(toy.settings(toy_data, algorithm__name=name)), folder=tmp_path / key
        )
        for key, name in names.items()
    ]
    running = []
    with WorkerPool(2) as pool:
        errors = {job.folder.name: result.error for job, result in pool.work(jobs, running.append)}
    assert running[0] == jobs[:2]
    assert "killed, perhaps for lack of memory" in errors["killed"]
    assert "code 3" in errors["exits"] and "'last words'" in errors["exits"]
    assert errors["sound"] is None and record(tmp_path / "sound")["status"] == "complete"
    assert "last words" not in "".join(capfd.readouterr())


def test_an_unguarded_script_leaves_no_process_after_kill_9(toy_data, tmp_path, processes):
    (work := tmp_path / "work").mkdir()
    for name in ("server", "random", "loky"):
        (work / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    (tmp_path / "script.py").write_text(SCRIPT)
    script = processes.start(sys.executable, tmp_path / "script.py", toy_data, cwd=work)
    wait_for_round(work / "run", 1)
    assert len(processes.alive()) > 1
    script.kill()
    wait_for(lambda: not processes.alive(), 30)
    first, second = script.output().splitlines()
    assert first == "The script starts." and second.startswith("Starting in")


def test_each_gpu_has_one_worker_that_sees_only_it(toy_data, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-ab")
    seen = []
    monkeypatch.setattr("loky.ProcessPoolExecutor", lambda env, **_: seen.append(env) or Idle())
    config = to_config(toy.settings(toy_data, train__device="gpu"))
    running = []
    with WorkerPool(8) as pool:
        assert len(list(pool.work([RunJob(config=config)] * 6, running.append))) == 6
    assert [env["CUDA_VISIBLE_DEVICES"] for env in seen] == ["3", "GPU-ab"]
    assert max(map(len, running)) == 2


class Idle:
    """An executor whose jobs end at once."""

    def submit(self, *_):
        (future := Future()).set_result(JobResult())
        return future

    def shutdown(self, **_):
        pass
