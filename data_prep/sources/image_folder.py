"""A folder or zip of images, as [train|test/][USER/]CLASS/FILE."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from common.data.schema import Schema
from common.errors import InputError
from data_prep.numeric import number_classes
from data_prep.options import PrepareOptions
from data_prep.source import Source
from data_prep.sources.arrays import Rows, source_from_rows
from data_prep.sources.image_files import ImageFiles, ImageStore

LARGEST_SIDE = 256
"""Of images that are kept at their own size."""


def open_image_folder(store: ImageStore, options: PrepareOptions) -> Source:
    folders = [name.split("/")[:-1] for name in store.names]
    for name, parts in zip(store.names, folders, strict=True):
        if len(parts) != len(folders[0]):
            raise InputError(
                f"{store.path}: {store.names[0]!r} and {name!r} are at different depths. "
                "Keep all images as CLASS/FILE or all as USER/CLASS/FILE."
            )
    levels = [np.array(level) for level in zip(*folders, strict=True)]
    # Zips and copies often wrap everything in one more folder.
    while len(levels) > 1 and len(set(levels[0])) == 1:
        levels.pop(0)
    in_test = np.zeros(len(folders), bool)
    if len(levels) > 1 and {"train", "test"} & (top := set(np.char.lower(levels[0]).tolist())):
        if top != {"train", "test"}:
            raise InputError(f"{store.path}: a split must be train and test, not {sorted(top)}.")
        in_test = np.char.lower(levels.pop(0)) == "test"
    if len(levels) not in (1, 2) or len(set(levels[-1])) < 2:
        raise InputError(
            f"{store.path}: images must be in folders as CLASS/FILE or USER/CLASS/FILE, "
            "with two classes or more."
        )
    y, class_names = number_classes(levels[-1], keep_numbers=False)
    schema = Schema(
        kind="image",
        shape=options.shape or _common_shape(store),
        classes=len(class_names),
        class_names=class_names,
        default_model="cnn",
    )
    users = levels[0] if len(levels) == 2 else None
    rows = Rows(np.arange(len(y)), y, users, in_test)
    return source_from_rows("image files", ImageFiles(store, schema, options), rows)


def _common_shape(store: ImageStore) -> tuple[int, ...]:
    size, colour = None, False
    for name in store.names:
        with store.open(name) as image:
            # Asking a PNG for its EXIF would decode it.
            exif = image.getexif() if image.format != "PNG" else {}
            sideways = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            own = image.size if sideways else image.size[::-1]
            colour |= Image.getmodebase(image.mode) != "L"
        size = size or own
        if own != size:
            _ask_for_shape(store.path / name, own, f"unlike {store.names[0]!r}")
        if max(own) > LARGEST_SIDE:
            _ask_for_shape(store.path / name, own, f"over {LARGEST_SIDE} a side")
    return (*(size or ()), *[3] * colour)


def _ask_for_shape(path: Path, size: tuple[int, ...], why: str) -> None:
    raise InputError(
        f"{path} is {size[0]}x{size[1]}, {why}. Give a size for all, such as --shape 64x64x3."
    )
