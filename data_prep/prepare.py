"""`fedpace prepare`: any source in, a dataset folder out."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from rich.progress import Progress, TaskID

from common.console import warn
from common.data.schema import Schema
from common.errors import InputError
from data_prep.files import progress_bar
from data_prep.numeric import NeedsFloatPixels
from data_prep.options import PrepareOptions, flag
from data_prep.pipeline import Pipeline
from data_prep.source import User
from data_prep.sources import open_source
from data_prep.writer import Totals, new_dataset, write_files


def prepare(source: str | Path, out: Path, options: PrepareOptions | None = None) -> Totals:
    """`source` is a file, a folder, or the name of data to download or generate."""
    options = options or PrepareOptions.model_validate({})
    try:
        with new_dataset(out) as outputs:
            return _convert(source, options, outputs, out)
    except NeedsFloatPixels:
        warn("Some pixels do not fit uint8 exactly. Starting again, to store float32.")
        return prepare(source, out, options.model_copy(update={"pixels": "float32"}))


def _convert(
    name: str | Path, options: PrepareOptions, outputs: list[IO[bytes]], scratch: Path
) -> Totals:
    source = open_source(name, options, scratch)
    pipeline = Pipeline(source, options, scratch)

    def describe() -> tuple[Schema, dict[str, Any]]:
        settings = pipeline.defaults_used() | options.model_dump(mode="json")
        origin = {"source": Path(name).resolve().name, "format": source.format, "options": settings}
        return source.coding.schema(max(1, pipeline.classes)), origin

    with progress_bar() as progress:
        shards = progress.track(source.shards, source.shard_count, description="Shards read")
        written = progress.add_task("Users written", total=None)
        users = _counted(pipeline.users(shards), progress, written)
        totals = write_files(outputs, source.coding.kind, users, describe)
    if not totals.train_samples:
        narrowing = [
            n for n in ("k", "sf", "tf") if n in options.given | {*pipeline.defaults_used()}
        ]
        flags = " ".join(f"{flag(n)} {getattr(options, n)}" for n in narrowing)
        cause = f" with {flags}. Loosen these settings" if flags else ""
        raise InputError(f"{name}: no user is left with training samples{cause}.")
    if not totals.test_samples:
        warn("The dataset has no test samples, so a run on it cannot measure test accuracy.")
    return totals


def _counted(users: Iterable[User], progress: Progress, task: TaskID) -> Iterator[User]:
    for user in users:
        yield user
        progress.advance(task)
