"""Turning free text into the tokens that a model takes."""

import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.common.data.schema import Scaling, Schema

WORD_BUCKETS, DEFAULT_WORDS = 8192, 256
Texts = Mapping[str, Sequence[str]]
"""Some samples' free text, by column."""
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"


class Tokenizer(Protocol):
    """A model's way to read text."""

    length: int
    """The most tokens of one text that the model reads."""
    size: int
    """One more than the highest id."""
    padding: int

    def ids(self, texts: Sequence[str], whole: bool = False) -> list[Sequence[int]]:
        """Return each text's tokens, cut to the length unless they are wanted whole."""


class HashedWords(Tokenizer):
    """Words as buckets of their hash, which needs no vocabulary and so reveals none. In a script
    without spaces, each character and each pair of them counts as a word. Saved models depend on
    all this, so it must never change."""

    size, padding = WORD_BUCKETS, 0

    def __init__(self, length: int | None = None) -> None:
        self.length = length or DEFAULT_WORDS

    @override
    def ids(self, texts: Sequence[str], whole: bool = False) -> list[Sequence[int]]:
        return [
            [1 + zlib.crc32(word.encode()) % (self.size - 1) for word in words]
            for text in texts
            for words in [self._words(text)[: None if whole else self.length]]
        ]

    def _words(self, text: str) -> list[str]:
        plain, words = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'"), []
        for run, word in self._pattern.findall(plain):
            pieces = (run[i : i + n] for i in range(len(run)) for n in (1, 2) if i + n <= len(run))
            words += list(pieces) if run else [word]
        return words

    @cached_property
    def _pattern(self) -> Any:
        import regex

        letters = rf"[\w--[{_UNSPACED}]]+"
        return regex.compile(rf"(?V1)([{_UNSPACED}]+)|({letters}(?:'{letters})*|[\p{{So}}!?])")


class Cuts(NamedTuple):
    """How much of some texts lies past a model's length."""

    texts: int = 0
    cut_texts: int = 0
    tokens: int = 0
    cut_tokens: int = 0

    def plus(self, other: "Cuts") -> "Cuts":
        """Return the counts of both."""
        return Cuts._make(map(sum, zip(self, other, strict=True)))

    def warnings(self) -> list[str]:
        """Return a warning if anything is cut."""
        warning = (
            f"{self.cut_texts:,} of {self.texts:,} texts are longer than the model reads, and are "
            f"cut, which drops {self.cut_tokens:,} of {self.tokens:,} tokens. model.max_tokens "
            "sets the length."
        )
        return [warning] * bool(self.cut_texts)


class TextEncoder:
    """Replaces each text's features by its tokens. `schema` describes the result."""

    def __init__(self, stored: Schema, tokenizer: Tokenizer) -> None:
        self._stored, self.tokenizer, length = stored, tokenizer, tokenizer.length

        def widened(values: Sequence[Any], for_tokens: Any) -> tuple[Any, ...]:
            parts = ([for_tokens] * length if c.is_text else values[s] for c, s in stored.spans)
            return tuple(value for part in parts for value in part)

        columns = [
            c.model_copy(update={"shape": (length,)}) if c.is_text else c for c in stored.columns
        ]
        ranges, scaling = (
            widened(stored.id_ranges or [0] * stored.channels, tokenizer.size),
            stored.scaling,
        )
        changes: dict[str, Any] = {
            "columns": tuple(columns),
            "shape": (len(ranges),),
            "id_ranges": ranges,
            "fill": (),
        }
        changes["scaling"] = scaling and Scaling(
            mean=widened(scaling.mean, 0), std=widened(scaling.std, 1)
        )
        self.schema = stored.model_copy(update=changes)

    def __call__(self, x: NDArray[Any], texts: Texts) -> NDArray[np.float32]:
        """Return the samples with their texts' tokens, padded at the end."""
        encoded = np.full((len(x), self.schema.channels), self.tokenizer.padding, np.float32)
        for (column, source), (_, target) in zip(
            self._stored.spans, self.schema.spans, strict=True
        ):
            if not column.is_text:
                encoded[:, target] = x[:, source]
                continue
            for row, ids in zip(
                encoded[:, target], self.tokenizer.ids(texts[column.name]), strict=True
            ):
                row[: len(ids)] = ids
        return encoded

    def cuts(self, texts: Texts) -> Cuts:
        """Count the texts and tokens, and those that are cut."""
        whole = (ids for column in texts.values() for ids in self.tokenizer.ids(column, True))
        lengths = np.fromiter(map(len, whole), int)
        over = (lengths - self.tokenizer.length).clip(0)
        return Cuts(len(lengths), int(np.sum(over > 0)), int(lengths.sum()), int(over.sum()))
