"""KEY=VALUE overrides from the command line, applied to a study's design."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedpace.common.config.settings import Settings, override, to_config
from fedpace.common.errors import InputError
from fedpace.data_prep.options import COLUMN_LISTS
from fedpace.studies.design import Design, is_sweep, lookup, resolve_paths, values_of
from fedpace.studies.labels import union

_SOURCE_KEYS = "prepare.", "study.needs", "study.target"
_COMMA_IS_TEXT = (
    *("study.title", "study.baseline", "study.needs", "prepare.decimal", "prepare.shape"),
    *("prepare.labels", "algorithm.personal_layers", "train.class_weight", "submodel.widths"),
)


def from_words(words: Iterable[str]) -> Settings:
    """Parse KEY=VALUE arguments. `A,B` becomes a list, unless it is in quotes."""
    changes: Settings = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not (key and equals):
            raise InputError(f"Expected KEY=VALUE or KEY=A,B, such as rounds=50, and got {word!r}.")
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
            changes[key] = text[1:-1]
        elif key.endswith(_COMMA_IS_TEXT):
            changes[key] = text or None
        elif "," in text or key.endswith(tuple(f"prepare.{name}" for name in COLUMN_LISTS)):
            items = text.removeprefix("[").removesuffix("]").split(",")
            changes[key] = [item.strip() for item in items if item.strip()]
        else:
            changes[key] = {"": None, "true": True, "false": False}.get(text, text)
    return changes


def apply(design: Design, changes: Settings, *, narrow: bool = True) -> Design:
    """Return a copy of the design with the overrides applied.

    Without `narrow`, new values of an axis or a sweep are added to the file's values.
    """
    design = copy.deepcopy(design)
    if _replaces_source(design, changes):
        design.shared = {k: v for k, v in design.shared.items() if not k.startswith(_SOURCE_KEYS)}
    # Choosing arms and datasets comes last, so that the other changes may name any of them.
    for key in sorted(changes, key=lambda key: key in ("arms", "dataset")):
        value = changes[key]
        if key.startswith(("arms.", "datasets.")):
            _change_member(design, key, value, narrow)
        elif not _is_varied(design, key):
            _set(design, key, _resolved(key, value))
        elif narrow:
            _narrow(design, key, _resolved(key, value))
        else:
            _widen(design, key, _resolved(key, value))
    design.check()
    return design


def target_warnings(design: Design, changes: Settings) -> list[str]:
    """Return a warning if the file's target was dropped along with its dataset."""
    target = design.shared.get("study.target")
    if not (target and _replaces_source(design, changes)) or "study.target" in changes:
        return []
    return [
        f"The file's target of {target} is ignored, because it was set for another dataset. "
        "Give study.target=SCORE for yours."
    ]


def _replaces_source(design: Design, changes: Settings) -> bool:
    """Return whether data.path replaces [prepare], so that a study runs on the user's data."""
    return bool(changes.get("data.path")) and any(k.startswith("prepare.") for k in design.shared)


def _resolved(key: str, value: Any) -> Any:
    return resolve_paths(key, value, Path.cwd(), Path.cwd())


def _arms_sweeping(design: Design, key: str) -> list[Settings]:
    return [arm for arm in design.arms.values() if is_sweep(key, arm.get(key))]


def _is_varied(design: Design, key: str) -> bool:
    return key in ("arms", "dataset", "study.seeds", *design.grid) or bool(
        _arms_sweeping(design, key)
    )


def _narrow(design: Design, key: str, value: Any) -> None:
    values = values_of(key, value)
    if key == "study.seeds":
        design.shared[key] = value
    elif key == "arms":
        design.arms = {str(name): lookup(str(name), design.arms, "arms") for name in values}
    elif key == "dataset" or key in design.grid:
        design.grid[key] = values
    for arm in _arms_sweeping(design, key):
        arm[key] = values


def _widen(design: Design, key: str, value: Any) -> None:
    for table in [design.grid, *_arms_sweeping(design, key)]:
        if key in table:
            table[key] = union(table[key], values_of(key, value))


def _change_member(design: Design, path: str, value: Any, narrow: bool) -> None:
    title, _, rest = path.partition(".")
    members = design.arms if title == "arms" else design.datasets
    # A name may hold dots itself.
    matching = [name for name in members if rest.startswith(f"{name}.")]
    name = max(matching, key=len, default=rest.partition(".")[0])
    member, key = lookup(name, members, title), rest.removeprefix(name).removeprefix(".")
    if not key:
        raise InputError(f"{path} needs a key after it, such as {path}.train.lr=0.1.")
    if is_sweep(key, member.get(key)):
        if not narrow:
            return
        value = values_of(key, value)
    members[name] = override(member, {key: _resolved(key, value)})


def _set(design: Design, key: str, value: Any) -> None:
    if key == "algorithm.mu" and design.arms:
        # Setting it in every arm would turn FedAvg into a second FedProx.
        proximal = [arm for arm in design.arms.values() if _is_proximal(design.shared | arm)]
        if not proximal:
            raise InputError(
                f"{key} applies only to arms with a mu above 0, and there are none. "
                f"Name an arm: arms.NAME.{key}=VALUE."
            )
        for arm in proximal:
            arm[key] = value
        return
    if design.arms and all(key in arm for arm in design.arms.values()):
        raise InputError(
            f"{key} would have no effect, as every arm sets it. Name an arm: arms.NAME.{key}=VALUE."
        )
    for name, table in design.datasets.items():
        design.datasets[name] = override(table, {key: None})
        del design.datasets[name][key]
    if is_sweep(key, value) and not key.startswith("study."):
        design.grid[key] = value
    else:
        design.shared = override(design.shared, {key: value})


def _is_proximal(settings: Settings) -> bool:
    keys = [key for key in ("algorithm.name", "algorithm.mu") if key in settings]
    # A mistake here is reported when the runs are planned.
    with suppress(InputError):
        return to_config({key: values_of(key, settings[key])[0] for key in keys}).algorithm.mu > 0
    return True
