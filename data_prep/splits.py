"""Detecting from their names which files, folders or rows are for training and for testing."""

import re
from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

from fedpace.common.console import note
from fedpace.common.errors import InputError


class SplitId(IntEnum):
    """The split that a source puts a sample in."""

    TRAIN = 0
    TEST = 1
    VALIDATION = 2


_WORDS = {
    SplitId.TRAIN: "train|training|trn",
    SplitId.TEST: "test|testing|tst|holdout|heldout|hold.out|held.out",
    SplitId.VALIDATION: "val|valid|validation|validate|dev|eval|evaluation",
}
# Only as a whole name or an extension, since these can mean much else.
_SHORT = {"tra": SplitId.TRAIN, "tr": SplitId.TRAIN, "tes": SplitId.TEST, "te": SplitId.TEST}
_FILLER = r"set|data|dataset|images|split|file"
# A word ends where the letters do, or where a capital letter starts the next.
_START, _END = r"(?:(?<![A-Za-z])|(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z]))", r"(?![a-z]|(?<=[A-Z])[A-Z])"
_PATTERNS = {
    split_id: re.compile(rf"{_START}(?i:(?:{words})(?:[-_. ]?(?:{_FILLER}))?){_END}")
    for split_id, words in _WORDS.items()
}
_SHARD = re.compile(r"\d+-of-\d+(-[0-9a-f]+)?")


class ParsedName(NamedTuple):
    """A file's or folder's name, parsed into its split and the rest."""

    split_id: SplitId | None
    rest: str
    """The name without the word for its split, such as `north` for `north_train`."""


def parse_name(name: str, others: Collection[str] = ()) -> ParsedName:
    """Parse a name such as `Training`, `test_north`, `KDDTest+` or `seg-val`.

    The split's word may also be run into the name if `others` has the counterpart, as with
    `mnisttest` and `mnisttrain`.
    """
    if name.lower() in _SHORT:
        return ParsedName(_SHORT[name.lower()], "")
    found = [(m.start(), m.end(), s) for s, p in _PATTERNS.items() for m in p.finditer(name)]
    if found:
        start, end, split_id = max(found)
        return ParsedName(split_id, _without(name, start, end))
    for word, other, split_id in (
        ("test", "train", SplitId.TEST),
        ("train", "test", SplitId.TRAIN),
    ):
        if (start := name.rfind(word)) >= 0 and other.join(name.rsplit(word, 1)) in others:
            return ParsedName(split_id, _without(name, start, start + len(word)))
    return ParsedName(None, name)


def split_id_of(name: str) -> SplitId | None:
    """Return the split that a name mentions, or None."""
    return parse_name(name).split_id


def map_splits(present: Collection[SplitId | None]) -> dict[SplitId | None, SplitId]:
    """Map each split of a source to the dataset's split. An unused validation set is left out."""
    kept: dict[SplitId | None, SplitId] = {SplitId.TRAIN: SplitId.TRAIN, SplitId.TEST: SplitId.TEST}
    if SplitId.VALIDATION in present and SplitId.TEST not in present:
        note("The source has no test set, so its validation set serves as one.")
        return kept | {SplitId.VALIDATION: SplitId.TEST}
    if SplitId.VALIDATION in present:
        note("The validation set is not used: a run validates on a share of the training data.")
    return kept


def detect_split(where: object, names: Collection[str]) -> dict[str, ParsedName] | None:
    """Parse names that together form a split, or return None if they do not.

    Beside a test set, a name that mentions no split is for training.
    """
    found = {name: parse_name(name, names) for name in sorted(names)}
    split_ids = {parsed.split_id for parsed in found.values()}
    if not split_ids & {SplitId.TEST, SplitId.VALIDATION} or not split_ids & {SplitId.TRAIN, None}:
        return None
    if not split_ids & {SplitId.TRAIN, SplitId.TEST} and not any(
        parsed.split_id and parsed.rest in ("", *names) for parsed in found.values()
    ):
        # Such as the valley of `val_verde`.
        return None
    bare = {parsed.split_id for parsed in found.values() if not parsed.rest}
    if None in split_ids and bare >= {SplitId.TRAIN, SplitId.TEST}:
        others = [name for name, parsed in found.items() if parsed.split_id is None]
        raise InputError(
            f"{where} mixes a split with other things: {others[:12]}. Move those away."
        )
    return {
        name: ParsedName(split_id or SplitId.TRAIN, rest)
        for name, (split_id, rest) in found.items()
    }


def _without(name: str, start: int, end: int) -> str:
    parts = (name[:start], _SHARD.sub("", name[end:]))
    return "_".join(filter(None, (part.strip("-_. +") for part in parts)))
