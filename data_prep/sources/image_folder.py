"""A folder or zip of images, as [train|test/][USER/]CLASS/FILE."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from fedpace.common.console import note
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.data_prep.files import warn_of_unread
from fedpace.data_prep.labels import Labels
from fedpace.data_prep.numeric import white_for
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.rows.named_subjects import with_named_subjects
from fedpace.data_prep.source import Array, Rows, Source, numbered
from fedpace.data_prep.sources.image_files import (
    EncodedImages,
    ImageFiles,
    ImageStore,
    is_deep,
    squash,
)
from fedpace.data_prep.sources.masks import refuse_masks
from fedpace.data_prep.sources.rows import source_from_rows, with_copies, with_labels
from fedpace.data_prep.splits import Side, split_of

LARGEST_SIDE = 256
"""Of images that are kept at their own size."""


def open_image_folder(store: ImageStore, options: PrepareOptions) -> Source:
    warn_of_unread(store.path, store.others)
    places, files = np.arange(len(store.names)), np.array(store.names, object)
    rows = Rows(places, files, None, np.zeros(len(files), np.int8), places + 1, {"file": files})
    if options.labelled:
        if not (options.labels or options.like_schema):
            refuse_masks(store)
        rows = _by_folders(store, rows)
    return open_images(store, rows, options, are_names=True)


def open_images(
    store: EncodedImages,
    rows: Rows,
    options: PrepareOptions,
    are_names: bool = False,
    subject: str = "",
) -> Source:
    """The x of the rows are places in the store."""
    labels, like = Labels(options), options.like_schema
    rows = with_labels(rows, labels, options, are_names)
    shape = options.shape or (like.shape if like else _common_shape(store))
    schema = Schema(kind="image", shape=shape, classes=1, default_model="cnn")
    pixel_range = like.pixel_range if like else _deep_range(store)
    coding = ImageFiles(
        store,
        schema.model_copy(update={"pixel_range": pixel_range}),
        options,
        partial(squash, pixel_range=pixel_range),
    )
    if options.labelled:
        names = {
            title: np.array([text.rpartition("/")[2] for text in texts], object)
            for title, texts in rows.ids.items()
        }
        rows = with_named_subjects(rows, names, options)
        rows = with_copies(rows, _copies(store, rows.x), options, subject)
    source = source_from_rows("image files", coding, labels, rows)
    source.takes |= {"group_column"} if options.group_column == NO_COLUMN else set()
    return source


def _copies(store: EncodedImages, places: Array) -> Array | None:
    digests = [hashlib.sha256(store.read(store.names[place])).digest() for place in places]
    return numbered(np.array(digests, object)) if len(set(digests)) < len(digests) else None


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
    sides = rows.sides
    for depth, level in enumerate(levels):
        split = split_of(store.path, set(level.tolist()))
        # The last folder is a class, which may well be called `test`, unless it is beside `train`.
        if split and (depth + 1 < len(levels) or not any(rest for _, rest in split.values())):
            sides = np.array([split[name].side for name in level.tolist()], np.int8)
            rests = np.array([split[name].rest or name for name in level.tolist()])
            owners = [rests] * (len(set(rests[sides == Side.TRAIN])) > 1)
            owners *= any(named.rest for named in split.values())
            # Kaggle's zips repeat a split's name inside it.
            after = [each for each in levels[depth:] if not np.array_equal(each, level)]
            levels = levels[:depth] + owners + after
            break
    if len(levels) not in (1, 2) or len(set(levels[-1])) < 2:
        raise InputError(
            f"{store.path}: images must be in folders as CLASS/FILE or USER/CLASS/FILE, "
            "with two classes or more."
        )
    return replace(rows, y=levels[-1], users=levels[0] if len(levels) == 2 else None, sides=sides)


def _deep_range(store: EncodedImages) -> tuple[float, float] | None:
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
    note(
        f"{store.path}: pixels go from {min(extremes):g} to {high:g}, so "
        f"{found[0]:g} is taken as black and {found[1]:g} as white."
    )
    return found


def _common_shape(store: EncodedImages) -> tuple[int, ...]:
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
