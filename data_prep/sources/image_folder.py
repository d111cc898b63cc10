"""A folder or zip of images, as [train|test/][USER/]CLASS/FILE."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from common.console import warn
from common.data.schema import Schema
from common.errors import InputError
from data_prep.files import warn_of_unread
from data_prep.labels import Labels
from data_prep.numeric import white_for
from data_prep.options import PrepareOptions
from data_prep.source import Rows, Source
from data_prep.sources.image_files import ImageFiles, ImageStore, is_deep, squash
from data_prep.sources.rows import source_from_rows
from data_prep.splits import split_of

LARGEST_SIDE = 256
"""Of images that are kept at their own size."""


def open_image_folder(store: ImageStore, options: PrepareOptions) -> Source:
    warn_of_unread(store.path, store.others)
    labels, files = Labels(options), np.array(store.names)
    rows = Rows(np.arange(len(files)), files, None, np.zeros(len(files), bool), files)
    if options.labelled:
        rows = _by_folders(store, rows)
    like = options.like_schema
    shape = options.shape or (like.shape if like else _common_shape(store))
    schema = Schema(kind="image", shape=shape, classes=1, default_model="cnn")
    rows = rows._replace(y=labels.encode_all(rows.y, are_names=True))
    pixel_range = like.pixel_range if like else _deep_range(store)
    coding = ImageFiles(
        store,
        schema.model_copy(update={"pixel_range": pixel_range}),
        options,
        partial(squash, pixel_range=pixel_range),
    )
    return source_from_rows("image files", coding, labels, rows)


def _by_folders(store: ImageStore, rows: Rows) -> Rows:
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
    used, in_test = np.ones(len(folders), bool), rows.in_test
    for level in levels:
        if split := split_of(store.path, set(level.tolist())):
            used = np.isin(level, list(split))
            in_test = np.isin(level, [name for name in split if split[name]])
            # Kaggle's zips repeat a split's name inside it.
            levels = [each for each in levels if not np.array_equal(each, level)]
            break
    if len(levels) not in (1, 2) or len(set(levels[-1])) < 2:
        raise InputError(
            f"{store.path}: images must be in folders as CLASS/FILE or USER/CLASS/FILE, "
            "with two classes or more."
        )
    users = levels[0] if len(levels) == 2 else None
    return rows._replace(y=levels[-1], users=users, in_test=in_test).only(used)


def _deep_range(store: ImageStore) -> tuple[float, float] | None:
    """Black and white in the images that have more than 8 bits, unless they are 0 and 65,535."""
    extremes = []
    for name in store.names:
        if not name.lower().endswith((".jpg", ".jpeg")):
            with store.open(name) as image:
                if is_deep(image):
                    extremes += [float(end(np.asarray(image))) for end in (np.nanmin, np.nanmax)]
    if not extremes:
        return None
    low, high = min(0, *extremes), max(extremes)
    found = (low, high) if low < 0 else (0, 1 if high <= 1 else white_for(high))
    if found == (0, 65535):
        return None
    warn(
        f"{store.path}: pixels go from {min(extremes):g} to {high:g}, so "
        f"{found[0]:g} is taken as black and {found[1]:g} as white."
    )
    return found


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
