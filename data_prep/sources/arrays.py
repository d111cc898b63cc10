"""Sources of arrays: NumPy's files, arrays in memory, and MNIST's idx files."""

import math
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from fedpace.common.console import note, warn
from fedpace.common.data.schema import Column, Roles
from fedpace.data_prep import limits, named_labels
from fedpace.data_prep.files import open_bytes, wrap_read_errors
from fedpace.data_prep.numeric import are_tokens, check_lengths
from fedpace.data_prep.options import NO_COLUMN, PrepareOptions
from fedpace.data_prep.source import Array, Rows, Source, numbered
from fedpace.data_prep.sources import named_inputs
from fedpace.data_prep.sources.rows import source_from_numbers
from fedpace.data_prep.splits import SplitId, parse_name

IDX_NAME = re.compile(r"(.*?)(train|t10k|test)?[-_.]?(images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_ROLES = {
    name: role
    for role, names in {
        "x": "x images features",
        "y": "y labels label",
        "user": "user users",
        "id": "id ids",
        "group": "group groups",
        "time": "time times",
        "split": "split",
        "sample_weight": "sample_weight sample_weights weight weights",
    }.items()
    for name in names.split()
}


def holds_arrays(names: Any) -> bool:
    """Return whether one of these names is a name for the inputs, such as `x` or `images`."""
    return any((_role(str(name))[0] or "")[:1] == "x" for name in names)


def read_arrays(arrays: Mapping[str, Any], options: PrepareOptions) -> list[Rows]:
    """Return the rows of each split from named arrays: x, y, and any annotations."""
    splits: dict[SplitId, dict[str, Array]] = {}
    for name in arrays:
        role, split = _role(name)
        if (
            role in ("x", "y")
            and isinstance(arrays, dict)
            and isinstance(named := arrays[name], Mapping)
        ):
            splits.setdefault(split, {}).update(
                {f"{role}_{key}": _array(named, key) for key in named}
            )
            continue
        if role in splits.get(split, {}):
            raise ValueError(f"more than one of {list(arrays)} could be {role}. Keep one")
        if role:
            splits.setdefault(split, {})[role] = _array(arrays, name)
    needed = {"x", "y"} if options.labelled else {"x"}
    if not splits or any(needed - {role[:1] for role in split} for split in splits.values()):
        for name in list(arrays)[:1]:
            _array(arrays, name)
        raise ValueError(
            f"it holds {list(arrays)}, not x and y, nor x_train, y_train, x_test and y_test"
        )
    if unused := [name for name in arrays if not _role(name)[0]]:
        known = ", ".join(dict.fromkeys(_ROLES.values()))
        warn(f"The arrays {unused} are not used. The names that are read are {known}.")
    found = []
    for split_id in sorted(splits):
        _pack_labels(splits[split_id])
        columns = named_inputs.pack(splits[split_id], options.like_schema)
        found.append(replace(_rows(splits[split_id], split_id), columns=columns))
    return found


def unpacked_size(path: Path) -> int:
    """Return the bytes that NumPy would allocate for a file, according to its headers."""
    with wrap_read_errors(path):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return _declared_size(file)
        with zipfile.ZipFile(path) as archive:
            return sum(
                max(entry.file_size, _declared_size(archive.open(entry)))
                for entry in archive.infolist()
            )


def read_numpy_file(path: Path, options: PrepareOptions) -> list[Rows]:
    """Return the rows of each split in a .npz or .npy file."""
    with wrap_read_errors(path):
        if path.suffix.lower() == ".npy":
            return read_arrays({"x": np.load(path, allow_pickle=False)}, options)
        with np.load(path, allow_pickle=False) as arrays:
            return read_arrays(arrays, options)


def open_blocks(name: str, blocks: list[Rows], options: PrepareOptions) -> Source:
    """Join the rows of one or more files of arrays into a source."""
    forms = {
        (b.x.shape[1:], b.y.shape[1:], b.y.dtype.names, b.users is None, b.columns) for b in blocks
    }
    if len(forms) > 1:
        raise ValueError(
            "its parts must have samples and labels of one shape, and all or none must have users"
        )
    if {options.time_column, options.group_column} - {None, NO_COLUMN}:
        raise ValueError("arrays have no columns to name. Add an array called time or group")
    rows = _joined(blocks, options)
    if rows.y.dtype.names:
        rows = _with_named_labels(rows, options)
    like = options.like_schema
    allows_missing = "missing" in options.given or bool(like and like.fill)
    if allows_missing and rows.x.dtype.kind == "f":
        rows = replace(rows, x=np.where(np.isinf(rows.x), np.nan, rows.x))
    source = source_from_numbers(name, rows, options, allows_missing)
    source.supported |= {"time_column", "group_column"}
    if rows.weights is not None:
        source.roles = Roles(weight="sample_weight")
    may_be_tokens = source.encoder.kind == "vector" and not (like or options.scale)
    if columns := blocks[0].columns:
        source.columns, source.supported = columns, source.supported | {"embedding_columns"}
        source.id_ranges = () if like else named_inputs.id_ranges(rows.x, columns, options)
    elif may_be_tokens and are_tokens(rows.x, is_table=False):
        note("The values are read as token ids. If they are measurements, add --scale standard.")
        source.id_ranges = (int(np.nanmax(rows.x)) + 1,) * rows.x.shape[1]
    return source


def _pack_labels(arrays: dict[str, Array]) -> None:
    """Replace the arrays named y_NAME by one y with a field for each, unless there is a y."""
    named = {name[2:]: arrays.pop(name) for name in list(arrays) if name.startswith("y_")}
    if named and "y" in arrays:
        warn(f"The arrays {[f'y_{name}' for name in named]} are not used, since there is a y.")
    elif len(named) == 1:
        (arrays["y"],) = named.values()
    elif named:
        lengths = {array.shape[:1] for array in named.values()}
        if len(lengths) > 1 or () in lengths:
            raise ValueError(f"the labels {list(named)} differ in their numbers of samples")
        parts = {name: a[:, 0] if a.shape[1:] == (1,) else a for name, a in sorted(named.items())}
        fields = [(name, part.dtype, part.shape[1:]) for name, part in parts.items()]
        arrays["y"] = np.empty(len(next(iter(parts.values()))), fields)
        for name, part in parts.items():
            arrays["y"][name] = part


def _with_named_labels(rows: Rows, options: PrepareOptions) -> Rows:
    if not options.labelled:
        return replace(rows, y=np.zeros(len(rows.y)))
    named = {name: rows.y[name] for name in rows.y.dtype.names or ()}
    are_numbers = all(y.ndim == 1 and y.dtype.kind in "biuf" for y in named.values())
    if are_numbers and options.stated_task in (None, "multilabel", "regression"):
        y = np.stack(list(named.values()), axis=1, dtype=np.float64)
        if options.stated_task or (np.isin(y, (0, 1)) | np.isnan(y)).all():
            return replace(rows, y=y, labels=tuple(Column(name=name) for name in named))
    if options.stated_task not in (None, "classification", "multitask"):
        raise ValueError(f"{options.stated_task} needs numbers in each y_NAME. Remove --task")
    values = {name: named_labels.as_names(name, y, options) for name, y in named.items()}
    labels, y = named_labels.encode(values, options)
    return replace(rows, y=y, labels=labels)


def _joined(blocks: list[Rows], options: PrepareOptions) -> Rows:
    def column(name: str, title: str) -> Array | None:
        parts = [part for block in blocks if (part := getattr(block, name)) is not None]
        if 0 < len(parts) < len(blocks):
            raise ValueError(f"only some of its parts have an array called {title}. Add it to all")
        return (np.concatenate(parts) if parts[1:] else parts[0]) if parts else None

    # Only the training samples' weights count.
    if any(block.weights is not None for block in blocks):
        blocks = [
            replace(b, weights=np.ones(len(b.y))) if b.weights is None and b.split_ids.all() else b
            for b in blocks
        ]
    whole: Any = {name: column(name, name) for name in ("x", "y", "users", "split_ids", "numbers")}
    names = dict.fromkeys(name for block in blocks for name in block.ids)
    subjects, times = column("subjects", "group"), column("times", "time")
    return Rows(
        **whole,
        ids={
            name: np.concatenate([b.ids.get(name, np.full(len(b.y), "", object)) for b in blocks])
            for name in names
        },
        subjects=None if subjects is None or options.group_column else numbered(subjects),
        times=None if times is None or options.time_column else _ranks(times),
        weights=column("weights", "sample_weight"),
    )


def _ranks(times: Array) -> Array:
    if times.dtype.kind not in "iufMm" or np.isnan(times).any():
        raise ValueError("time must hold numbers or NumPy's dates, with none missing")
    return np.unique(times, return_inverse=True)[1].astype(np.float64)


def _declared_size(file: IO[bytes]) -> int:
    npy = np.lib.format
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read_header(file)
    return math.prod(max(1, length) for length in shape) * max(1, int(dtype.itemsize))


def _as_text(ids: Array) -> Array:
    distinct, rows = np.unique(ids, return_inverse=True)
    return distinct.astype(str).astype(object)[rows]


def _role(name: str) -> tuple[str | None, SplitId]:
    split_id, rest = parse_name(name)
    return _ROLES.get(
        rest.lower(), rest if rest.startswith(("x_", "y_")) else None
    ), split_id or SplitId.TRAIN


def _array(arrays: Mapping[str, Any], name: str) -> Array:
    try:
        array = np.asarray(given := arrays[name])
    except ValueError as error:
        if "pickle" not in str(error):
            raise ValueError(f"cannot read {name!r}: {error}") from None
        raise ValueError(
            f"{name!r} holds Python objects or ragged rows. Reading those could run any code, so "
            "save plain arrays named x and y"
        ) from None
    may_have_gaps = array.dtype == object or (array.dtype.kind == "U" and array is not given)
    if array.ndim == 1 and may_have_gaps:
        # NumPy would turn None and NaN among words into words.
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            column = pa.array(np.asarray(given, object), from_pandas=True)
            if column.null_count:
                is_text = pa.types.is_string(column.type)
                column = column.fill_null("") if is_text else column.cast(pa.float64())
                return np.array(column.to_numpy(zero_copy_only=False).tolist())
    # pandas stores strings as objects.
    return np.array(array.tolist()) if array.dtype == object else array


def _rows(arrays: dict[str, Array], split_id: SplitId) -> Rows:
    if any(array.ndim == 0 for array in arrays.values()) or arrays["x"].dtype.kind not in "biuf":
        raise ValueError("x must be an array of numbers, and y an array of their labels")
    x = arrays["x"]
    check_lengths(x, y := arrays.get("y", np.zeros(len(x))))
    for name, array in arrays.items():
        if name not in ("x", "y") and array.shape != (len(y),):
            raise ValueError(f"{name} has shape {array.shape}; it needs one entry a sample")
    texts = {name: _as_text(arrays[name]) for name in {"user", "id", "group", "split"} & {*arrays}}
    split_ids = np.full(len(y), split_id, np.int8)
    for word in dict.fromkeys(texts.get("split", [])):
        if (parsed := parse_name(word).split_id) is None:
            raise ValueError(f"split holds {word!r}, and not train, test or validation")
        split_ids[texts["split"] == word] = parsed
    weights = arrays.get("sample_weight")
    if weights is not None and not (
        weights.dtype.kind in "biuf" and (np.isfinite(weights) & (weights >= 0)).all()
    ):
        raise ValueError("sample_weight must hold numbers of 0 or more")
    return Rows(
        x,
        y[:, 0] if y.shape[1:] == (1,) else y,
        texts.get("user"),
        split_ids,
        np.arange(1, len(y) + 1),
        ids={name: texts[name] for name in ("id", "group") if name in texts},
        subjects=texts.get("group"),
        times=arrays.get("time"),
        weights=None if weights is None else weights.astype(np.float64),
    )


def open_idx(paths: list[Path], options: PrepareOptions) -> Source:
    """Open the idx files of MNIST or of a dataset like it."""
    splits: dict[str, dict[str, Path]] = {"train": {}}
    for path in paths:
        if found := IDX_NAME.fullmatch(path.name.lower()):
            split = splits.setdefault("test" if found[2] in ("t10k", "test") else "train", {})
            role = _ROLES[found[3]]
            # A file and the .gz that it was unpacked from often lie side by side.
            if (
                split.setdefault(role, path).name != path.name.removesuffix(".gz")
                and split[role] != path
            ):
                raise ValueError(
                    f"{split[role].name} and {path.name} are of different datasets. Keep one"
                )
    for name, files in splits.items():
        if len(files) < 2:
            raise ValueError(f"the {name} {'labels' if 'x' in files else 'images'} file is missing")
    blocks = [
        _rows({role: _read_idx(path) for role, path in files.items()}, SplitId[name.upper()])
        for name, files in splits.items()
    ]
    return open_blocks("idx files", blocks, options)


def _read_idx(path: Path) -> Array:
    with wrap_read_errors(path), open_bytes(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
            raise ValueError("it is not an idx file")
        dtype = np.dtype(_IDX_TYPES[magic[2]])
        shape = [int.from_bytes(file.read(4)) for _ in range(magic[3])]
        size = math.prod(shape) * dtype.itemsize
        limits.check_table(path, size)
        data = file.read(size + 1)
        if len(data) != size:
            raise ValueError(
                "it was cut short" if len(data) < size else "it is too long for its header"
            )
        return np.frombuffer(data, dtype).reshape(shape)
