"""Writing datasets safely, reading them, and `fedpace inspect`."""

import json
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import h5py
import numpy as np
import pytest
from PIL import Image

from fedpace.common.data.dataset import Dataset
from fedpace.common.errors import InputError
from fedpace.data_prep.builtin import builtin_dataset
from fedpace.data_prep.subset import write_subset
from tests.data_prep.files import convert, digest, write_leaf, write_tff
from tests.support.helpers import FEDPACE, command, fedpace, real_data


@pytest.fixture
def small(tmp_path):
    train = {"$a^{$": ([[1], [1], [2]], [0, 0, 0]), "b": ([[3]], [1]), "empty": ([], [])}
    write_leaf(tmp_path / "in/train/a.json", train)
    write_leaf(tmp_path / "in/test/a.json", {"b": ([[2], [4]], [1, 1])})
    return convert(tmp_path / "in", tmp_path)


def test_inspect(small, tmp_path):
    facts = json.loads(command("inspect", small, "--json", "--picture", tmp_path / "a.svg").stdout)
    expected = {"users": 3, "train_samples": 4, "test_samples": 2, "classes": 2}
    expected |= {"label_skew": 0.5, "train_duplicates": 1, "test_samples_in_train": 1}
    expected |= {"class_counts": [3, 3], "commonest_class_accuracy": 0, "test_users": 1}
    assert {key: facts[key] for key in expected} == expected
    assert "$a^{$" in (tmp_path / "a.svg").read_text()
    assert "exists" in command("inspect", small, "--picture", tmp_path / "a.svg", code=2).stderr


def test_inspect_draws_real_femnist(tmp_path):
    out = convert(real_data("leaf-femnist"), tmp_path)
    text = command("inspect", out, "--picture", tmp_path / "a.png").stdout
    assert "1,334 train, 152 test" in text
    assert np.asarray(Image.open(tmp_path / "a.png").convert("L")).std() > 20


def test_the_commands_load_neither_tensorflow_nor_flower(tmp_path):
    for words in (["prepare", "synthetic", "--users", "3", "-o"], ["inspect"]):
        line = [sys.executable, "-X", "importtime", FEDPACE, *words, tmp_path / "out"]
        imports = subprocess.run(
            line, capture_output=True, text=True, check=True, timeout=60
        ).stderr
        modules = {row.split("|")[-1].strip() for row in imports.splitlines()}
        assert "h5py" in modules
        assert not modules & {"tensorflow", "keras", "flwr"}


def test_a_subset_reads_as_the_original(small, tmp_path):
    images = {"50%25": (np.full((9, 4, 4), 255), np.arange(9))}
    foreign = Dataset.open(write_tff(tmp_path / "tff", images))
    for number, whole in enumerate([Dataset.open(small), builtin_dataset(), foreign]):
        users = whole.users[-2:]
        write_subset(whole, users, tmp_path / str(number))
        part = Dataset.open(tmp_path / str(number))
        assert (part.users, part.schema) == (users, whole.schema)
        assert [digest(part, user) for user in users] == [digest(whole, user) for user in users]
    with pytest.raises(InputError, match="no user 'eve'"):
        write_subset(foreign, ["eve"], tmp_path / "none")


def test_threads_can_share_a_dataset():
    dataset = builtin_dataset()
    with ThreadPoolExecutor(4) as pool:
        surveys = list(pool.map(partial(digest, dataset), dataset.users * 5))
    assert surveys == [*map(partial(digest, dataset), dataset.users)] * 5


def test_damaged_datasets(small):
    with h5py.File(small / "train.h5", "r+") as file:
        file["examples/b/x"][0] = np.nan
    assert "user 'b' in train.h5 has NaN" in command("inspect", small, code=2).stderr
    with h5py.File(small / "train.h5", "r+") as file:
        file.attrs["fedpace_format"] = 7
    with pytest.raises(InputError, match="newer format"):
        Dataset.open(small)
    (small / "test.h5").write_bytes((small / "test.h5").read_bytes()[:500])
    with pytest.raises(InputError, match=r"cannot read test\.h5"):
        Dataset.open(small)


def test_tff_text_asks_to_be_prepared():
    with pytest.raises(InputError, match="raw text"):
        Dataset.open(real_data("tff-shakespeare"))


def test_an_existing_dataset_is_never_touched(small):
    before = {path: path.read_bytes() for path in small.iterdir()}
    assert "already exists" in command("prepare", "synthetic", "-o", small, code=2).stderr
    assert {path: path.read_bytes() for path in small.iterdir()} == before


@pytest.mark.parametrize(("room", "flags"), [(100, []), (300_000, []), (300_000, ["--mix", 1])])
def test_running_out_of_room(tmp_path, room, flags):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    done = fedpace("prepare", "synthetic", "-o", tmp_path / "out", *flags, code=2, preexec_fn=limit)
    assert done.stderr.splitlines() == [f"error: Cannot write {tmp_path / 'out'}: File too large."]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_no_dataset(tmp_path, how):
    out = tmp_path / "out"
    # Many small users, so that the writing starts soon and goes on for long.
    many = ["--users", "4000", "--features", "2", "--layout", "users"]
    line = [FEDPACE, "prepare", "leaf-synthetic", *many, "-o", out]
    with subprocess.Popen(line, stderr=subprocess.PIPE) as process:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and not any(
            p.stat().st_size > 1e5 for p in out.glob(".*")
        ):
            time.sleep(0.05)
        process.send_signal(how)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert out.exists() == (how == signal.SIGKILL)
    with pytest.raises(InputError, match="does not exist"):
        Dataset.open(out)
    command("prepare", "synthetic", "--users", 3, "-o", out)
    assert sorted(path.name for path in out.iterdir()) == ["schema.json", "test.h5", "train.h5"]
