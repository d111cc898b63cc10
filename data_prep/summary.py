"""What `fedpace inspect` says about a dataset."""

import hashlib
import shlex
import textwrap
from typing import Any

import numpy as np

from common.data.dataset import SPLITS, Dataset
from common.data.schema_file import describe_inputs
from data_prep.options import flag
from data_prep.scaling import Moments


def printable(text: str) -> str:
    return text if text.isprintable() and text.strip() else repr(text)


class Summary:
    """One pass over a dataset, a user at a time, which also checks it."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.sizes = np.zeros((len(dataset.users), len(SPLITS)), int)
        self.label_counts = np.zeros((len(dataset.users), dataset.schema.classes), np.int32)
        """For each user and class, over train and test."""
        self._split_counts = np.zeros((len(SPLITS), dataset.schema.classes), int)
        self._regression = dataset.schema.task == "regression"
        self.targets, self.user_means = (Moments(), Moments()), np.zeros(len(dataset.users))
        """For regression: of train and of test, and each user's over both."""
        digests = [bytearray() for _ in SPLITS]
        for row, user in enumerate(dataset.users):
            for column, split in enumerate(SPLITS):
                x, y = dataset.checked(user, split)
                classes = np.zeros(len(y), int) if self._regression else y
                counts = np.bincount(classes, minlength=dataset.schema.classes)
                if self._regression and len(y):
                    self.targets[column].add(y[:, None])
                    self.user_means[row] += y.sum(dtype=float)
                self.sizes[row, column] = len(y)
                self.label_counts[row] += counts
                self._split_counts[column] += counts
                for sample in x:
                    digests[column] += hashlib.sha256(sample.data).digest()[:8]
        self.user_means /= np.maximum(1, self.sizes.sum(axis=1))
        self._train, self._test = (np.frombuffer(digest, np.uint64) for digest in digests)

    def label_skew(self) -> float:
        """The share of samples whose label must change for every user to have the overall mix.

        That is each user's total variation distance from the overall mix, weighted by size.
        """
        total = max(1, self.sizes.sum())
        overall = self.label_counts.sum(axis=0) / total
        gaps = (np.abs(counts - counts.sum() * overall).sum() for counts in self.label_counts)
        return float(sum(gaps) / (2 * total))

    def facts(self) -> dict[str, Any]:
        """Programs read these keys, so none may be renamed or change its meaning."""
        schema = self._dataset.schema
        sizes = self.sizes.sum(axis=1) if len(self.sizes) else np.zeros(1, int)
        train, test = self._split_counts
        guessable = test.any() and not self._regression
        return {
            "users": len(self.sizes),
            "train_users": int(np.count_nonzero(self.sizes[:, 0])),
            "test_users": int(np.count_nonzero(self.sizes[:, 1])),
            "train_samples": int(train.sum()),
            "test_samples": int(test.sum()),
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
            "commonest_class_accuracy": test[train.argmax()] / test.sum() if guessable else None,
            "label_skew": self.label_skew(),
            "train_duplicates": len(self._train) - len(np.unique(self._train)),
            "test_samples_in_train": int(np.isin(self._test, self._train).sum()),
            "default_model": schema.default_model,
            "origin": self._dataset.origin,
            "task": schema.task,
            "feature_names": schema.feature_names,
            "model_takes": describe_inputs(schema),
        } | (self._target_facts() if self._regression else {})

    def _target_facts(self) -> dict[str, float | None]:
        train, test = self.targets
        error = float(np.hypot(test.std, test.mean - train.mean)[0]) if test.rows else None
        spread = {"target_mean": float(train.mean[0]), "target_std": float(train.std[0])}
        return spread | {"mean_guess_rmse": error}

    def text(self) -> str:
        facts = self.facts()
        lines = [
            "data        {schema}" + ("" if self._regression else ", {present} present"),
            "users       {users:,} ({train_users:,} in train, {test_users:,} in test)",
            "samples     {train_samples:,} train, {test_samples:,} test",
            "per user    min {min:,}, median {median:,g}, mean {mean:,.1f}, max {max:,}",
            "label       mean {target_mean:.4g}, standard deviation {target_std:.4g}"
            if self._regression
            else "label skew  {label_skew:.3f} (0 when all users have the same label mix)",
            "duplicates  {test_samples_in_train:,} test samples are also in train; "
            "{train_duplicates:,} repeats within train",
            "model       {model}, which takes {model_takes}",
        ]
        if facts["feature_names"]:
            lines.append("features    {features}")
        if facts["test_samples"] and self._regression:
            lines.append("baseline    RMSE {mean_guess_rmse:.4g} for the mean")
        elif facts["test_samples"]:
            lines.append("baseline    {commonest_class_accuracy:.1%} for the commonest class")
        if facts["origin"]:
            lines.append("made from   {recipe}")
        return "\n".join(lines).format(
            **facts,
            **facts["samples_per_user"],
            schema=self._dataset.schema,
            present=np.count_nonzero(facts["class_counts"]),
            model=printable(facts["default_model"]),
            features=textwrap.shorten(", ".join(facts["feature_names"]), 400, placeholder=" ..."),
            recipe=printable(_recipe(facts["origin"])),
        )


def _recipe(origin: dict[str, Any]) -> str:
    """The source and flags, as they would be typed."""
    words = [origin["source"]] if "source" in origin else []
    for name, value in origin.get("options", {}).items():
        if name == "shape":
            value = "x".join(map(str, value))
        if name == "labels":
            value = ",".join(value)
        for item in value if isinstance(value, list) else [value]:
            words += [flag(name)] if item is True else [flag(name), str(item)]
    return shlex.join(words) + (" (some of its users)" if origin.get("subset") else "")
