"""Writing users into the two HDF5 files of a dataset."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO

import h5py

from common.dataset import FORMAT, FORMAT_ATTRIBUTE, SCHEMA_ATTRIBUTE, Samples, group_name
from common.schema import Schema


def write_files(
    train: Path | IO[bytes],
    test: Path | IO[bytes],
    schema: Schema,
    users: Iterable[tuple[str, Samples, Samples]],
) -> None:
    with h5py.File(train, "w") as train_file, h5py.File(test, "w") as test_file:
        files = (train_file, test_file)
        for file in files:
            file.attrs[FORMAT_ATTRIBUTE] = FORMAT
            file.attrs[SCHEMA_ATTRIBUTE] = schema.model_dump_json()
            file.create_group("examples")
        for user, *splits in users:
            for file, samples in zip(files, splits, strict=True):
                group = file["examples"].create_group(group_name(user))
                group[schema.feature] = samples.x
                group["label"] = samples.y
