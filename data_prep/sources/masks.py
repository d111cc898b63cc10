"""Noticing a segmentation dataset, whose masks would otherwise pass for a class of images."""

import re
from collections import defaultdict
from itertools import permutations
from pathlib import PurePosixPath

from fedpace.common.errors import InputError
from fedpace.data_prep.labels import NO_SEGMENTATION
from fedpace.data_prep.sources.image_files import ImageStore

_MASK = r"masks?|labels?|annotations?|segs?|segmentations?|gt|ground[-_ ]?truths?|trimaps?|targets?"
_PICTURE = r"(jpeg)?images?|imgs?|inputs?|pictures?|photos?|frames?|scans?"
_MASK_ENDING = re.compile(rf"[-_. ](?:{_MASK})(?:[-_]\d+)?$", re.IGNORECASE)
# A mask has a colour for each class of pixel, and a picture has many more.
MOST_MASK_COLOURS, FEWEST_PICTURE_COLOURS, EXAMINED = 8, 32, 5


def refuse_masks(store: ImageStore) -> None:
    folders = defaultdict[PurePosixPath, dict[str, str]](dict)
    for name in store.names:
        path = PurePosixPath(name)
        folders[path.parent][path.stem] = name
    for files in folders.values():
        for stem, name in files.items():
            if (plain := _MASK_ENDING.sub("", stem)) != stem and plain in files:
                raise _refusal(store, name, files[plain])
    siblings = defaultdict[PurePosixPath, set[PurePosixPath]](set)
    for folder in folders:
        for path in (folder, *folder.parents[:-1]):
            siblings[path.parent].add(path)
    for group in siblings.values():
        masks, pictures = ([p for p in group if _is_called(p, w)] for w in (_MASK, _PICTURE))
        if masks and pictures:
            raise _refusal(store, min(masks), min(pictures))
        for mask, picture in permutations(sorted(group), 2) if len(group) == 2 else []:
            if _are_masks_of(store, folders.get(mask, {}), folders.get(picture, {})):
                raise _refusal(store, mask, picture)


def _is_called(folder: PurePosixPath, words: str) -> bool:
    return bool(re.fullmatch(rf"(.*[-_. ])?({words})(tr|ts)?", folder.name, re.IGNORECASE))


def _are_masks_of(store: ImageStore, masks: dict[str, str], pictures: dict[str, str]) -> bool:
    """By their content, for folders under any name."""
    if len(masks) < EXAMINED or {_MASK_ENDING.sub("", stem) for stem in masks} != pictures.keys():
        return False

    def has_at_most(colours: int, name: str) -> bool:
        with store.open(name) as image:
            return image.convert("RGB").getcolors(colours) is not None

    some_masks, some_pictures = (list(files.values())[:EXAMINED] for files in (masks, pictures))
    return all(has_at_most(MOST_MASK_COLOURS, name) for name in some_masks) and not any(
        has_at_most(FEWEST_PICTURE_COLOURS, name) for name in some_pictures
    )


def _refusal(store: ImageStore, mask: object, picture: object) -> InputError:
    return InputError(
        f"{store.path}: {mask} seems to hold masks for {picture}. {NO_SEGMENTATION}. If the "
        "folders are classes, list them in --labels."
    )
