"""The conversion behind `fedpace prepare`, from any source to a dataset folder."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from rich.progress import Progress, TaskID

from fedpace.common.console import note, warn
from fedpace.common.data.annotations import RAW_FEATURES
from fedpace.common.data.differences import differences
from fedpace.common.data.samples import Block
from fedpace.common.data.schema import Schema
from fedpace.common.data.schema_file import read_schema
from fedpace.common.errors import InputError
from fedpace.data_prep.audit import Audit
from fedpace.data_prep.files import progress_bar
from fedpace.data_prep.layouts import with_layout
from fedpace.data_prep.options import PrepareOptions, RestartConversion, flag
from fedpace.data_prep.pipeline import Pipeline
from fedpace.data_prep.scaling import Standardiser
from fedpace.data_prep.source import Source
from fedpace.data_prep.sources import name_of, open_source
from fedpace.data_prep.writer import Totals, new_dataset, write_files


def prepare(source: object, out: Path, options: PrepareOptions | None = None) -> Totals:
    """Convert a source into a dataset in the folder `out`, and return its totals.

    `source` is a file, a folder, the name of data to download or generate, or data in memory.
    """
    options = options or PrepareOptions.model_validate({})
    if options.like:
        options = options.with_schema(read_schema(Path(options.like)))
    # Before any restart, which may fill in the classes that it has found.
    has_labels = bool(options.labels)
    while True:
        try:
            with new_dataset(out) as (outputs, scratch):
                return _convert(source, options, outputs, scratch, has_labels)
        except RestartConversion as signal:
            if signal.reason:
                note(signal.reason)
            options = options.model_copy(update=signal.changes)


def check_like(
    name: str, source: Source, like: Schema, classes: int, labelled: bool = True
) -> None:
    """Refuse a source whose samples do not fit the schema `like`.

    Its preprocessing was applied, so only the samples themselves can differ.
    """
    actual = source.schema(classes)
    found = {key: getattr(actual, key) for key in ("kind", "shape", "vocabulary")}
    if not source.labels:
        found |= {key: getattr(actual, key) for key in ("task", "classes", "class_names")}
    if labelled:
        found["roles"] = actual.roles
    if clashes := list(differences(like, like.model_copy(update=found))):
        raise InputError(
            f"The schema does not fit {name}: {'; '.join(clashes)}. Give samples of the kind "
            "that the schema was made from."
        )


def _convert(
    raw_source: object,
    options: PrepareOptions,
    outputs: list[IO[bytes]],
    scratch: Path,
    has_labels: bool,
) -> Totals:
    source, name = open_source(raw_source, options, scratch), name_of(raw_source)
    pipeline, audit = (
        Pipeline(source, options, scratch),
        Audit(source.encoder.kind, not source.rows),
    )
    standardiser, annotator = Standardiser(source, options, scratch), pipeline.annotator

    def describe() -> tuple[Schema, dict[str, Any]]:
        settings = pipeline.defaults_used() | options.model_dump(mode="json")
        origin: dict[str, Any] = {"source": Path(name).resolve().name, "format": source.format}
        origin["options"] = settings
        # A dataset that is prepared again may have derived its classes and fill values earlier.
        is_original = source.format != "HDF5" or source.labels
        if has_labels or (is_original and not source.labels):
            origin["fixed_classes"] = True
        if is_original and source.columns and not source.has_missing:
            origin["gaps"] = False
        if annotator:
            annotator.choose_weight_unit(
                options, standardiser.is_automatic or options.scale == "standard"
            )
        if like := options.like_schema:
            check_like(name, source, like, max(1, pipeline.classes))
            standardiser.check_fit(like)
        schema = like or standardiser.describe(source.schema(max(1, pipeline.classes)))
        if annotator and annotator.weight_unit != schema.weight_unit and not like:
            schema = schema.model_copy(update={"weight_unit": annotator.weight_unit})
        if annotator and is_original and (schema.fill or schema.scaling):
            origin[RAW_FEATURES] = annotator.raw_features = standardiser.altered_features(schema)
        return schema, origin

    with progress_bar() as progress:
        shards = progress.track(source.shards, source.shard_count, description="Shards read")
        written = progress.add_task("Users written", total=None)
        blocks: Iterator[Block] = standardiser.blocks(pipeline.blocks(shards))
        blocks = _counted(map(audit.observe, blocks), progress, written)
        layout, blocks = (options.layout, blocks) if options.layout else with_layout(blocks)
        annotations = annotator.annotations if annotator else list
        totals = write_files(outputs, source.encoder.kind, layout, blocks, describe, annotations)
    if not totals.train_samples:
        narrowing = [
            n for n in ("k", "sf", "tf") if n in options.given | {*pipeline.defaults_used()}
        ]
        flags = " ".join(f"{flag(n)} {getattr(options, n)}" for n in narrowing)
        cause = f" with {flags}. Loosen these settings" if flags else ""
        raise InputError(f"{name}: no user is left with training samples{cause}.")
    if not totals.test_samples:
        warn("The dataset has no test samples, so a run on it cannot be scored.")
    standardiser.report(totals.schema)
    audit.report(totals.schema)
    return totals


def _counted(blocks: Iterable[Block], progress: Progress, task: TaskID) -> Iterator[Block]:
    for block in blocks:
        yield block
        progress.advance(task, len(block.users))
