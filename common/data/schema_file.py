"""The file schema.json, which datasets and run folders hold and which sites share."""

from contextlib import closing
from pathlib import Path

from fedpace.common.data.dataset import Dataset
from fedpace.common.data.schema import Schema
from fedpace.common.files import read_record, write_record

FORMAT = 4
FILE_NAME = "schema.json"


class _SchemaFile(Schema):
    """The contents of schema.json."""

    format: int = FORMAT
    model_takes: str = ""
    """A description of the model's inputs for people who open the file. No code reads it."""


def write_schema(folder: Path, schema: Schema) -> None:
    """Write schema.json into a folder."""
    write_record(
        folder / FILE_NAME, _SchemaFile(**dict(schema), model_takes=describe_inputs(schema))
    )


def read_schema(path: Path) -> Schema:
    """Read the schema from a schema.json, a folder that has one, or a dataset."""
    file = path / FILE_NAME if path.is_dir() else path
    if file.suffix == ".json" and (file == path or file.exists()):
        found = read_record(file, _SchemaFile, FORMAT, "schema")
        return Schema(**{name: getattr(found, name) for name in Schema.model_fields})
    with closing(Dataset.open(path)) as dataset:
        return dataset.schema


def describe_inputs(schema: Schema) -> str:
    """Describe the preprocessing that a caller of the saved model must apply to a sample."""
    if schema.kind == "text":
        return "each token's index in the vocabulary"
    steps = ["pixels from 0 to 1" if schema.kind == "image" else "the values"]
    if schema.text_columns:
        if len(schema.text_columns) == len(schema.columns):
            return "each text's tokens"
        steps.append("with each text as its tokens")
    if any(column.categories for column in schema.columns):
        steps.append("with categories one-hot")
    if schema.light_background:
        steps.append("inverted (1 - x), as the images have a light background")
    if schema.scaling:
        steps.append("scaled as (x - mean) / std")
    if schema.scaling and schema.scaling.bounded:
        steps.append("with the features that were constant cut to between -1 and 1")
    if schema.scaling and schema.id_ranges:
        steps.append("with ids as they are")
    return ", ".join(steps) if steps != ["the values"] else "the values as they are"
