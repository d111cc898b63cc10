"""Copying some of a dataset's users, for a device that should hold only its own data."""

from collections.abc import Sequence
from pathlib import Path

from fedpace.common.data.annotations import ROW, Annotations
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import SPLITS
from fedpace.common.errors import InputError
from fedpace.data_prep.layouts import in_blocks, layout_for
from fedpace.data_prep.source import Array, User
from fedpace.data_prep.writer import new_dataset, write_files


def write_subset(dataset: Dataset, users: Sequence[str], out: Path) -> None:
    """Write a dataset of those users, with the same schema and their samples byte for byte."""
    for name in users:
        if name not in dataset:
            raise InputError(f"{dataset.name} has no user {name!r}.")
    chosen = (
        User(name, *(dataset.stored(name, split) for split in SPLITS))
        for name in dict.fromkeys(users)
    )
    origin = dataset.origin | {"subset": True}
    indices = dataset.indices_of(sorted(set(users)))

    def annotations() -> list[tuple[Array, Annotations]]:
        if not dataset.has_annotation(ROW):
            return []
        sizes = dataset.statistics(indices).sizes.T
        return [(n, dataset.annotations(s, indices)) for n, s in zip(sizes, SPLITS, strict=True)]

    with new_dataset(out) as (outputs, _):
        layout, schema, blocks = layout_for(len(users)), dataset.schema, in_blocks(chosen)
        write_files(outputs, schema.kind, layout, blocks, lambda: (schema, origin), annotations)
