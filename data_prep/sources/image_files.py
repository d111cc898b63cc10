"""Image files in a folder or a zip, which are decoded only once they are selected."""

import os
import warnings
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from typing_extensions import override

from fedpace.common.data.schema import Kind, Schema, has_light_background
from fedpace.data_prep import limits
from fedpace.data_prep.files import is_system_file, wrap_read_errors
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array, SampleEncoder

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


class EncodedImages(ABC):
    """A collection of images in their file formats, accessed by name."""

    path: Path
    names: list[str]

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Return an image's undecoded bytes."""

    @contextmanager
    def open(self, name: str) -> Iterator[Image.Image]:
        """Open an image, refusing one that is damaged or too large."""
        with wrap_read_errors(self.path / name), warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            too_large = ValueError(f"it is over the limit of {limits.IMAGE_PIXELS:,} pixels")
            try:
                image = Image.open(BytesIO(self.read(name)), formats=_FORMATS)
                if image.width * image.height > limits.IMAGE_PIXELS:
                    raise too_large
                if max(image.size) > limits.IMAGE_SIDE:
                    raise ValueError(f"it is over the limit of {limits.IMAGE_SIDE:,} pixels a side")
                yield image
            except Image.DecompressionBombError:
                raise too_large from None
            except (UnidentifiedImageError, SyntaxError, NotImplementedError):
                raise ValueError("it is damaged, or not an image. Replace or remove it") from None


class ImageStore(EncodedImages):
    """The images in a folder, or in a zip, which is read without unpacking."""

    def __init__(self, path: Path) -> None:
        is_image = path.suffix.lower() in SUFFIXES and path.is_file()
        self.path = path.parent if is_image else path
        with wrap_read_errors(path):
            self._zip = None if self.path.is_dir() else zipfile.ZipFile(path)
            found = [path.name] if is_image else self._zip.namelist() if self._zip else self._walk()
            files = sorted(n for n in found if not any(map(is_system_file, n.split("/"))))
        self.names = [name for name in files if name.lower().endswith(SUFFIXES)]
        self.others = [name for name in files if not name.lower().endswith((*SUFFIXES, "/"))]

    @override
    def read(self, name: str) -> bytes:
        if self._zip:
            entry = self._zip.getinfo(name)
            size = entry.file_size
            if entry.flag_bits & 1:
                raise ValueError("the zip has a password; unpack it first")
        else:
            size = (self.path / name).stat().st_size
        limits.check_size(self.path / name, size, limits.RECORD_BYTES, "Scale the image down.")
        return self._zip.read(name) if self._zip else (self.path / name).read_bytes()

    def _walk(self) -> Iterator[str]:
        for folder, folders, files in os.walk(self.path, onerror=_raise, followlinks=True):
            folders[:] = [name for name in folders if not is_system_file(name)]
            inside = PurePosixPath(Path(folder).relative_to(self.path))
            yield from (str(inside / name) for name in files)


def _raise(error: OSError) -> None:
    raise error


def is_high_depth(image: Image.Image) -> bool:
    """Return whether the image has more than 8 bits a channel."""
    return image.mode.startswith(("I", "F"))


def resize_image(
    image: Image.Image, shape: tuple[int, ...], pixel_range: tuple[float, float] | None = None
) -> Image.Image:
    """Return the image upright, in 8 bits, on white where transparent, and resized uncropped."""
    image = ImageOps.exif_transpose(image)
    if is_high_depth(image):
        low, high = pixel_range or (0, 65535)
        # Whole numbers fall into 256 equal parts, which for 16 bits is their upper byte.
        span = high - low + (image.mode != "F")
        levels = (np.nan_to_num(np.asarray(image, np.float64)) - low) * 256 / span
        image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB" if shape[2:] == (3,) else "L")
    return image.resize((shape[1], shape[0]), Image.Resampling.BICUBIC)


class ImageFileEncoder(SampleEncoder):
    """An encoder that holds each image as its index in a store until it has to be decoded."""

    kind: Kind = "image"
    supported = frozenset({"shape", "pixels"})

    def __init__(
        self,
        store: EncodedImages,
        schema: Schema,
        options: PrepareOptions,
        fit: Callable[[Image.Image, tuple[int, ...]], Image.Image] = resize_image,
    ) -> None:
        shape = options.shape or (options.like_schema or schema).shape
        self._shape = shape[:2] if shape[2:] == (1,) else shape
        if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
            raise ValueError("--shape for images is HEIGHTxWIDTH, or HEIGHTxWIDTHx3 for colour")
        if max(shape) > limits.IMAGE_SIDE:
            raise ValueError(f"--shape is over the limit of {limits.IMAGE_SIDE:,} pixels a side")
        self._store, self._schema, self._fit = store, schema, fit
        self._as_floats = options.float_pixels

    @override
    def load(self, x: Array) -> Array:
        size = len(x) * int(np.prod(self._shape)) * (4 if self._as_floats else 1)
        advice = "Give a smaller --shape, or more --users."
        limits.check_size("One user's share of the images", size, limits.TABLE_BYTES, advice)
        pixels = np.empty((len(x), *self._shape), np.uint8)
        for row, position in enumerate(x):
            with self._store.open(self._store.names[position]) as image:
                pixels[row] = np.asarray(self._fit(image, self._shape))
        return pixels / np.float32(255) if self._as_floats else pixels

    @override
    def schema(self, classes: int) -> Schema:
        light = False
        if len(self._shape) == 2:
            spread = np.linspace(0, len(self._store.names) - 1, 20).astype(int)
            light = has_light_background(self.load(spread) / (1 if self._as_floats else 255))
        classes = max(classes, self._schema.classes)
        return self._schema.model_copy(
            update={"shape": self._shape, "classes": classes, "light_background": light}
        )
