"""Finding the masks among a folder's images, pairing them with their pictures, and reading them."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import permutations
from pathlib import PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from fedpace.common.console import note
from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.source import Array, Rows
from fedpace.data_prep.sources.image_files import ImageStore
from fedpace.data_prep.splits import SplitId, detect_split

_MASK = r"masks?|labels?|annotations?|segs?|segmentations?|gt|ground[-_ ]?truths?|trimaps?|targets?"
_PICTURE = r"(jpeg)?images?|imgs?|inputs?|pictures?|photos?|frames?|scans?"
_MASK_ENDING = re.compile(rf"[-_. ](?:{_MASK})(?:[-_]\d+)?$", re.IGNORECASE)
# A mask has a colour for each class of pixel, and a picture has many more.
MOST_MASK_COLOURS, FEWEST_PICTURE_COLOURS, EXAMINED = 8, 32, 5
# Smoothing and JPEG leave a black and white mask with few pixels further than this from either.
NEAR, MOST_GREY = 16, 0.1


def find_masks(store: ImageStore) -> tuple[dict[str, str], dict[str, str]]:
    """Return the pictures and the masks, each by a path that a picture shares with its mask. There
    are no masks unless the names or the colours show some."""
    folders = defaultdict[PurePosixPath, dict[str, str]](dict)
    for name in store.names:
        folders[PurePosixPath(name).parent][PurePosixPath(name).stem] = name
    is_mask_folder, found = _paired_folders(store, folders), (dict[str, str](), dict[str, str]())
    for folder, files in folders.items():
        chain = [path for path in (*reversed(folder.parents[:-1]), folder) if path.name]
        in_masks = any(is_mask_folder.get(path) for path in chain)
        parts = [_rest(path) if path in is_mask_folder else path.name for path in chain]
        for stem, name in files.items():
            plain = _MASK_ENDING.sub("", stem)
            is_mask = in_masks or (plain != stem and plain in files)
            key = "/".join([*parts, plain if is_mask else stem])
            if (other := found[is_mask].setdefault(key, name)) != name and is_mask:
                raise InputError(
                    f"{store.path}: {other} and {name} are masks of one picture. Merge them, or "
                    "add --task classification if the folders are classes."
                )
    return found


def paired(
    store: ImageStore, rows: Rows, pictures: dict[str, str], masks: dict[str, str]
) -> tuple[Rows, list[str]]:
    """Return the rows of the pictures, with the users and splits of their folders, and the name of
    each one's mask. A whole folder without masks is left out."""
    has_masks = {key.rpartition("/")[0] for key in masks}
    kept = {key: name for key, name in pictures.items() if key.rpartition("/")[0] in has_masks}
    for files, others, what in ((masks, kept, "picture"), (kept, masks, "mask")):
        for key in sorted(files.keys() - others.keys())[:1]:
            raise InputError(
                f"{store.path}: {files[key]} has no {what} of the same name. Add one, or add "
                "--task classification if the folders are classes."
            )
    if left_out := len(store.names) - 2 * len(kept):
        note(f"{left_out:,} images are in folders without masks, and are left out.")
    key_of = {name: key for key, name in kept.items()}
    rows = rows.only(np.array([name in key_of for name in store.names]))
    keys = [key_of[store.names[index]] for index in rows.x]
    folders, split_ids = [key.split("/")[:-1] for key in keys], rows.split_ids
    for depth in range(min(map(len, folders))):
        if split := detect_split(store.path, {parts[depth] for parts in folders if parts[depth]}):
            named = [split.get(parts[depth]) for parts in folders]
            split_ids = np.array([n.split_id if n else SplitId.TRAIN for n in named], np.int8)
            for parts, name in zip(folders, named, strict=True):
                parts[depth] = name.rest if name else ""
    shared = [len(set(level)) == 1 for level in zip(*folders, strict=False)]
    owners = [
        "/".join(p for d, p in enumerate(parts) if shared[d : d + 1] != [True]) for parts in folders
    ]
    users = np.array(owners, object) if len(set(owners)) > 1 else None
    return replace(rows, users=users, split_ids=split_ids), [masks[key] for key in keys]


def read_masks(store: ImageStore, names: list[str], shape: tuple[int, ...]) -> tuple[Array, bool]:
    """Return the masks at that size, and whether their values are colours as 0xRRGGBB."""
    size = 4 * len(names) * shape[0] * shape[1]
    limits.check_size("The masks' size", size, limits.TABLE_BYTES, "Give a smaller --shape.")
    masks, is_coloured, is_rgb = np.empty((len(names), *shape[:2]), np.int32), False, []
    for row, name in enumerate(names):
        with store.open(name) as opened:
            image = ImageOps.exif_transpose(opened)
            image = image.resize((shape[1], shape[0]), Image.Resampling.NEAREST)
            is_rgb.append(len(image.getbands()) > 1)
            values = np.asarray(
                image.convert("RGB" if is_rgb[-1] else "L" if image.mode == "1" else image.mode)
            )
        if is_rgb[-1]:
            is_coloured |= bool(np.ptp(values, axis=2).max() > NEAR)
            values = values @ np.array([2**16, 2**8, 1])
        masks[row] = values
    if is_coloured:
        masks[np.logical_not(is_rgb)] *= 0x010101
        return masks, True
    masks[is_rgb] >>= 16
    is_grey = (masks > NEAR) & (masks < 255 - NEAR)
    if masks.max() == 255 and is_grey.mean() < MOST_GREY and len(np.unique(masks[is_grey])) > NEAR:
        note("The masks are black and white with smoothed edges, so each pixel takes the nearer.")
        masks = np.where(masks < 128, 0, 255)
    return masks, False


def _paired_folders(
    store: ImageStore, folders: dict[PurePosixPath, dict[str, str]]
) -> dict[PurePosixPath, bool]:
    """Return the folders of pictures and of masks that lie side by side, with which are masks."""
    siblings, found = (
        defaultdict[PurePosixPath, set[PurePosixPath]](set),
        dict[PurePosixPath, bool](),
    )
    for folder in folders:
        for path in (folder, *folder.parents[:-1]):
            siblings[path.parent].add(path)
    for group in siblings.values():
        masks, pictures = ([p for p in group if _is_called(p, w)] for w in (_MASK, _PICTURE))
        for mask, picture in permutations(sorted(group), 2) if len(group) == 2 else []:
            if not (masks and pictures) and _are_masks_of(
                store, folders.get(mask, {}), folders.get(picture, {})
            ):
                masks, pictures = [mask], [picture]
        if masks and pictures:
            found |= dict.fromkeys(pictures, False) | dict.fromkeys(masks, True)
    return found


def _rest(folder: PurePosixPath) -> str:
    """Return what the name of a folder of pictures or masks says besides that, such as train."""
    found = _is_called(folder, f"{_MASK}|{_PICTURE}")
    ending = {"tr": "train", "ts": "test"}.get(((found and found["split"]) or "").lower(), "")
    return ((found[1] or "")[:-1] or ending) if found else ""


def _is_called(folder: PurePosixPath, words: str) -> re.Match[str] | None:
    return re.fullmatch(rf"(.*[-_. ])?({words})(?P<split>tr|ts)?", folder.name, re.IGNORECASE)


def _are_masks_of(store: ImageStore, masks: dict[str, str], pictures: dict[str, str]) -> bool:
    """Return whether one folder holds the masks of another, judging by their colours."""
    if len(masks) < EXAMINED or {_MASK_ENDING.sub("", stem) for stem in masks} != pictures.keys():
        return False

    def has_at_most(colours: int, name: str) -> bool:
        with store.open(name) as image:
            return image.convert("RGB").getcolors(colours) is not None

    some_masks, some_pictures = (list(files.values())[:EXAMINED] for files in (masks, pictures))
    return all(has_at_most(MOST_MASK_COLOURS, name) for name in some_masks) and not any(
        has_at_most(FEWEST_PICTURE_COLOURS, name) for name in some_pictures
    )
