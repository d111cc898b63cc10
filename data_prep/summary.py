"""The statistics that `fedpace inspect` shows for a dataset."""

import shlex
import textwrap
from typing import Any

import numpy as np

from fedpace.common.data.dataset import Dataset
from fedpace.common.data.moments import Moments
from fedpace.common.data.samples import SPLITS, row_hashes
from fedpace.common.data.schema import Schema
from fedpace.common.data.schema_file import describe_inputs
from fedpace.data_prep.audit import count_among
from fedpace.data_prep.options import flag
from fedpace.data_prep.source import Array


def printable(text: str) -> str:
    """Return the text, or its repr if it is blank or has unprintable characters."""
    return text if text.isprintable() and text.strip() else repr(text)


def occurrences(y: Array, schema: Schema) -> tuple[Array, Array]:
    """Return a sample's row and a class, for each class or yes/no label that a sample has."""
    rows = np.arange(len(y))
    if schema.task in ("multilabel", "multitask"):
        rows, classes = np.nonzero((y == 1) & (schema.is_one_hot | (not schema.targets)))
        return rows, classes
    if schema.task == "segmentation":
        present = [np.unique(mask[mask >= 0]) for mask in y]
        return rows.repeat(list(map(len, present))), np.concatenate(present)
    return rows, np.zeros(len(y), int) if schema.task == "regression" else y


class Summary:
    """A dataset's statistics, from one pass that also checks its samples."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._classes = dataset, dataset.schema.classes
        self.sizes = np.zeros((len(dataset.users), len(SPLITS)), int)
        self._split_counts = np.zeros((len(SPLITS), self._classes), int)
        self._regression = dataset.schema.task == "regression"
        self._counts = np.zeros(len(dataset.users), int)
        self.targets = Moments(), Moments()
        """The moments of the regression targets in train and in test."""
        hashes, cells = [bytearray() for _ in SPLITS], bytearray()
        for indices, block in dataset.blocks():
            self.sizes[indices] = block.sizes
            for split, (x, y) in enumerate(block.splits):
                if not len(y):
                    continue
                rows, classes = occurrences(y, dataset.schema)
                np.add.at(self._counts, owners := indices[block.owners(split)[rows]], 1)
                self._split_counts[split] += np.bincount(classes, minlength=self._classes)
                if self._regression:
                    self.targets[split].add(y.reshape(len(y), -1))
                cells += (owners * self._classes + classes).tobytes()
                hashes[split] += row_hashes(x).tobytes()
        self._train, self._test = (np.sort(np.frombuffer(each, np.int64)) for each in hashes)
        self.label_skew = self._label_skew(np.frombuffer(cells, np.int64))

    def _label_skew(self, cells: Array) -> float:
        """Return the share of labels that must change for every user to have the overall mix.

        That is each user's total variation distance from the overall mix, weighted by size. A
        sample's cell encodes its user and its class.
        """
        occupied, counts = np.unique(cells, return_counts=True)
        users, classes = np.divmod(occupied, self._classes)
        overall = self._split_counts.sum(axis=0) / max(1, len(cells))
        surplus = counts - self._counts[users] * overall[classes]
        return float(np.maximum(surplus, 0).sum() / max(1, len(cells)))

    def facts(self) -> dict[str, Any]:
        """Return the statistics by name. Programs read these keys, so they must never change."""
        schema = self._dataset.schema
        sizes = self.sizes.sum(axis=1) if len(self.sizes) else np.zeros(1, int)
        train, test = self._split_counts
        has_baseline = test.any() and schema.task == "classification"
        return {
            "users": len(self.sizes),
            "train_users": int(np.count_nonzero(self.sizes[:, 0])),
            "test_users": int(np.count_nonzero(self.sizes[:, 1])),
            "train_samples": int(self.sizes[:, 0].sum()),
            "test_samples": int(self.sizes[:, 1].sum()),
            "samples_per_user": {
                "min": int(sizes.min()),
                "median": float(np.median(sizes)),
                "mean": float(sizes.mean()),
                "max": int(sizes.max()),
                "std": float(sizes.std()),
            },
            "kind": schema.kind,
            "shape": list(schema.shape),
            "classes": schema.classes,
            "class_names": list(schema.class_names),
            "class_counts": (train + test).tolist(),
            "commonest_class_accuracy": test[train.argmax()] / test.sum() if has_baseline else None,
            "label_skew": self.label_skew,
            "train_duplicates": int(np.sum(self._train[1:] == self._train[:-1])),
            "test_samples_in_train": count_among(self._test, self._train),
            "default_model": schema.default_model,
            "origin": self._dataset.origin,
            "task": schema.task,
            "feature_names": [
                name
                for column in schema.columns
                for name in (column.features if column.categories else [column.name])
            ],
            "model_takes": describe_inputs(schema),
            "layout": self._dataset.layout,
        } | (self._target_facts() if self._regression else {})

    def _target_facts(self) -> dict[str, Any]:
        train, test = self.targets
        if self._dataset.schema.label_shape:
            return {
                "target_mean": train.mean.tolist(),
                "target_std": list(train.target_scaling().std),
            }
        error = float(np.hypot(test.std, test.mean - train.mean)[0]) if test.rows else None
        spread = {"target_mean": float(train.mean[0]), "target_std": float(train.std[0])}
        return spread | {"mean_guess_rmse": error}

    def text(self) -> str:
        """Format the statistics for the terminal."""
        facts = self.facts()
        lines = [
            "data        {schema}"
            + ("" if self._dataset.schema.has_float_labels else ", {present} present"),
            "users       {users:,} ({train_users:,} in train, {test_users:,} in test)"
            + ", packed" * (facts["layout"] == "packed"),
            "samples     {train_samples:,} train, {test_samples:,} test",
            "per user    min {min:,}, median {median:,g}, mean {mean:,.1f}, max {max:,}",
            "labels      {labels}"
            if self._dataset.schema.label_shape
            else "label       mean {target_mean:.4g}, standard deviation {target_std:.4g}"
            if self._regression
            else "label skew  {label_skew:.3f} (0 when all users have the same label mix)",
            "duplicates  {test_samples_in_train:,} test samples are also in train; "
            "{train_duplicates:,} repeats within train",
            "model       {model}, which takes {model_takes}",
        ]
        if facts["feature_names"]:
            lines.append("features    {features}")
        if facts.get("mean_guess_rmse") is not None:
            lines.append("baseline    RMSE {mean_guess_rmse:.4g} for the mean")
        elif facts["commonest_class_accuracy"] is not None:
            lines.append("baseline    {commonest_class_accuracy:.1%} for the commonest class")
        if facts["origin"]:
            lines.append("made from   {command}")
        return "\n".join(lines).format(
            **facts,
            **facts["samples_per_user"],
            schema=self._dataset.schema,
            present=np.count_nonzero(facts["class_counts"]),
            labels=printable(
                textwrap.shorten(", ".join(self._dataset.schema.labels), 400, placeholder=" ...")
            ),
            model=printable(facts["default_model"]),
            features=textwrap.shorten(", ".join(facts["feature_names"]), 400, placeholder=" ..."),
            command=printable(_command_line(facts["origin"])),
        )


def _command_line(origin: dict[str, Any]) -> str:
    """Return the source and the flags that made a dataset, as they would be typed."""
    words = [origin["source"]] if "source" in origin else []
    for name, value in origin.get("options", {}).items():
        if name == "shape":
            value = "x".join(map(str, value))
        if name == "labels":
            value = ",".join(value)
        for item in value if isinstance(value, list) else [value]:
            words += [flag(name)] if item is True else [flag(name), str(item)]
    return shlex.join(words) + (" (some of its users)" if origin.get("subset") else "")
