"""Telling from their names which files, folders or rows are for training and which for testing."""

import re
from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

from fedpace.common.console import note
from fedpace.common.errors import InputError


class Side(IntEnum):
    TRAIN = 0
    TEST = 1
    VALIDATION = 2


_WORDS = {
    Side.TRAIN: "train|training|trn",
    Side.TEST: "test|testing|tst|holdout|heldout|hold.out|held.out",
    Side.VALIDATION: "val|valid|validation|validate|dev|eval|evaluation",
}
# Only as a whole name or an extension, since these can mean much else.
_SHORT = {"tra": Side.TRAIN, "tr": Side.TRAIN, "tes": Side.TEST, "te": Side.TEST}
_FILLER = r"set|data|dataset|images|split|file"
# A word ends where the letters do, or where a capital letter starts the next.
_START, _END = r"(?:(?<![A-Za-z])|(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z]))", r"(?![a-z]|(?<=[A-Z])[A-Z])"
_PATTERNS = {
    side: re.compile(rf"{_START}(?i:(?:{words})(?:[-_. ]?(?:{_FILLER}))?){_END}")
    for side, words in _WORDS.items()
}
_SHARD = re.compile(r"\d+-of-\d+(-[0-9a-f]+)?")


class Named(NamedTuple):
    """What a name says."""

    side: Side | None
    rest: str
    """The name without the word for its side, as `north` is of `north_train`."""


def read_name(name: str, others: Collection[str] = ()) -> Named:
    """Such as `Training`, `test_north`, `KDDTest+` or `seg-val`. Among `others`, a word may also
    be run into the name, as in `mnisttest` beside `mnisttrain`."""
    if name.lower() in _SHORT:
        return Named(_SHORT[name.lower()], "")
    found = [(m.start(), m.end(), s) for s, p in _PATTERNS.items() for m in p.finditer(name)]
    if found:
        start, end, side = max(found)
        return Named(side, _without(name, start, end))
    for word, other, side in (("test", "train", Side.TEST), ("train", "test", Side.TRAIN)):
        if (start := name.rfind(word)) >= 0 and other.join(name.rsplit(word, 1)) in others:
            return Named(side, _without(name, start, start + len(word)))
    return Named(None, name)


def side_of(name: str) -> Side | None:
    return read_name(name).side


def kept_sides(present: Collection[Side | None]) -> dict[Side | None, Side]:
    """What each side of a source becomes. A validation set that is missing here is not used."""
    kept: dict[Side | None, Side] = {Side.TRAIN: Side.TRAIN, Side.TEST: Side.TEST}
    if Side.VALIDATION in present and Side.TEST not in present:
        note("The source has no test set, so its validation set serves as one.")
        return kept | {Side.VALIDATION: Side.TEST}
    if Side.VALIDATION in present:
        note("The validation set is not used: a run validates on a share of the training data.")
    return kept


def split_of(where: object, names: Collection[str]) -> dict[str, Named] | None:
    """If the names make a split, what each says. Beside a test set, a plain name trains."""
    found = {name: read_name(name, names) for name in sorted(names)}
    sides = {named.side for named in found.values()}
    if not sides & {Side.TEST, Side.VALIDATION} or not sides & {Side.TRAIN, None}:
        return None
    if not sides & {Side.TRAIN, Side.TEST} and not any(
        named.side and named.rest in ("", *names) for named in found.values()
    ):
        # Such as the valley of `val_verde`.
        return None
    bare = {named.side for named in found.values() if not named.rest}
    if None in sides and bare >= {Side.TRAIN, Side.TEST}:
        others = [name for name, named in found.items() if named.side is None]
        raise InputError(
            f"{where} mixes a split with other things: {others[:12]}. Move those away."
        )
    return {name: Named(side or Side.TRAIN, rest) for name, (side, rest) in found.items()}


def _without(name: str, start: int, end: int) -> str:
    parts = (name[:start], _SHARD.sub("", name[end:]))
    return "_".join(filter(None, (part.strip("-_. +") for part in parts)))
