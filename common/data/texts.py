"""Free text in a dataset: each sample's text is stored as it is, and its hash is among the
features. So a sample's digest, and the search for equal samples, cover its text too."""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.schema import TEXT_FEATURES

TEXT_PREFIX = "text:"
"""The prefix of the annotations that are text columns, before the column's number among those."""


def text_features(texts: Iterable[str]) -> NDArray[np.float32]:
    """Return each text's hash, as whole numbers that float32 holds. It must never change."""
    size = 3 * TEXT_FEATURES
    hashes = b"".join(hashlib.blake2b(text.encode(), digest_size=size).digest() for text in texts)
    parts = np.frombuffer(hashes, np.uint8).reshape(-1, TEXT_FEATURES, 3)
    return np.asarray(parts @ np.array([1, 2**8, 2**16]), np.float32)


def text_arrays(name: str, texts: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Return a column's texts as UTF-8, end to end, and the offsets at which they start."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return {name: np.frombuffer(b"".join(encoded), np.uint8), f"offsets:{name}": offsets}


def read_texts(group: Mapping[str, Any], name: str, start: int, count: int) -> list[str]:
    """Return some consecutive texts of what `text_arrays` made."""
    offsets = group[f"offsets:{name}"][start : start + count + 1]
    data = group[name][offsets[0] : offsets[-1]].tobytes()
    return [data[a:b].decode() for a, b in pairwise((offsets - offsets[0]).tolist())]
