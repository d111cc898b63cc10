"""The usual names of the folders and files that hold a split."""

import re
from collections.abc import Collection
from typing import Literal

from common.console import warn
from common.errors import InputError

Role = Literal["train", "test", "validation"]
_ROLES: dict[str, Role] = {
    "train|training": "train",
    "test|testing": "test",
    "val|valid|validation|validate|dev|eval": "validation",
}


def role_of(name: str) -> Role | None:
    """Such as `Training`, `test_set` or `seg-val`."""
    for words, role in _ROLES.items():
        if re.fullmatch(rf"(.*[-_. ])?({words})([-_. ]?(set|data|images|split))?", name.lower()):
            return role
    return None


def split_of(where: object, names: Collection[str]) -> dict[str, bool] | None:
    """If these are names of splits: for each that is to be used, whether it is the test set."""
    roles = {name: role_of(name) for name in sorted(names)}
    if not {"train", "test"} & set(roles.values()):
        return None
    if None in roles.values():
        if {"train", "test"} <= set(roles.values()):
            raise InputError(f"{where} mixes a split with other things: {list(roles)[:12]}.")
        return None
    if "train" not in roles.values():
        return None
    spare = [name for name, role in roles.items() if role == "validation"]
    if spare and "test" not in roles.values():
        warn(f"{where} has no test set, so {spare[0]} serves as one.")
        return {name: role == "validation" for name, role in roles.items()}
    if spare:
        warn(f"{where}: {spare[0]} is not used: a run validates on a share of the training data.")
    return {name: role == "test" for name, role in roles.items() if role != "validation"}
