"""Small files that stand for too much, each refused by the command under a cap on memory."""

import gzip
import io
import json
import os
import resource
import struct
import subprocess
import sys
import zlib

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tests.data_prep.files import write, write_zip
from tests.support.helpers import fedpace

CAP = 10**9


def repeated_texts(folder):
    texts = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["word " * 20_000])
    table = pa.table({"a": texts, "label": np.arange(100_000) % 2})
    # Without its Arrow schema, the column reads as plain strings.
    parquet.write_table(table, folder / "a.parquet", store_schema=False)
    return folder / "a.parquet"


def long_gzip(folder):
    rows = gzip.compress(b"0.25,0.75,1\n" * 2_000_000, 1)
    return write(folder / "a.csv.gz", gzip.compress(b"a,b,label\n") + rows * 100)


def many_codes(folder):
    codes = np.random.default_rng(0).integers(1000, size=(20, 30_000))
    words = [f"k{number}" for number in range(1000)]
    table = {f"c{n}": pa.DictionaryArray.from_arrays(row, words) for n, row in enumerate(codes)}
    parquet.write_table(pa.table(table | {"label": np.arange(30_000) % 2}), folder / "a.parquet")
    return folder / "a.parquet"


def claimed_shape(folder):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**4)}
    np.lib.format.write_array_header_1_0(header, fields)
    return write_zip(folder / "a.npz", dict.fromkeys(["x.npy", "y.npy"], header.getvalue()))


def one_line(folder):
    return write(folder / "a.csv", b"1," * 100_000_000)


def thin_image(folder):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000_000, 1, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes(60_000_001), 1))
    for label in "ab":
        write(
            folder / f"in/{label}/1.png",
            b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""),
        )
    return folder / "in"


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))


# Arrow's own allocator and each thread reserve memory that they never touch.
FRUGAL = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "2"}
CAUSES = dict.fromkeys([repeated_texts, long_gzip, many_codes, claimed_shape], "limit of 2 GB")
CAUSES |= {one_line: "line 1 is over the limit", thin_image: "65,535"}
# One process runs all the commands, since starting it takes longer than most of them.
PREPARE_EACH = """
import contextlib, io, json, sys
from fedpace.cli import execute
for source in sys.argv[2:]:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        code = execute(["prepare", source, "-o", sys.argv[1]])
    print(json.dumps([code, said.getvalue()]))
"""


def test_sources_past_a_limit(tmp_path):
    for make in CAUSES:
        (tmp_path / make.__name__).mkdir()
    sources = [make(tmp_path / make.__name__) for make in CAUSES]
    line = [sys.executable, "-c", PREPARE_EACH, tmp_path / "out", *sources]
    done = subprocess.run(
        line, capture_output=True, preexec_fn=cap, env=os.environ | FRUGAL, timeout=600
    )
    assert done.returncode == 0, done.stderr
    results = map(json.loads, done.stdout.splitlines())
    for (make, cause), (code, said) in zip(CAUSES.items(), results, strict=True):
        assert code == 2 and cause in said and "Traceback" not in said, (make.__name__, said)
    assert not (tmp_path / "out").exists()
    for path in tmp_path.glob("*/a.*"):
        path.unlink()


def test_a_key_of_many_parts(tmp_path):
    file = write(tmp_path / "run.toml", "a." * 20_000 + "a = 1")
    words = "run", file, "-o", tmp_path / "out"
    done = fedpace(*words, code=2, preexec_fn=cap, env=os.environ | FRUGAL)
    assert "nested more than 20 deep" in done.stderr
