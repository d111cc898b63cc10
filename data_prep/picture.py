"""A picture of a dataset: users' sizes, their label mixes, and some samples."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import SPLITS
from fedpace.common.errors import InputError
from fedpace.common.files import write_atomically
from fedpace.data_prep.files import wrap_read_errors
from fedpace.data_prep.summary import Summary, occurrences, printable

_FORMATS = (".png", ".svg", ".pdf")
_USERS_IN_MIX, _USERS_IN_SAMPLES, _SAMPLES_EACH = 60, 6, 16


def check_target(path: Path) -> None:
    """Refuse a path for the picture that exists already or has an unknown extension."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--picture {path}: the name must end in one of {', '.join(_FORMATS)}.")
    if path.exists():
        raise InputError(f"--picture {path} already exists. Choose another name.")


def draw(dataset: Dataset, summary: Summary, path: Path) -> None:
    """Draw the picture of a dataset, and save it to `path`."""
    sizes = summary.sizes.sum(axis=1)
    ranked = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    if not len(ranked):
        raise InputError(f"{dataset.name} has no samples to draw.")
    picture = BytesIO()
    # Without math parsing, a $ in a name stays a $.
    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(11, 7.5), layout="constrained")
        figure.suptitle(f"{printable(dataset.name)}: {len(sizes):,} users, {dataset.schema}")
        axes = figure.subplot_mosaic([["sizes", "mix", "mix"], ["samples"] * 3])
        _sizes(axes["sizes"], sizes[ranked])
        labels = _target_means if dataset.schema.task == "regression" else _label_mix
        labels(axes["mix"], dataset, summary, _evenly_spaced(ranked, _USERS_IN_MIX))
        users = [dataset.users[row] for row in _evenly_spaced(ranked, _USERS_IN_SAMPLES)]
        _samples(axes["samples"], dataset, users)
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=130)
    with wrap_read_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, picture.getvalue(), replace=False)


def _evenly_spaced(rows: Any, limit: int) -> Any:
    return rows[np.linspace(0, len(rows) - 1, min(limit, len(rows))).astype(int)]


def _labels(dataset: Dataset, rows: Any) -> list[Any]:
    users = (dataset.users[row] for row in rows)
    return [np.concatenate([dataset.stored(user, split).y for split in SPLITS]) for user in users]


def _sizes(axes: Any, sizes: Any) -> None:
    axes.hist(sizes, bins=min(30, len(set(sizes.tolist()))), color="#3b6ea5")
    axes.set(title="Sizes", xlabel="samples", ylabel="users")


def _target_means(axes: Any, dataset: Dataset, summary: Summary, rows: Any) -> None:
    axes.plot(
        [np.nanmean(y, axis=0, dtype=float) for y in _labels(dataset, rows)], "o", color="#3b6ea5"
    )
    axes.set(title="Mean label", xlabel=f"{len(rows)} users, from largest to smallest", xticks=[])


def _label_mix(axes: Any, dataset: Dataset, summary: Summary, rows: Any) -> None:
    classes, names = dataset.schema.classes, dataset.schema.class_names
    found = (occurrences(y, dataset.schema)[1] for y in _labels(dataset, rows))
    counts = np.array([np.bincount(each, minlength=classes) for each in found])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    image = axes.imshow(
        shares.T, aspect="auto", cmap=colormaps["Blues"], vmin=0, interpolation="none"
    )
    axes.figure.colorbar(image, label="share of the user's samples")
    ticks = _evenly_spaced(np.arange(dataset.schema.classes), 16)
    axes.set_yticks(ticks, [printable(names[tick][:16]) if names else tick for tick in ticks])
    title = f"Label mix (skew {summary.label_skew:.2f})"
    axes.set(title=title, xlabel=f"{len(rows)} users, from largest to smallest", xticks=[])


def _samples(axes: Any, dataset: Dataset, users: list[str]) -> None:
    """Draw a row of samples for each user."""
    schema = dataset.schema
    for row, user in enumerate(users):
        stored = next(x for split in SPLITS if len(x := dataset.stored(user, split).x))
        if schema.kind == "image":
            for column, image in enumerate(_evenly_spaced(stored, _SAMPLES_EACH)):
                pixels = np.clip(image / (1 if image.dtype.kind == "f" else 255), 0, 1)
                pixels = pixels if pixels.shape[2:] in ((), (3,)) else pixels[..., 0]
                extent = (column, column + 0.95, row + 0.475, row - 0.475)
                axes.imshow(pixels, cmap="gray", vmin=0, vmax=1, extent=extent)
            continue
        if schema.kind == "text":
            tokens = [schema.vocabulary[token] for token in stored[0]]
            words = len(schema.vocabulary[0]) > 1
            text = " ".join(t for t in tokens if t != "<pad>") if words else "".join(tokens)
        elif schema.text_columns:
            name = schema.text_columns[0].name
            text = next(t for split in SPLITS for t in dataset.texts(user, split)[name])
        else:
            text = " ".join(f"{value:7.3g}" for value in stored[0].ravel()[:12])
        axes.text(0.1, row, printable(text[:100]), family="monospace", va="center")
    axes.set_yticks(range(len(users)), [printable(user[:24]) for user in users])
    axes.set(title="Samples", xticks=[], xlim=(0, _SAMPLES_EACH), ylim=(len(users) - 0.5, -0.5))
