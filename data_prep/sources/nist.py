"""FEMNIST from NIST Special Database 19, where one zip has the writers and the other the labels."""

import hashlib
import re
from pathlib import Path

import numpy as np
from PIL import Image

from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.data_prep.files import progress_bar, wrap_read_errors
from fedpace.data_prep.numeric import FEMNIST_CLASSES
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Source, User, in_shards
from fedpace.data_prep.sources.image_files import ImageFileEncoder, ImageStore

_CLASS = re.compile(r"(?:^|/)([0-9a-fA-F]{2})/(?![^/]*mit)[^/]*hsf[^/]*/[^/]+$")
_WRITER = re.compile(r"(?:^|/)hsf[^/]*/([^/]+)/[^/]+/[^/]+$")


def open_nist(by_class: Path, by_write: Path, options: PrepareOptions) -> Source:
    """Open FEMNIST from NIST's two zips, with each writer as a user."""
    labels = _labels_by_digest(by_class)
    store = ImageStore(by_write)
    writers: dict[str, list[int]] = {}
    for position, name in enumerate(store.names):
        if found := _WRITER.search(name):
            writers.setdefault(found[1], []).append(position)
    if not writers:
        raise InputError(f"{by_write} has no images at hsf_N/WRITER/TYPE/FILE, as NIST's has.")

    def user(writer: str) -> User:
        y = []
        for position in writers[writer]:
            with wrap_read_errors(f"{by_write}, user {writer!r}"):
                if (digest := _digest(store, store.names[position])) not in labels:
                    raise ValueError(f"the image {store.names[position]!r} is not in {by_class}")
            y.append(labels[digest])
        return User.unsplit(writer, Samples(np.array(writers[writer]), np.array(y, np.int32)))

    schema = Schema(
        kind="image", shape=(28, 28), classes=62, class_names=FEMNIST_CLASSES, default_model="cnn"
    )
    encoder = ImageFileEncoder(store, schema, options, _thumbnail)
    encoder.supported = frozenset({"pixels"})
    return Source("NIST SD19", encoder, *in_shards(sorted(writers), user))


def _labels_by_digest(by_class: Path) -> dict[bytes, int]:
    """Map each image's digest to its label, since the two zips name an image differently."""
    store = ImageStore(by_class)
    labels: dict[bytes, int] = {}
    with wrap_read_errors(by_class), progress_bar() as progress:
        for name in progress.track(store.names, description="Labels read"):
            if (found := _CLASS.search(name)) and (
                char := chr(int(found[1], 16))
            ) in FEMNIST_CLASSES:
                labels.setdefault(_digest(store, name), FEMNIST_CLASSES.index(char))
    if not labels:
        raise InputError(f"{by_class} has no images at CLASS/hsf_N/FILE, as NIST's has.")
    return labels


def _digest(store: ImageStore, name: str) -> bytes:
    return hashlib.md5(store.read(name), usedforsecurity=False).digest()


def _thumbnail(image: Image.Image, shape: tuple[int, ...]) -> Image.Image:
    """Shrink an image with `thumbnail`, as LEAF does, since `resize` gives other pixels."""
    grey = image.convert("L")
    grey.thumbnail((shape[1], shape[0]), Image.Resampling.LANCZOS)
    if grey.size != (shape[1], shape[0]):
        raise ValueError(f"it is {image.height}x{image.width}, and NIST's images are 128x128")
    return grey
