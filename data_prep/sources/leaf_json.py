"""LEAF's JSON shards, whether unsplit or in train/ and test/."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import simdjson

from fedpace.common.console import warn
from fedpace.common.data.samples import Samples
from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.disk_buffer import DiskBuffer
from fedpace.data_prep.files import open_bytes, wrap_read_errors
from fedpace.data_prep.labels import LabelEncoder
from fedpace.data_prep.numeric import FEMNIST_CLASSES, PixelEncoder, check_lengths, numeric_encoder
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array, SampleEncoder, Shard, Source, User, empty_like
from fedpace.data_prep.sources.celeba import CelebAEncoder
from fedpace.data_prep.sources.image_files import SUFFIXES as IMAGE_SUFFIXES
from fedpace.data_prep.sources.json_stream import JsonStream, plain
from fedpace.data_prep.sources.text import CharacterEncoder, WordEncoder

Decode = Callable[[Any, Any], Samples]
"""A function from one user's x and y in JSON to its samples."""
Recognised = tuple[str, SampleEncoder, LabelEncoder | None, Decode]
T = TypeVar("T")


def open_leaf(
    train: list[Path], test: list[Path], options: PrepareOptions, scratch: Path
) -> Source:
    """Open LEAF's JSON files as a source. With no `test` files, `train` is the unsplit data."""
    for path in train + test:
        with wrap_read_errors(path):
            limits.check_size(path, path.stat().st_size, limits.SHARD_BYTES, "Cut it into shards.")
    name, encoder, labels, decode = _recognise(train + test, options)
    if not test:
        shards = ([User.unsplit(*user) for user in s.items()] for s in _read_all(train, decode))
        return Source(name, encoder, shards, len(train), labels=labels)
    joined = _joined(train, test, decode, scratch)
    return Source(name, encoder, joined, len(train) + 1, split=True, labels=labels)


def _joined(train: list[Path], test: list[Path], decode: Decode, scratch: Path) -> Iterator[Shard]:
    """Yield shards with both splits.

    A user's test samples can be in any test shard, so those are read first and kept on disk.
    """
    buffer = DiskBuffer(scratch)
    spilled = {
        name: buffer.add(s) for shard in _read_all(test, decode) for name, s in shard.items()
    }
    for shard in _read_all(train, decode):
        yield [
            User(
                name,
                samples,
                buffer.read(spilled.pop(name)) if name in spilled else empty_like(samples),
            )
            for name, samples in shard.items()
        ]
    held_out = ((name, buffer.read(rows)) for name, rows in spilled.items())
    yield [User(name, empty_like(samples), samples) for name, samples in held_out]


def _read_all(paths: list[Path], decode: Decode) -> Iterator[dict[str, Samples]]:
    file_of: dict[str, Path] = {}
    miscounted = []
    for path in paths:
        header: dict[str, Any] = {}
        shard = {}
        for name, samples in _records(path, header, decode):
            if name in file_of:
                raise InputError(
                    f"User {name!r} is in {file_of[name]} and again in {path}. Remove one."
                )
            file_of[name], shard[name] = path, samples
        with wrap_read_errors(path):
            shard = _in_listed_order(shard, header.get("users", list(shard)))
        counts = [len(samples.y) for samples in shard.values()]
        if header.get("num_samples", counts) != counts:
            miscounted.append(path)
        yield shard
    if miscounted:
        others = f" and {len(miscounted) - 1} more files" if miscounted[1:] else ""
        warn(f"num_samples is wrong in {miscounted[0]}{others}. The labels were counted instead.")


def _in_listed_order(shard: dict[str, Samples], listed: Any) -> dict[str, Samples]:
    if not isinstance(listed, list):
        raise ValueError("`users` is not a list")
    names = Counter(map(str, listed))
    for name, count in names.items():
        if count > 1:
            raise ValueError(f"user {name!r} is in `users` {count} times")
        if name not in shard:
            raise ValueError(f"user {name!r} is in `users` but not in `user_data`")
    if unlisted := [name for name in shard if name not in names]:
        raise ValueError(f"user {unlisted[0]!r} is in `user_data` but not in `users`")
    return {name: shard[name] for name in names}


def _records(
    path: Path, header: dict[str, Any], use: Callable[[Any, Any], T]
) -> Iterator[tuple[str, T]]:
    """Yield each user's name and `use(x, y)`. The file's other members go into `header`."""
    with wrap_read_errors(path), open_bytes(path) as file:
        stream = JsonStream(file)
        for key in stream.keys():  # noqa: SIM118
            if key != "user_data":
                header[key] = plain(stream.value())
                continue
            header[key] = None
            for name in stream.keys():  # noqa: SIM118
                with wrap_read_errors(f"{path}, user {name!r}"):
                    if not name.encode():
                        raise ValueError("a user's id cannot be empty")
                    result = use(*_x_and_y(stream.value()))
                yield name, result
        stream.finish()
        if "user_data" not in header:
            raise ValueError("it has no `user_data`, so it is not LEAF's JSON")


def _x_and_y(record: Any) -> tuple[Any, Any]:
    if isinstance(record, dict | simdjson.Object):
        x, y = record.get("x"), record.get("y")
        if isinstance(x, list | simdjson.Array) and isinstance(y, list | simdjson.Array):
            check_lengths(x, y)
            return x, plain(y)
    raise ValueError("a user's data must be an object with the lists `x` and `y`")


def _numbers(x: Any) -> Array:
    if isinstance(x, simdjson.Array) and len(x):
        # Copied in one call, with no Python float ever made. That flattens, so check the rows.
        lengths = {len(row) if isinstance(row, simdjson.Array) else 0 for row in x}
        try:
            values = np.frombuffer(x.as_buffer(of_type="d"))
        except TypeError:
            pass
        else:
            if lengths == {len(values) / len(x)}:
                return values.reshape(len(x), -1)
    rows = plain(x)
    widths = [len(row) if isinstance(row, list) else 1 for row in rows]
    for index, width in enumerate(widths):
        if width != widths[0]:
            raise ValueError(f"x is ragged: sample {index} has {width} values, not {widths[0]}")
    try:
        return np.array(rows, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("x is ragged, or holds something that is not a number") from None


def _recognise(paths: list[Path], options: PrepareOptions) -> Recognised:
    """Detect the kind of dataset from its first user with any samples."""
    labels = LabelEncoder(options)

    def recognise(x: Any, y: list[Any]) -> Recognised | None:
        if not y:
            return None
        first = plain(x[0])
        if isinstance(y[0], dict):
            raise ValueError("its labels are objects, as in LEAF's Reddit, which is not supported")
        if not isinstance(first, str) and not _is_tweet(first):
            return _numeric(_numbers(x), options)
        if isinstance(first, str) and first.lower().endswith(IMAGE_SUFFIXES):
            images = CelebAEncoder(list(paths[0].resolve().parents)[:2], options, ())
            return "LEAF JSON of image names", images, labels, _labelled(images.positions, labels)
        if isinstance(first, str) and _are_next_characters(plain(x), y):
            characters = CharacterEncoder(len(first))
            return (
                "LEAF JSON of characters",
                characters,
                None,
                lambda x, y: characters.decode(plain(x), y),
            )
        words = WordEncoder(options)
        return "LEAF JSON of words", words, labels, _labelled(words.tokens, labels)

    for path in paths:
        for _, found in _records(path, {}, recognise):
            if found:
                return found
    raise InputError(f"{paths[0].parent}: no user in its JSON has any samples.")


def _labelled(encode: Callable[[list[Any]], Array], labels: LabelEncoder) -> Decode:
    return lambda x, y: Samples(encode(plain(x)), labels.encode(y))


def _are_next_characters(x: list[Any], y: list[Any]) -> bool:
    """Return whether the task is next-character prediction, and not classifying short texts."""
    return (
        isinstance(y[0], str) and len(y[0]) == 1 and len({len(str(text)) for text in x[:20]}) == 1
    )


def _is_tweet(sample: Any) -> bool:
    """Return whether a sample is Sent140's list of fields, and not numbers saved as text."""
    if not isinstance(sample, list) or len(sample) < 5:
        return False
    texts = all(isinstance(field, str) for field in sample[1:5])
    return texts and not all(re.fullmatch(r"[-+.\deE]+", field) for field in sample[1:5])


def _numeric(first: Array, options: PrepareOptions) -> Recognised:
    pixels = first.shape[1:] == (784,) and 0 <= first.min() <= first.max() <= 1
    if pixels and not (options.shape or options.like_schema) and options.kind in (None, "image"):
        options = options.model_copy(update={"shape": (28, 28)})
    encoder = numeric_encoder(first, options)
    if isinstance(encoder, PixelEncoder) and encoder.light and encoder.shape == (28, 28):
        encoder.class_names = FEMNIST_CLASSES
    name, labels = f"LEAF JSON of {encoder.kind}s", LabelEncoder(options, encoder.class_names)
    return (
        name,
        encoder,
        labels,
        lambda x, y: Samples(encoder.encode(_numbers(x)), labels.encode(y)),
    )
