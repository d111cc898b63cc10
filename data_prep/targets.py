"""Encoding samples that have several labels: yes/no ones, numbers, or a mask. Bad ones raise
ValueError."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedpace.common.console import note
from fedpace.common.data.agreement import position_of
from fedpace.common.data.schema import NO_LABEL, Column, TaskName, target_fields
from fedpace.common.data.spellings import class_number, in_order, number_name, numbered_classes
from fedpace.common.errors import quoted_list, short_list
from fedpace.data_prep import limits
from fedpace.data_prep.labels import LabelEncoder
from fedpace.data_prep.numeric import are_tokens
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Array, Rows

# Pascal VOC and Cityscapes mark the pixels without a class so.
IGNORED_PIXEL = 255
# More different values than this, unless they count from 0, are those of a picture.
MOST_MASK_VALUES = 64


def task_for_several(rows: Rows, options: PrepareOptions) -> TaskName | None:
    """Return the task if each row has several labels, and None if it has one."""
    x, y, stated, like = rows.x, rows.y, options.stated_task, options.like_schema
    if not options.labelled:
        return None
    if any(label.categories for label in rows.labels):
        return "multitask"
    if stated == "multitask" and y.ndim > 1:
        if not rows.labels:
            raise ValueError("a multitask needs an array y_NAME for each label")
        return "regression"
    if y.ndim == 1:
        if stated in ("multilabel", "multitask", "segmentation") or (like and like.label_shape):
            raise ValueError(f"each sample has one label, and this task ({stated}) needs several")
        return None
    if stated:
        return None if stated == "classification" else stated
    if y.ndim > 2:
        return "segmentation"
    is_binary = y.dtype.kind in "biuf" and bool(((y == 0) | (y == 1) | _is_missing(y)).all())
    if rows.labels:
        return "multilabel" if is_binary else "regression"
    if is_binary and (y >= 0).all() and (y.sum(axis=1) == 1).all():
        return None
    has_positions = x.ndim == 3 or are_tokens(x, is_table=False)
    is_mask = y.shape == x.shape[:2] and (has_positions or not is_binary)
    return "segmentation" if is_mask else "multilabel"


def with_targets(rows: Rows, task: TaskName, labels: LabelEncoder, options: PrepareOptions) -> Rows:
    """Encode the rows' labels, and leave out the rows that have none."""
    like = options.like_schema
    given = like.labels if like else options.labels
    if task == "segmentation":
        names, targets = _masks(rows.y, given, rows.has_colour_masks)
    elif task == "multitask":
        names, targets = target_fields(rows.labels)["class_names"], rows.y
    else:
        names, targets = _columns(rows, task, given, bool(like))
    if like and targets.shape[1:] != like.label_shape:
        raise ValueError(f"its labels have the shape {targets.shape[1:]}, not {like.label_shape}")
    plain = names == tuple(map(str, range(len(names))))
    labels.several = {"task": task, "classes": len(names), "label_shape": targets.shape[1:]}
    labels.several["class_names"] = () if plain and not rows.labels else names
    labels.task = task
    labels.several |= target_fields(rows.labels) if task == "multitask" else {}
    flat = targets.reshape(len(targets), -1)
    if not (has_label := np.asarray(~_is_missing(flat, task).all(axis=1))).any():
        raise ValueError("every label is missing")
    if not has_label.all():
        note(f"{np.sum(~has_label):,} sample(s) have no label at all, and are left out.")
    rows = replace(rows, targets=targets).only(has_label)
    return replace(rows, y=strata(targets[has_label], task, len(names), rows.labels))


def positions_among(values: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return each value's place among the names. Numbers that are no names count from 0."""
    places, numbers = [position_of(v, names) for v in values], list(map(class_number, values))
    if None in places and all(n is not None and n < len(names) for n in numbers):
        places = numbers if all(class_number(name) is None for name in names) else places
    for value in (value for value, place in zip(values, places, strict=True) if place is None):
        raise ValueError(
            f"the label {value!r} is not among {short_list(list(names))}. Correct it, or list all "
            "of them in --labels"
        )
    return [place or 0 for place in places]


def _is_missing(y: Array, task: TaskName | None = None) -> Array:
    return np.asarray(np.isnan(y) if task in ("regression", "multitask") else ~(y >= 0))


def _columns(
    rows: Rows, task: TaskName, given: tuple[str, ...], is_inherited: bool
) -> tuple[tuple[str, ...], Array]:
    """Return the names and the values of several numbers or yes/no labels."""
    y = rows.y
    if y.ndim != 2 or y.dtype.kind not in "biuf":
        raise ValueError(f"y has shape {y.shape}; {task} needs a row of numbers for each sample")
    if y.shape[1] > limits.CLASSES:
        raise ValueError(f"a sample has more labels than the limit of {limits.CLASSES:,}")
    names = (
        tuple(label.name for label in rows.labels) or given or tuple(map(str, range(y.shape[1])))
    )
    if len(names) != y.shape[1] or (given and len(given) != len(names)):
        raise ValueError(
            f"a sample has {y.shape[1]} labels, and not those of [{quoted_list(given)}]"
        )
    if given and given != names:
        if not is_inherited:
            raise ValueError("the label columns have their own names. Remove --labels")
        y, names = y[:, np.argsort(positions_among(names, given))], given
    if task == "regression":
        with np.errstate(over="ignore"):
            if np.isinf(y := y.astype(np.float32)).any():
                raise ValueError(
                    f"a label of sample {np.isinf(y).any(axis=1).argmax()} is infinite"
                )
        return names, y
    if (y == -1).any() and not (y == 0).any():
        raise ValueError("y has -1 and no 0. Write no as 0, and a missing label as NaN")
    if (wrong := ~((y == 0) | (y == 1) | (y == NO_LABEL) | np.isnan(y))).any():
        raise ValueError(
            f"y has {y[wrong][0]:g} in row {wrong.any(axis=1).argmax()}, and yes/no labels are 1 "
            "or 0. If they are measurements, add --task regression"
        )
    return names, np.where(_is_missing(y), NO_LABEL, y).astype(np.int8)


def _masks(y: Array, given: tuple[str, ...], are_colours: bool) -> tuple[tuple[str, ...], Array]:
    """Return the names of the masks' classes, and the masks as class numbers."""
    distinct = np.unique(y)
    if y.dtype.kind in "SU":
        known = distinct[distinct.astype(str) != ""]
        values = known.astype(str).tolist()
    else:
        known = distinct[distinct >= 0]
        if (
            not are_colours
            and len(known) > 2
            and known[-1] == IGNORED_PIXEL
            and known[-2] < 2 * len(known)
        ):
            note(
                f"The value {IGNORED_PIXEL} marks the pixels without a class, which are not learnt."
            )
            known = known[:-1]
        name = "#{:06x}".format if are_colours else lambda value: number_name(float(value))
        values = list(map(name, known[: limits.CLASSES + 1]))
        is_whole = bool((known == np.rint(known.astype(float))).all())
        if not is_whole or (len(known) > MOST_MASK_VALUES and not numbered_classes(values)):
            raise ValueError(
                f"the masks have {len(known):,} different values, and need a whole number for each "
                "class. Save them without smoothing, and not as JPEG"
            )
    if len(values) > limits.CLASSES:
        raise ValueError(f"the masks have more classes than the limit of {limits.CLASSES:,}")
    if given and values == ["0", "255"] and len(given) == 2 and "255" not in given:
        values = ["0", "1"]
    names = given or numbered_classes(values) or tuple(in_order(values))
    if len(names) < 2:
        raise ValueError("the masks have only one class. List all the classes in --labels")
    numbers = np.full(len(distinct), NO_LABEL, np.int16)
    numbers[np.searchsorted(distinct, known)] = positions_among(values, names)
    masks = np.empty(y.shape, np.int16)
    for row, mask in enumerate(y):
        masks[row] = numbers[np.searchsorted(distinct, mask)]
    return names, masks


def fitted_masks(y: Array, shape: tuple[int, ...]) -> Array:
    """Return masks without a channel axis, after checking that they fit samples of that shape."""
    if y.ndim <= 4 and y.shape[1:] == shape[: y.ndim - 1] and not (y.ndim > 3 and y.shape[-1] == 1):
        return y
    for axis in (-1, 1):
        rest = tuple(np.delete(y.shape, axis)[1:].tolist())
        if not rest or rest != shape[: len(rest)]:
            continue
        if y.shape[axis] == 1:
            return y.squeeze(axis)
        if y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all() and y.sum(axis).max() == 1:
            return np.where(y.any(axis), y.argmax(axis), NO_LABEL).astype(np.int16)
    raise ValueError(
        f"y has shape {y.shape}, which is no class for each pixel or token of samples of {shape}"
    )


def strata(y: Array, task: TaskName, classes: int, labels: Sequence[Column]) -> Array:
    """Return what samples are split and partitioned by: the mean of their numbers, the first of a
    multitask's classes, or else the rarest of their labels or classes."""
    flat = y.reshape(len(y), -1)
    if task == "multitask":
        start = next(index for index, label in enumerate(labels) if label.categories)
        flat, classes = flat[:, start : start + labels[start].width], labels[start].width
    if task == "regression":
        return np.asarray(np.nanmean(flat, axis=1), np.float32)
    present = flat == 1
    if task == "segmentation":
        present = np.array([np.bincount(row + 1, minlength=classes + 1)[1:] > 0 for row in flat])
    rarity = np.where(present, present.sum(axis=0, dtype=np.int32), len(flat) + 1)
    return np.where(present.any(axis=1), rarity.argmin(axis=1), classes).astype(np.int32)
