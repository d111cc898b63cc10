"""The commands that make and describe datasets."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fedpace.common.console import out

_LEAF, _PARTITION, _SOURCE = "LEAF's flags", "Partitions", "For some sources"
_OWN, _COLUMNS = "For your own data", "A table's columns"


def _option(name: str, metavar: str | None, panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(
        name, metavar=metavar, help=text, rich_help_panel=panel, show_default=False, **settings
    )


def _two_dashes(parameter: typer.CallbackParam, value: str | None) -> str | None:
    """`-sf 0.1` parses as `-s f`, and is a common slip."""
    if value and (typed := f"{parameter.name}{value}") in ("sf", "tf", "smplseed", "spltseed"):
        raise typer.BadParameter(f"-{typed} needs two dashes: --{typed}.")
    return value


# fmt: off
def prepare(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="A file or a folder, or one of: femnist, "
        "tff-femnist, synthetic, synthetic-iid, leaf-synthetic.")],
    output: Annotated[Path, typer.Option("-o", "--out", metavar="DATA",
        help="The folder to make.")],
    task: Annotated[str | None, _option("--task", "classification|regression", _OWN,
        "Whether the label is a class (default) or a number.")] = None,
    labels: Annotated[str | None, _option("--labels", "A,B,C", _OWN,
        "The classes, in order, whether or not this source has them all.")] = None,
    like: Annotated[str | None, _option("--like", "DATA|SCHEMA.json", _OWN,
        "Take the columns, categories, classes and scaling from another site's data.")] = None,
    scale: Annotated[str | None, _option("--scale", "none|standard", _OWN,
        "standard gives each feature a mean of 0 and a spread of 1. Default: standard for "
        "tables, and for arrays whose values are far from 1.")] = None,
    missing: Annotated[str | None, _option("--missing", "mean|drop", _OWN,
        "Fill gaps with the training mean (default for tables), or drop their rows.")] = None,
    kind: Annotated[str | None, _option("--kind", "vector|image|sequence|array", _OWN,
        "What a sample of numbers is. Default: by its shape.")] = None,
    vocabulary: Annotated[str | None, _option("--vocabulary", "commonest|hashed", _OWN,
        "Words: hashed takes nothing from the data, as privacy needs.")] = None,
    stratify: Annotated[bool, _option("--stratify", None, _OWN,
        "Split each user so that train and test have the same mix of classes.")] = False,
    user_prefix: Annotated[str | None, _option("--user-prefix", "TEXT", _OWN,
        "Put this before every user's id, to keep a site's users apart from others'.")] = None,
    layout: Annotated[str | None, _option("--layout", "users|packed", _OWN,
        "users is TFF's group for each user. Default: packed, beyond 10,000 users.")] = None,
    s: Annotated[str | None, _option("-s", "iid|niid", _LEAF,
        "Sample whole users (niid), or samples for new users (iid).", callback=_two_dashes)] = None,
    sf: Annotated[float | None, _option("--sf", "F", _LEAF,
        "The fraction of samples to take. Default 0.1.")] = None,
    iu: Annotated[float | None, _option("--iu", "F", _LEAF,
        "With -s iid, new users as a fraction of the old. Default 0.01.")] = None,
    k: Annotated[int | None, _option("-k", "N", _LEAF,
        "Keep users with at least N samples.")] = None,
    t: Annotated[str | None, _option("-t", "sample|user", _LEAF,
        "Split each user's samples (default), or hold users out.", callback=_two_dashes)] = None,
    tf: Annotated[float | None, _option("--tf", "F", _LEAF,
        "The fraction for training. Default 0.9.")] = None,
    smplseed: Annotated[int | None, _option("--smplseed", "N", _LEAF,
        "The seed of sampling. Default 1549786595.")] = None,
    spltseed: Annotated[int | None, _option("--spltseed", "N", _LEAF,
        "The seed of the split. Default 1549786796.")] = None,
    mix: Annotated[float | None, _option("--mix", "F", _PARTITION,
        "From 0 (natural) to 1 (IID). Every user keeps its size.")] = None,
    dirichlet: Annotated[float | None, _option("--dirichlet", "ALPHA", _PARTITION,
        "Deal each class by Dirichlet shares. Smaller is more skewed.")] = None,
    classes_per_user: Annotated[int | None, _option("--classes-per-user", "K", _PARTITION,
        "Deal K classes to each user.")] = None,
    power_law: Annotated[float | None, _option("--power-law", "EXPONENT", _PARTITION,
        "Deal the i-th user a share that falls as i^-EXPONENT.")] = None,
    users: Annotated[int | None, _option("--users", "N", _PARTITION,
        "How many users to deal to, or to generate.")] = None,
    seed: Annotated[int | None, _option("--seed", "N", _PARTITION,
        "The seed of partitions and generated data.")] = None,
    resplit: Annotated[bool, _option("--resplit", None, _SOURCE,
        "Pool a source's train and test, so that LEAF's flags apply.")] = False,
    drop_duplicates: Annotated[bool, _option("--drop-duplicates", None, _SOURCE,
        "Drop a user's repeated samples, such as LEAF's FEMNIST twins.")] = False,
    shape: Annotated[str | None, _option("--shape", "HxW|HxWx3|N", _SOURCE,
        "Resize image files to this, or read rows of numbers as this.")] = None,
    pixels: Annotated[str | None, _option("--pixels", "uint8|float32", _SOURCE,
        "Default uint8, wherever that loses nothing. TFF uses float32.")] = None,
    images: Annotated[str | None, _option("--images", "PATH", _SOURCE,
        "CelebA: the folder or zip of images.")] = None,
    attribute: Annotated[str | None, _option("--attribute", "NAME", _SOURCE,
        "CelebA: what to predict. Default Smiling.")] = None,
    label_column: Annotated[list[str] | None, _option("--label-column", "NAME", _COLUMNS,
        "The column to predict, by name or by place from 1. Default label.")] = None,
    user_column: Annotated[str | None, _option("--user-column", "NAME", _COLUMNS,
        "The column of user ids. Default user, if there is one.")] = None,
    id_columns: Annotated[list[str] | None, _option("--id-columns", "A,B", _COLUMNS,
        "Columns that identify rows. They are no features, and predict shows them.")] = None,
    feature_columns: Annotated[list[str] | None, _option("--feature-columns", "A,B", _COLUMNS,
        "Columns that are features though they look like ids or the like. If one is an ordinary "
        "feature, these are all the features.")] = None,
    skip_columns: Annotated[list[str] | None, _option("--skip-columns", "A,B", _COLUMNS,
        "Columns that are neither features nor kept in the dataset.")] = None,
    category_columns: Annotated[list[str] | None, _option("--category-columns", "A,B", _COLUMNS,
        "Columns of codes to encode one-hot.")] = None,
    embedding_columns: Annotated[list[str] | None, _option("--embedding-columns", "A,B", _COLUMNS,
        "Columns of ids that a model looks up, which are never scaled.")] = None,
    split_column: Annotated[str | None, _option("--split-column", "NAME", _COLUMNS,
        "The column that says train, test or validation.")] = None,
    group_column: Annotated[str | None, _option("--group-column", "NAME|none", _COLUMNS,
        "Rows with one value here, such as a patient's, stay on one side of a split.")] = None,
    time_column: Annotated[str | None, _option("--time-column", "NAME|none", _COLUMNS,
        "Dates or numbers by which each user's latest rows are held out.")] = None,
    weight_column: Annotated[str | None, _option("--weight-column", "NAME", _COLUMNS,
        "The numbers that multiply each row's loss in training.")] = None,
    sheet: Annotated[str | None, _option("--sheet", "NAME", _SOURCE,
        "Workbooks: the sheet to read, if several hold tables.")] = None,
    encoding: Annotated[str | None, _option("--encoding", "NAME", _SOURCE,
        "Text files: such as cp1252 or utf-16. Default: found from the file.")] = None,
    decimal: Annotated[str | None, _option("--decimal", ".|,", _SOURCE,
        "CSV: the decimal mark, where the file leaves it open.")] = None,
    alpha: Annotated[float | None, _option("--alpha", "F", _SOURCE,
        "synthetic: the spread of users' model means. Default 1.")] = None,
    beta: Annotated[float | None, _option("--beta", "F", _SOURCE,
        "synthetic: the spread of users' feature means. Default 1.")] = None,
    features: Annotated[int | None, _option("--features", "N", _SOURCE,
        "Generated data: values in a sample. Default 60.")] = None,
    classes: Annotated[int | None, _option("--classes", "N", _SOURCE,
        "Generated data: classes. Default 10, and 5 for LEAF's.")] = None,
    mirror: Annotated[str | None, _option("--mirror", "URL", _SOURCE,
        "Downloads: another address that serves the same files.")] = None,
) -> None:
    # fmt: on
    """Convert LEAF's datasets, or your own data, to a dataset that `fedpace run` trains on."""
    from fedpace.common.data.schema_file import describe_inputs
    from fedpace.data_prep.options import PrepareOptions
    from fedpace.data_prep.prepare import prepare as convert

    flags = {name: context.params[name] for name in PrepareOptions.model_fields}
    totals = convert(source, output, PrepareOptions.model_validate(flags))
    out.print(
        f"Wrote {output}: {totals.users:,} users, {totals.train_samples:,} train and "
        f"{totals.test_samples:,} test samples."
    )
    if totals.layout == "packed" and not layout:
        out.print("So many users are packed. --layout users would write TFF's layout.")
    out.print(f"It has {totals.schema}. A model takes {describe_inputs(totals.schema)}.")


def inspect(
    data: Annotated[Path, typer.Argument(help="A dataset's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON for programs.")] = False,
    picture: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw sizes, label mixes and samples: .png, .svg, .pdf."),
    ] = None,
) -> None:
    """Describe a dataset: users, sizes, classes, label skew and duplicates."""
    from fedpace.common.data.dataset import Dataset
    from fedpace.data_prep.summary import Summary

    if picture:
        from fedpace.data_prep.picture import check_target, draw

        check_target(picture)
    dataset = Dataset.open(data)
    summary = Summary(dataset)
    if picture:
        draw(dataset, summary, picture)
    out.print(json.dumps(summary.facts(), indent=2) if as_json else summary.text())
