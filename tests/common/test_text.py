import zlib

import numpy as np
import pytest

from fedpace.common.data.schema import Column, Schema
from fedpace.common.model.text import Cuts, HashedWords, TextEncoder


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don\u2019t STOP, now!", ["don't", "stop", "now", "!"]),
        ("Cafe\u0301 Stra\u00dfe", ["caf\u00e9", "strasse"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        ("天气好ok", ["天", "天气", "气", "气好", "好", "ok"]),
        ("so good👍", ["so", "good", "👍"]),
        (" ", []),
    ],
)
def test_words_in_any_script(text, words):
    assert HashedWords().ids([text]) == [[1 + zlib.crc32(w.encode()) % 8191 for w in words]]


def test_texts_take_their_place_among_the_features_and_what_is_cut_is_counted():
    columns = Column(name="a"), Column(name="t", is_text=True), Column(name="b")
    schema = Schema(kind="vector", shape=(4,), classes=2, default_model="mlp", columns=columns)
    encoder, texts = TextEncoder(schema, HashedWords(2)), {"t": ["x", "x y x y x"]}
    ((x, y),) = HashedWords().ids(["x y"])
    encoded = encoder(np.float32([[1, 0, 0, 2], [3, 0, 0, 4]]), texts)
    assert encoded.tolist() == [[1, x, 0, 2], [3, x, y, 4]]
    assert encoder.cuts(texts) == Cuts(texts=2, cut_texts=1, tokens=6, cut_tokens=3)
