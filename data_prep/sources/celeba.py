"""CelebA (Liu et al. 2015): each person is a user, and one attribute is the label."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fedpace.common.console import warn
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError, suggest
from fedpace.data_prep.files import entries, open_text, wrap_read_errors
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array, Source, User
from fedpace.data_prep.sources.image_files import ImageFileEncoder, ImageStore

IDENTITIES, ATTRIBUTES, IMAGES = "identity_celeba", "list_attr_celeba", "img_align_celeba"
FEWEST_IMAGES = 5
"""LEAF drops smaller identities before it samples."""


def find(folder: Path, stem: str) -> Path | None:
    """Find a file where LEAF, the official download or Kaggle puts it, preferring a folder to a
    zip."""
    folders = (folder / inner for inner in ("", "raw", "data/raw", "Anno", "Img"))
    found = (path for parent in folders if parent.is_dir() for path in entries(parent))
    return next((path for path in found if path.name.lower().partition(".")[0] == stem), None)


class CelebAEncoder(ImageFileEncoder):
    """An encoder of CelebA's images, which samples refer to by file name."""

    supported = ImageFileEncoder.supported | {"images"}

    def __init__(self, near: list[Path], options: PrepareOptions, names: tuple[str, ...]) -> None:
        path = Path(options.images) if options.images else None
        for folder in near:
            path = path or find(folder, IMAGES)
        if path is None:
            raise InputError(f"No {IMAGES} folder or zip is in {near[0]}. Name it with --images.")
        schema = Schema(
            kind="image",
            shape=(84, 84, 3),
            classes=2,
            class_names=names,
            default_model="celeba-cnn",
        )
        super().__init__(ImageStore(path), schema, options)
        self._positions: dict[str, int] = {}
        for position, name in enumerate(self._store.names):
            first = self._positions.setdefault(PurePosixPath(name).name, position)
            if first != position:
                raise InputError(f"{path} has both {self._store.names[first]!r} and {name!r}.")

    def positions(self, x: list[Any]) -> Array:
        """Return the indices of those file names in the image store."""
        for name in x:
            if not isinstance(name, str) or name not in self._positions:
                raise ValueError(f"the image {name!r} is missing from {self._store.path}")
        return np.array([self._positions[name] for name in x], int)


def open_celeba(folder: Path, identities: Path, options: PrepareOptions) -> Source:
    """Open CelebA from its folder and its file of identities."""
    if (attributes := find(folder, ATTRIBUTES)) is None:
        raise InputError(f"{folder} has {identities.name} but no {ATTRIBUTES}.txt. Add that file.")
    attribute, labels = _read_attribute(attributes, options.attribute)
    encoder = CelebAEncoder([folder], options, (f"not {attribute}", attribute))
    people, users = _read_identities(identities), []
    for person, images in people.items():
        if len(images) < FEWEST_IMAGES:
            continue
        with wrap_read_errors(f"{identities}, user {person!r}"):
            if unlabelled := [image for image in images if image not in labels]:
                raise ValueError(f"the image {unlabelled[0]!r} has no line in {attributes.name}")
            y = np.array([labels[image] for image in images], np.int32)
            users.append(User.unsplit(person, Samples(encoder.positions(images), y)))
    if not users:
        raise InputError(f"{identities} lists nobody with {FEWEST_IMAGES} images or more.")
    if few := len(people) - len(users):
        warn(f"{few} people have fewer than {FEWEST_IMAGES} images and are left out, as in LEAF.")
    return Source("CelebA", encoder, [users], supported=frozenset({"attribute"}))


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    with wrap_read_errors(path), open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if fields := line.replace(",", " ").split():
                yield line_number, fields


def _read_identities(path: Path) -> dict[str, list[str]]:
    people: dict[str, list[str]] = {}
    seen = set()
    for line, fields in _lines(path):
        if len(fields) != 2:
            raise InputError(f"{path}, line {line}: expected an image's name and a person's id.")
        image, person = fields
        if image in seen:
            raise InputError(f"{path}, line {line}: {image!r} is listed for the second time.")
        seen.add(image)
        people.setdefault(person, []).append(image)
    return people


def _read_attribute(path: Path, wanted: str) -> tuple[str, dict[str, bool]]:
    """Return the attribute's name as the file spells it, and its value for each image."""
    lines = _lines(path)
    # The official file opens with a count, and Kaggle's names the column of images too.
    header = next((fields for _, fields in lines if not fields[0].isdigit()), [])
    names = [name for name in header if name != "image_id"]
    if not names or {"1", "-1"} & {*names}:
        raise InputError(f"{path} lacks the line that names the attributes.")
    lowered = [name.lower() for name in names]
    if wanted.lower() not in lowered:
        raise InputError(f"{path} has no attribute {wanted!r}. {suggest(wanted, names)}")
    column, labels = lowered.index(wanted.lower()), {}
    for line, (image, *values) in lines:
        if len(values) != len(names) or values[column] not in ("1", "-1"):
            raise InputError(
                f"{path}, line {line}: expected a file name and {len(names)} values of 1 or -1."
            )
        if image in labels:
            raise InputError(f"{path}, line {line}: {image!r} is listed for the second time.")
        labels[image] = values[column] == "1"
    return names[column], labels
