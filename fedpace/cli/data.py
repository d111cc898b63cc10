"""The commands that prepare and describe datasets."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fedpace.common.console import out

_LEAF, _PARTITION, _SOURCE = "LEAF's flags", "Partitions", "For some sources"
_CUSTOM, _COLUMNS = "For your own data", "A table's columns"


def _option(name: str, metavar: str | None, panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(
        name, metavar=metavar, help=text, rich_help_panel=panel, show_default=False, **settings
    )


def _two_dashes(parameter: typer.CallbackParam, value: str | None) -> str | None:
    """Catch the common typo `-sf 0.1`, which would parse as `-s f`."""
    if value and (typed := f"{parameter.name}{value}") in ("sf", "tf", "smplseed", "spltseed"):
        raise typer.BadParameter(f"-{typed} needs two dashes: --{typed}.")
    return value


# fmt: off
def prepare(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="A file, a folder, or one of: femnist, "
        "tff-femnist, synthetic, synthetic-iid, leaf-synthetic.")],
    output: Annotated[Path, typer.Option("-o", "--out", metavar="DATA",
        help="The dataset folder to write.")],
    task: Annotated[str | None, _option("--task", "NAME", _CUSTOM,
        "classification (default), regression, multilabel, multitask or segmentation.")] = None,
    labels: Annotated[str | None, _option("--labels", "A,B,C", _CUSTOM,
        "The list of classes, in order, including any that this source lacks.")] = None,
    like: Annotated[str | None, _option("--like", "DATA|SCHEMA.json", _CUSTOM,
        "Use the columns, categories, classes and scaling of another site's dataset.")] = None,
    scale: Annotated[str | None, _option("--scale", "none|standard", _CUSTOM,
        "standard scales each feature to mean 0 and standard deviation 1. Default: standard for "
        "tables, and for arrays whose values are far from 1.")] = None,
    missing: Annotated[str | None, _option("--missing", "mean|drop", _CUSTOM,
        "Fill missing values with the training mean (default for tables), or drop their "
        "rows.")] = None,
    kind: Annotated[str | None, _option("--kind", "vector|image|sequence|array", _CUSTOM,
        "How to interpret a numeric sample. Default: inferred from its shape.")] = None,
    vocabulary: Annotated[str | None, _option("--vocabulary", "commonest|hashed", _CUSTOM,
        "How words become ids. hashed reads nothing from the data, as privacy needs.")] = None,
    stratify: Annotated[bool, _option("--stratify", None, _CUSTOM,
        "Give each user's train and test sets the same class proportions.")] = False,
    user_prefix: Annotated[str | None, _option("--user-prefix", "TEXT", _CUSTOM,
        "A prefix for every user id, which keeps the ids of different sites distinct.")] = None,
    layout: Annotated[str | None, _option("--layout", "users|packed", _CUSTOM,
        "The HDF5 layout. users has a group for each user, as in TFF. Default: users, or packed "
        "above 10,000 users.")] = None,
    s: Annotated[str | None, _option("-s", "iid|niid", _LEAF,
        "Subsample whole users (niid), or pool samples into new users (iid).",
        callback=_two_dashes)] = None,
    sf: Annotated[float | None, _option("--sf", "F", _LEAF,
        "The fraction of samples to keep. Default 0.1.")] = None,
    iu: Annotated[float | None, _option("--iu", "F", _LEAF,
        "With -s iid, how many new users, as a fraction of the original. Default 0.01.")] = None,
    k: Annotated[int | None, _option("-k", "N", _LEAF,
        "Keep users with at least N samples.")] = None,
    t: Annotated[str | None, _option("-t", "sample|user", _LEAF,
        "Make the test set from each user's samples (default), or from whole users.",
        callback=_two_dashes)] = None,
    tf: Annotated[float | None, _option("--tf", "F", _LEAF,
        "The fraction for training. Default 0.9.")] = None,
    smplseed: Annotated[int | None, _option("--smplseed", "N", _LEAF,
        "The seed for subsampling. Default 1549786595.")] = None,
    spltseed: Annotated[int | None, _option("--spltseed", "N", _LEAF,
        "The seed for the train/test split. Default 1549786796.")] = None,
    mix: Annotated[float | None, _option("--mix", "F", _PARTITION,
        "Shuffle samples among users, from 0 (as they are) to 1 (IID). Sizes are kept.")] = None,
    dirichlet: Annotated[float | None, _option("--dirichlet", "ALPHA", _PARTITION,
        "Divide each class among users in Dirichlet proportions. Smaller is more skewed.")] = None,
    classes_per_user: Annotated[int | None, _option("--classes-per-user", "K", _PARTITION,
        "Give each user the samples of K classes.")] = None,
    power_law: Annotated[float | None, _option("--power-law", "EXPONENT", _PARTITION,
        "Give the i-th user a share of the samples proportional to i^-EXPONENT.")] = None,
    users: Annotated[int | None, _option("--users", "N", _PARTITION,
        "How many users to partition the samples among, or to generate.")] = None,
    seed: Annotated[int | None, _option("--seed", "N", _PARTITION,
        "The seed for partitions and generated data.")] = None,
    resplit: Annotated[bool, _option("--resplit", None, _SOURCE,
        "Merge the source's train and test sets, so that LEAF's flags apply.")] = False,
    drop_duplicates: Annotated[bool, _option("--drop-duplicates", None, _SOURCE,
        "Drop repeated samples within a user, which LEAF's FEMNIST has.")] = False,
    shape: Annotated[str | None, _option("--shape", "HxW|HxWx3|N", _SOURCE,
        "The size to resize image files to, or the shape to give rows of numbers.")] = None,
    pixels: Annotated[str | None, _option("--pixels", "uint8|float32", _SOURCE,
        "How to store pixels. Default: uint8 where that is lossless. TFF uses float32.")] = None,
    images: Annotated[str | None, _option("--images", "PATH", _SOURCE,
        "CelebA: the folder or zip of images.")] = None,
    attribute: Annotated[str | None, _option("--attribute", "NAME", _SOURCE,
        "CelebA: the attribute to predict. Default Smiling.")] = None,
    label_column: Annotated[list[str] | None, _option("--label-column", "NAME", _COLUMNS,
        "The column to predict, by name or by position from 1. Default label. Repeat it for "
        "several yes/no labels or numbers.")] = None,
    text_column: Annotated[list[str] | None, _option("--text-column", "NAME", _COLUMNS,
        "A column of free text, which is stored as it is. It may be repeated.")] = None,
    user_column: Annotated[str | None, _option("--user-column", "NAME", _COLUMNS,
        "The column of user ids. Default user, if there is one.")] = None,
    id_columns: Annotated[list[str] | None, _option("--id-columns", "A,B", _COLUMNS,
        "Columns that identify rows. They are not features, and `predict` copies them.")] = None,
    feature_columns: Annotated[list[str] | None, _option("--feature-columns", "A,B", _COLUMNS,
        "Columns to use as features even if they look like ids. If the list has an ordinary "
        "feature too, only the listed columns are features.")] = None,
    skip_columns: Annotated[list[str] | None, _option("--skip-columns", "A,B", _COLUMNS,
        "Columns to leave out of the dataset.")] = None,
    category_columns: Annotated[list[str] | None, _option("--category-columns", "A,B", _COLUMNS,
        "Columns of category codes to one-hot encode.")] = None,
    embedding_columns: Annotated[list[str] | None, _option("--embedding-columns", "A,B", _COLUMNS,
        "Columns of ids for a model's embedding layers. They are never scaled.")] = None,
    split_column: Annotated[str | None, _option("--split-column", "NAME", _COLUMNS,
        "The column that marks each row as train, test or validation.")] = None,
    group_column: Annotated[str | None, _option("--group-column", "NAME|none", _COLUMNS,
        "Keep rows with the same value here, such as a patient id, in the same split.")] = None,
    time_column: Annotated[str | None, _option("--time-column", "NAME|none", _COLUMNS,
        "A column of dates or numbers. Each user's latest rows become its test set.")] = None,
    weight_column: Annotated[str | None, _option("--weight-column", "NAME", _COLUMNS,
        "The column of sample weights, which multiply each row's training loss.")] = None,
    sheet: Annotated[str | None, _option("--sheet", "NAME", _SOURCE,
        "Workbooks: the sheet to read, if several hold tables.")] = None,
    encoding: Annotated[str | None, _option("--encoding", "NAME", _SOURCE,
        "Text files: the encoding, such as cp1252 or utf-16. Default: detected.")] = None,
    decimal: Annotated[str | None, _option("--decimal", ".|,", _SOURCE,
        "CSV: the decimal mark, if the file is ambiguous.")] = None,
    alpha: Annotated[float | None, _option("--alpha", "F", _SOURCE,
        "synthetic: the standard deviation of users' model means. Default 1.")] = None,
    beta: Annotated[float | None, _option("--beta", "F", _SOURCE,
        "synthetic: the standard deviation of users' feature means. Default 1.")] = None,
    features: Annotated[int | None, _option("--features", "N", _SOURCE,
        "Generated data: the number of features. Default 60.")] = None,
    classes: Annotated[int | None, _option("--classes", "N", _SOURCE,
        "Generated data: the number of classes. Default 10, or 5 for leaf-synthetic.")] = None,
    mirror: Annotated[str | None, _option("--mirror", "URL", _SOURCE,
        "Downloads: another URL that serves the same files.")] = None,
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
        out.print("With this many users the layout is packed. --layout users writes TFF's.")
    out.print(f"It has {totals.schema}. A model takes {describe_inputs(totals.schema)}.")


def inspect(
    data: Annotated[Path, typer.Argument(help="A dataset's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    picture: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Plot sizes, labels and samples to .png, .svg or .pdf."),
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
