"""A folder or zip of images, laid out as [train|test/][USER/]CLASS/FILE."""

import hashlib
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from fedpace.common.console import note
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.data_prep.files import warn_of_unread
from fedpace.data_prep.labels import LabelEncoder
from fedpace.data_prep.numeric import white_for
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.rows.groups import with_named_subjects
from fedpace.data_prep.source import Array, Rows, Source, numbered
from fedpace.data_prep.sources import mask_files
from fedpace.data_prep.sources.image_files import (
    EncodedImages,
    ImageFileEncoder,
    ImageStore,
    is_high_depth,
    resize_image,
)
from fedpace.data_prep.sources.rows import source_from_rows, with_copies, with_labels
from fedpace.data_prep.splits import SplitId, detect_split

LARGEST_SIDE = 256
"""The largest side in pixels of images that are kept at their own size."""


def open_image_folder(store: ImageStore, options: PrepareOptions) -> Source:
    """Open images whose folders name their classes, and perhaps their users and splits."""
    warn_of_unread(store.path, store.others)
    indices, files = np.arange(len(store.names)), np.array(store.names, object)
    rows = Rows(indices, files, None, np.zeros(len(files), np.int8), indices + 1, {"file": files})
    task = options.stated_task or ("classification" if options.labels else None)
    pictures, masks = mask_files.find_masks(store) if task in (None, "segmentation") else ({}, {})
    if masks:
        return _open_with_masks(store, rows, pictures, masks, options)
    if options.labelled and task == "segmentation":
        raise InputError(f"{store.path} has no masks. Keep them as masks/NAME beside images/NAME.")
    if options.labelled:
        rows = _by_folders(store, rows)
    return open_images(store, rows, options, are_names=True)


def _open_with_masks(
    store: ImageStore,
    rows: Rows,
    pictures: dict[str, str],
    masks: dict[str, str],
    options: PrepareOptions,
) -> Source:
    only_pictures, like = copy(store), options.like_schema
    if options.labelled:
        rows, names = mask_files.paired(store, rows, pictures, masks)
    else:
        rows = rows.only(np.isin(store.names, list(masks.values()), invert=True))
    only_pictures.names = rows.ids["file"].tolist()
    rows = replace(rows, x=np.arange(len(rows.x)))
    if options.labelled:
        shape = options.shape or (like.shape if like else _common_shape(only_pictures))
        y, are_colours = mask_files.read_masks(store, names, (*shape, 1))
        rows = replace(rows, y=y, has_colour_masks=are_colours)
        if not options.stated_task:
            note(
                "The masks are learnt as a class for each pixel. If the folders are classes, add "
                "--task classification."
            )
    return open_images(only_pictures, rows, options)


def open_images(
    store: EncodedImages,
    rows: Rows,
    options: PrepareOptions,
    are_names: bool = False,
    subject: str = "",
) -> Source:
    """Open a source of images from rows whose `x` are indices in the store."""
    labels, like = LabelEncoder(options), options.like_schema
    rows = with_labels(rows, labels, options, are_names)
    shape = options.shape or (like.shape if like else _common_shape(store))
    schema = Schema(kind="image", shape=shape, classes=1, default_model="cnn")
    pixel_range = like.pixel_range if like else _deep_range(store)
    encoder = ImageFileEncoder(
        store,
        schema.model_copy(update={"pixel_range": pixel_range}),
        options,
        partial(resize_image, pixel_range=pixel_range),
    )
    if options.labelled:
        names = {
            title: np.array([text.rpartition("/")[2] for text in texts], object)
            for title, texts in rows.ids.items()
        }
        rows = with_named_subjects(rows, names, options)
        rows = with_copies(rows, _copies(store, rows.x), options, subject)
    source = source_from_rows("image files", encoder, labels, rows)
    source.supported |= {"group_column"} if options.group_column == NO_COLUMN else set()
    return source


def _copies(store: EncodedImages, indices: Array) -> Array | None:
    digests = [hashlib.sha256(store.read(store.names[index])).digest() for index in indices]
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
    split_ids = rows.split_ids
    for depth, level in enumerate(levels):
        split = detect_split(store.path, set(level.tolist()))
        # The last folder is a class, which may well be called `test`, unless it is beside `train`.
        if split and (depth + 1 < len(levels) or not any(rest for _, rest in split.values())):
            split_ids = np.array([split[name].split_id for name in level.tolist()], np.int8)
            rests = np.array([split[name].rest or name for name in level.tolist()])
            owners = [rests] * (len(set(rests[split_ids == SplitId.TRAIN])) > 1)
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
    return replace(
        rows, y=levels[-1], users=levels[0] if len(levels) == 2 else None, split_ids=split_ids
    )


def _deep_range(store: EncodedImages) -> tuple[float, float] | None:
    """Return black and white for images of more than 8 bits, or None if they are 0 and 65,535."""
    extremes = []
    for name in store.names:
        if not name.lower().endswith((".jpg", ".jpeg")):
            with store.open(name) as image:
                if is_high_depth(image):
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
            image_size = image.size if sideways else image.size[::-1]
            colour |= Image.getmodebase(image.mode) != "L"
        size = size or image_size
        if image_size != size:
            _ask_for_shape(store.path / name, image_size, f"unlike {store.names[0]!r}")
        if max(image_size) > LARGEST_SIDE:
            _ask_for_shape(store.path / name, image_size, f"over {LARGEST_SIDE} a side")
    return (*(size or ()), *[3] * colour)


def _ask_for_shape(path: Path, size: tuple[int, ...], why: str) -> None:
    raise InputError(
        f"{path} is {size[0]}x{size[1]}, {why}. Give a size for all, such as --shape 64x64x3."
    )
