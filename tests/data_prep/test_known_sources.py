"""NIST's zips, TFF's files, CelebA, text, the generators and downloads."""

import hashlib
import io
import shutil
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import h5py
import numpy as np
import pytest
from PIL import Image

from fedpace.common.data.dataset import Dataset
from fedpace.data_prep.builtin import builtin_dataset
from fedpace.data_prep.sources import download
from tests.data_prep import files
from tests.data_prep.files import (
    arrays,
    content,
    convert,
    digest,
    raw_content,
    read_leaf,
    refusal,
    write,
    write_leaf,
)
from tests.support.helpers import real_data


@pytest.fixture(scope="module")
def writers():
    return {user: (x[::12], y[::12]) for user, (x, y) in files.writers().items()}


def everyone(folder):
    return arrays(folder, "train") | arrays(folder, "test")


def test_nist_zips_give_each_image_once_with_its_label(tmp_path, writers):
    pngs = files.write_nist(tmp_path / "nist", writers)
    stored = everyone(convert(tmp_path / "nist", tmp_path, t="user"))
    assert {u: y.tolist() for u, (_, y) in stored.items()} == {
        u: y.tolist() for u, (_, y) in writers.items()
    }
    for user, (x, _) in stored.items():
        image = Image.open(io.BytesIO(next(v for k, v in pngs.items() if user in k))).convert("L")
        image.thumbnail((28, 28), Image.Resampling.LANCZOS)
        assert np.array_equal(x[0], image)
    files.write_zip(tmp_path / "nist/by_write.zip", {"by_write/hsf_0/f1/c1/0.png": b"unknown"})
    assert "user 'f1': the image" in refusal(tmp_path / "nist", tmp_path)


def test_tff_files_open_as_they_are_and_convert_to_bytes(tmp_path, writers):
    source = files.write_tff(tmp_path / "tff", writers)
    foreign, ours = Dataset.open(source), Dataset.open(convert(source, tmp_path))
    assert foreign.users == ours.users == sorted(writers)
    for user, (x, _) in writers.items():
        assert np.array_equal(ours.stored(user, "test").x, x[::8])
        ink = 1 - np.float32(x[::8, :, :, None] / 255)
        assert all(np.array_equal(d.read(user, "test").x, ink) for d in (foreign, ours))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves tmp_path/www on loopback. Gives its address and the paths asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    monkeypatch.setenv("FEDPACE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Handler, directory=tmp_path / "www")
    ) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}", asked
        http.shutdown()


def expect_md5_of(folder, constant, monkeypatch):
    remote = getattr(download, constant)
    digest = hashlib.md5((folder / remote.name).read_bytes()).hexdigest()
    monkeypatch.setattr(download, constant, remote._replace(checksum=f"md5:{digest}"))


def test_femnist_is_checked_and_downloaded_once(tmp_path, writers, server, monkeypatch):
    mirror, asked = server
    assert "404" in refusal("femnist", tmp_path, mirror=mirror)
    files.write_nist(tmp_path / "www", writers)
    assert "md5:79572b1694a8506f2b722c7be54130c4" in refusal("femnist", tmp_path, mirror=mirror)
    assert not [*(tmp_path / "cache").iterdir()]
    expect_md5_of(tmp_path / "www", "BY_CLASS", monkeypatch)
    assert "md5:a29f21babf83db0bb28a2f77b2b456cb" in refusal("femnist", tmp_path, mirror=mirror)
    expect_md5_of(tmp_path / "www", "BY_WRITE", monkeypatch)
    (cached,) = (tmp_path / "cache").iterdir()
    write(cached, "damaged in the cache")
    asked.clear()
    for _ in range(2):
        out = convert("femnist", tmp_path, mirror=mirror)
        assert raw_content(out) == raw_content(convert(tmp_path / "www", tmp_path))
    assert asked == ["/by_class.zip", "/by_write.zip"]


def test_a_known_checksum_is_enforced(tmp_path, writers, server, monkeypatch):
    source = files.write_tff(tmp_path / "www", writers)
    with tarfile.open(source / "fed_emnist.tar.bz2", "w:bz2") as archive:
        for path in source.glob("*.h5"):
            archive.add(path, path.name)
    assert "checksum" in refusal("tff-femnist", tmp_path, mirror=server[0])
    assert not [*(tmp_path / "cache").iterdir()]
    digest = hashlib.sha256((source / "fed_emnist.tar.bz2").read_bytes()).hexdigest()
    monkeypatch.setattr(
        download, "TFF_EMNIST", download.TFF_EMNIST._replace(checksum=f"sha256:{digest}")
    )
    out = convert("tff-femnist", tmp_path, mirror=server[0])
    assert raw_content(out) == raw_content(convert(source, tmp_path))


def test_celeba_joins_by_name_from_a_folder_a_zip_or_leaf_json(tmp_path):
    source = tmp_path / "celeba"
    smiles = files.write_celeba(source)
    out = convert(source, tmp_path, t="user")
    people = {str(100 + n): list(smiles)[n:60:6] for n in range(6)}
    assert everyone(out).keys() == people.keys()
    for person, (x, y) in everyone(out).items():
        assert y.tolist() == [smiles[name] for name in people[person]]
        face = Image.open(source / "img_align_celeba" / people[person][0])
        assert np.array_equal(x[0], face.resize((84, 84)))
    frowns = everyone(convert(source, tmp_path, t="user", attribute="frowning"))
    assert np.array_equal(frowns[person][1], 1 - y)

    zipped = shutil.make_archive(source / "img_align_celeba", "zip", source, "img_align_celeba")
    shutil.rmtree(source / "img_align_celeba")
    assert raw_content(convert(source, tmp_path, t="user")) == raw_content(out)
    users = {p: (names, [float(smiles[n]) for n in names]) for p, names in people.items()}
    shard = write_leaf(tmp_path / "leaf/all_data/all_data.json", users)
    assert "--images" in refusal(shard, tmp_path)
    assert raw_content(convert(shard, tmp_path, t="user", images=zipped)) == raw_content(out)


def test_broken_celeba(tmp_path):
    source = tmp_path / "celeba"
    files.write_celeba(source, people=2, each=5)
    assert "Did you mean Smiling" in refusal(source, tmp_path, attribute="Smile")
    (source / "img_align_celeba/000002.jpg").unlink()
    assert "user '101': the image '000002.jpg' is missing" in refusal(source, tmp_path)


def spelt(folder, user, split):
    dataset = Dataset.open(folder)
    letters, (x, y) = np.array(dataset.schema.vocabulary), dataset.read(user, split)
    return ["".join(row) for row in letters[x]], letters[y].tolist()


def test_real_leaf_shakespeare(tmp_path, capsys):
    source = real_data("leaf-shakespeare")
    out = convert(source, tmp_path)
    assert "num_samples is wrong" in capsys.readouterr().err
    for user, data in read_leaf(source / "test").items():
        assert spelt(out, user, "test") == (data["x"], data["y"])
    resplit, windows = (
        convert(source / "train", tmp_path, tf=0.5),
        read_leaf(source / "train")[user],
    )
    assert spelt(resplit, user, "test")[0] == windows["x"][len(windows["x"]) // 2 + 79 :]


def test_real_tff_shakespeare(tmp_path):
    source, user = real_data("tff-shakespeare"), "THE_TRAGEDY_OF_KING_LEAR_ANGELO"
    out = convert(source, tmp_path, k=8000)
    with h5py.File(source / "shakespeare_test.h5") as file:
        text = " ".join(b" ".join(file[f"examples/{user}/snippets"]).decode().split())
    windows = [text[start : start + 80] for start in range(len(text) - 80)]
    assert spelt(out, user, "test") == (windows, list(text[80:]))


def test_sent140_takes_its_words_from_training_text_only(tmp_path):
    for split, text in (("train", "Good, good day :}"), ("test", "good night")):
        tweet = ["1", "Mon Apr 06 2009", "NO_QUERY", "al", text, "training"]
        write_leaf(tmp_path / f"in/{split}/a.json", {"al": ([tweet], [1])})
    out = convert(tmp_path / "in", tmp_path)
    assert Dataset.open(out).schema.vocabulary == ("<pad>", "<unknown>", "good", ",", "day")
    assert content(out) == [
        {"al": ([[2, 3, 2, 4] + [0] * 21], [1])},
        {"al": ([[2, 1] + [0] * 23], [1])},
    ]


def test_leaf_synthetic_is_what_leafs_generator_gives(tmp_path):
    dataset = Dataset.open(convert("leaf-synthetic", tmp_path, t="user", layout="packed"))
    users = {
        user: train if len(train.y) else test
        for _, block in dataset.blocks()
        for user, train, test in block.each()
    }
    counts = np.bincount(np.concatenate([y for _, y in users.values()]))
    assert (len(users), counts.sum()) == (1000, 107_553)
    assert counts.tolist() == [16607, 15477, 23124, 35783, 16562]
    assert users["999"][0][0, :3] == pytest.approx([-1.775957, -1.0886364, 1.3466444])


def test_fedprox_synthetic_has_the_papers_spreads(tmp_path):
    def users(name, **options):
        return [x for x, _ in arrays(convert(name, tmp_path, **options), "train").values()]

    for beta in (0, 3):
        means = [x.mean() for x in users("synthetic", beta=beta, users=100)]
        assert np.std(means) == pytest.approx(np.sqrt(beta**2 + 1 / 60), rel=0.2)
    pooled = np.concatenate(users("synthetic-iid"))
    assert pooled.var(axis=0) == pytest.approx(np.arange(1, 61) ** -1.2, rel=0.1)
    ours, builtin = Dataset.open(convert("synthetic", tmp_path)), builtin_dataset()
    assert [digest(ours, u) for u in ours.users] == [digest(builtin, u) for u in builtin.users]
