"""Encoding text as tokens: Shakespeare's characters and Sent140's words."""

import re
import string
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from typing_extensions import override

from fedpace.common.console import warn
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import HASHED_WORD, Kind, Schema, is_hashed
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array, SampleEncoder, User

ALPHABET = f"\n !\"&'(),-.{string.digits}:;>?{string.ascii_uppercase}[]{string.ascii_lowercase}}}"
"""LEAF's 80 symbols, in LEAF's order."""
WINDOW = 80
TWEET_WORDS = 25
VOCABULARY_SIZE = 10_000
_SPECIAL = ("<pad>", "<unknown>")
_PAD, _UNKNOWN = 0, 1
_WORD = re.compile(r"[\w']+|[.,!?;]")


class CharacterEncoder(SampleEncoder):
    """An encoder of windows of text, each labelled with the character that follows it."""

    kind: Kind = "text"

    def __init__(self, window: int = WINDOW) -> None:
        self._window = window
        self.overlap = window - 1
        self._tokens = np.full(256, len(ALPHABET), np.uint8)
        self._tokens[list(ALPHABET.encode())] = np.arange(len(ALPHABET))
        self._warned = False

    def decode(self, x: list[Any], y: list[Any]) -> Samples:
        """Convert LEAF's windows and next characters to samples."""
        for index, (window, label) in enumerate(zip(x, y, strict=True)):
            if not isinstance(window, str) or len(window) != self._window:
                raise ValueError(f"sample {index} is not a text of {self._window} characters")
            if not isinstance(label, str) or len(label) != 1:
                raise ValueError(f"label {index} is not a single character")
        windows = self._encode("".join(x)).reshape(len(x), self._window)
        return Samples(windows, self._encode("".join(y)).astype(np.int32))

    def windows(self, speeches: Iterable[str]) -> Samples:
        """Return every window of the speeches, joined as LEAF joins them."""
        tokens = self._encode(" ".join(" ".join(speeches).split()))
        if len(tokens) <= self._window:
            return self.decode([], [])
        x = sliding_window_view(tokens[:-1], self._window)
        return Samples(x, tokens[self._window :].astype(np.int32))

    @override
    def schema(self, classes: int) -> Schema:
        return Schema(
            kind=self.kind,
            shape=(self._window,),
            classes=len(ALPHABET),
            class_names=tuple(ALPHABET),
            vocabulary=tuple(ALPHABET),
            default_model="char-lstm",
        )

    def _encode(self, text: str) -> Array:
        points = np.frombuffer(text.encode("utf-32-le"), "<u4")
        tokens: Array = self._tokens.take(points, mode="clip")
        if (unknown := tokens == len(ALPHABET)).any():
            if not self._warned:
                example = text[unknown.argmax()]
                warn(f"Characters outside LEAF's alphabet, such as {example!r}, become spaces.")
            self._warned = True
            tokens[unknown] = ALPHABET.index(" ")
        return tokens


class WordEncoder(SampleEncoder):
    """An encoder of a short text's first words.

    The vocabulary is hashed, or comes from the training samples alone.
    """

    kind: Kind = "text"
    supported = frozenset({"vocabulary"})

    def __init__(self, options: PrepareOptions) -> None:
        self._given = options.like_schema.vocabulary if options.like_schema else ()
        if options.vocabulary == "hashed":
            self._given = (*_SPECIAL, *map(HASHED_WORD.format, range(2, VOCABULARY_SIZE)))
        self._vocabulary = self._given
        start = self._given or _SPECIAL
        self._numbers = {word: number for number, word in enumerate(start)}

    def tokens(self, x: list[Any]) -> Array:
        """Return padded rows of provisional word numbers, which `finish` maps to the vocabulary."""
        rows = np.full((len(x), TWEET_WORDS), _PAD, np.int32)
        for index, tweet in enumerate(x):
            # Sent140's fields are id, date, query, user and text, and sometimes one more.
            text = tweet[4] if isinstance(tweet, list) and len(tweet) > 4 else tweet
            if not isinstance(text, str):
                raise ValueError(f"sample {index} is neither a text nor Sent140's list of fields")
            words = _WORD.findall(text.lower())[:TWEET_WORDS]
            if is_hashed(self._given):
                words = [HASHED_WORD.format(self._bucket(word)) for word in words]
            numbers = [self._numbers.setdefault(word, len(self._numbers)) for word in words]
            rows[index, : len(words)] = numbers
        return rows

    @override
    def finish(self, users: Iterable[User]) -> Iterator[User]:
        users = list(users)
        kept = list(range(len(self._given))) or self._commonest(users)
        words = list(self._numbers)
        self._vocabulary = tuple(words[number] for number in kept)
        tokens = np.full(len(words), _UNKNOWN, np.uint16)
        tokens[kept] = np.arange(len(kept))
        for name, *splits in users:
            yield User(name, *(Samples(tokens[x], y) for x, y in splits))

    def _bucket(self, word: str) -> int:
        return 2 + zlib.crc32(word.encode()) % (len(self._given) - 2)

    def _commonest(self, users: list[User]) -> list[int]:
        words, counts = list(self._numbers), np.zeros(len(self._numbers), int)
        for user in users:
            np.add.at(counts, user.train.x, 1)
        seen = [int(number) for number in np.flatnonzero(counts) if number > _UNKNOWN]
        seen.sort(key=lambda number: (-counts[number], words[number]))
        return [_PAD, _UNKNOWN, *seen][:VOCABULARY_SIZE]

    @override
    def schema(self, classes: int) -> Schema:
        return Schema(
            kind=self.kind,
            shape=(TWEET_WORDS,),
            classes=max(2, classes),
            vocabulary=self._vocabulary,
            default_model="bag-of-words",
        )
