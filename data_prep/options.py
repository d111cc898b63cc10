"""The options of `fedpace prepare`, named as its flags are."""

import codecs
import re
import unicodedata
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from fedpace.common.data.schema import Schema, TaskName
from fedpace.common.errors import InputError, suggest
from fedpace.data_prep import limits

Seed = Annotated[int, Field(ge=0, lt=2**32)]
Layout = Literal["users", "packed"]

COLUMN_LISTS = tuple(f"{r}_columns" for r in ("skip", "id", "feature", "category", "embedding"))
COLUMN_LISTS += ("text_column",)
_REPEATABLE = (*COLUMN_LISTS, "label_column")
TABLE_OPTIONS = frozenset(
    {"label_column", "user_column", "split_column", "group_column", "time_column", "weight_column"}
    | {*COLUMN_LISTS, "decimal", "encoding", "sheet"}
)
NO_COLUMN = "none"
"""The value of --group-column or --time-column that turns off the use of such a column."""
SOURCE_OPTIONS = TABLE_OPTIONS | (
    {"shape", "pixels", "images", "attribute", "alpha", "beta", "features", "classes", "mirror"}
    | {"task", "labels", "kind", "scale", "missing", "vocabulary"}
)
"""The options that only some sources support."""
PARTITION_OPTIONS = frozenset({"users", "dirichlet", "classes_per_user", "power_law"})
SPLIT_OPTIONS = frozenset({"s", "t", "tf", "spltseed", "stratify"})
_SET_BY_SCHEMA = frozenset(
    {"task", "labels", "kind", "scale", "vocabulary"}
    | {"feature_columns", "category_columns", "embedding_columns", "text_column"}
)


class RestartConversion(Exception):
    """A signal to restart a streamed conversion with changed options, after what it has read."""

    def __init__(self, changes: dict[str, Any], reason: str | None = None) -> None:
        self.changes, self.reason = changes, reason


def flag(name: str) -> str:
    """Return the command-line flag of an option."""
    return f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"


class PrepareOptions(BaseModel):
    """The options of a conversion.

    None counts as not given. An option that is given and would do nothing is an error.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    s: Literal["iid", "niid"] | None = None
    sf: float = Field(0.1, gt=0, le=1)
    iu: float = Field(0.01, gt=0, le=1)
    k: int = Field(0, ge=0)
    t: Literal["sample", "user"] = "sample"
    tf: float = Field(0.9, gt=0, lt=1)
    # The seeds of LEAF's own example, where LEAF would take the clock.
    smplseed: int = Field(1549786595, ge=0)
    spltseed: int = Field(1549786796, ge=0)
    stratify: bool = False
    resplit: bool = False
    drop_duplicates: bool = False

    mix: float | None = Field(None, ge=0, le=1)
    dirichlet: float | None = Field(None, ge=1e-6, le=1e9)
    classes_per_user: int | None = Field(None, ge=1)
    power_law: float | None = Field(None, ge=0, le=10)
    users: int | None = Field(None, ge=1, le=limits.USERS)
    seed: Seed | None = None

    shape: tuple[Annotated[int, Field(ge=1)], ...] | None = Field(None, min_length=1, max_length=8)
    pixels: Literal["uint8", "float32"] = "uint8"
    images: str | None = None
    attribute: str = "Smiling"
    label_column: str | tuple[str, ...] = "label"
    user_column: str = "user"
    skip_columns: tuple[str, ...] = ()
    id_columns: tuple[str, ...] = ()
    feature_columns: tuple[str, ...] = ()
    embedding_columns: tuple[str, ...] = ()
    text_column: tuple[str, ...] = ()
    split_column: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    weight_column: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    alpha: float = Field(1, ge=0, le=1000)
    beta: float = Field(1, ge=0, le=1000)
    features: int = Field(60, ge=1, le=10_000)
    classes: int | None = Field(None, ge=2, le=limits.CLASSES)
    mirror: str | None = None

    task: TaskName = "classification"
    labels: tuple[Annotated[str, Field(min_length=1)], ...] = Field((), max_length=limits.CLASSES)
    kind: Literal["vector", "image", "sequence", "array"] | None = None
    scale: Literal["none", "standard"] | None = None
    missing: Literal["mean", "drop"] = "mean"
    category_columns: tuple[str, ...] = ()
    vocabulary: Literal["commonest", "hashed"] = "commonest"
    like: str | None = None
    user_prefix: str = ""
    layout: Layout | None = None

    _like_schema: Schema | None = None
    _labelled: bool = True

    @property
    def like_schema(self) -> Schema | None:
        """The schema that the samples must match, from --like or from a run."""
        return self._like_schema

    @property
    def labelled(self) -> bool:
        """Whether labels are read. Samples to predict need none, and any they have are ignored."""
        return self._labelled

    @property
    def label_names(self) -> tuple[str, ...]:
        """The label columns' names, which come from the schema unless the flag is given."""
        inherited = self._like_schema and self._like_schema.label_columns
        if inherited and "label_column" not in self.given:
            return inherited
        return (self.label_column,) if isinstance(self.label_column, str) else self.label_column

    @property
    def label_name(self) -> str:
        """The name of the first label column."""
        return self.label_names[0]

    @property
    def stated_task(self) -> TaskName | None:
        """The task, if --task or a schema gives it."""
        if self._like_schema:
            return self._like_schema.task
        return self.task if "task" in self.given else None

    @property
    def float_pixels(self) -> bool:
        """Whether pixels are stored as float32, as scaled ones must be."""
        return self.pixels == "float32" or bool(self._like_schema and self._like_schema.scaling)

    def with_default_user_column(self, column: str) -> Self:
        """Return a copy whose default user column is `column`, which a table may lack."""
        return type(self).model_construct(set(self.given), **dict(self) | {"user_column": column})

    def with_schema(self, schema: Schema, *, labelled: bool = True) -> Self:
        """Return a copy that makes the samples match `schema`."""
        options = self.model_copy()
        options._like_schema, options._labelled = schema, labelled
        return options

    @property
    def given(self) -> set[str]:
        """The names of the options that were given explicitly."""
        return self.model_fields_set

    @field_validator("shape", mode="before")
    @classmethod
    def _parse_shape(cls, value: Any) -> Any:
        return re.split("[xX,]", value) if isinstance(value, str) else value

    @field_validator("labels", mode="before")
    @classmethod
    def _parse_labels(cls, value: Any) -> Any:
        labels = value.split(",") if isinstance(value, str) else value
        if not isinstance(labels, list | tuple):
            return labels
        names = [unicodedata.normalize("NFC", str(label)).strip() for label in labels]
        if not 1 < len(names) == len(set(names)):
            raise ValueError("it must list two classes or more, each once")
        return names

    @field_validator(*COLUMN_LISTS, mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value

    @field_validator("label_column", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return value
        names = tuple(dict.fromkeys(map(str, value)))
        return names if names[1:] else names[0]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            b"a".decode(name, "ignore")
        except LookupError:
            raise ValueError("it is not a known encoding, such as cp1252 or utf-16") from None
        return codecs.lookup(name).name

    @model_validator(mode="wrap")
    @classmethod
    def _check(cls, values: Any, build: Callable[[Any], Self]) -> Self:
        if isinstance(values, dict):
            values = {name: v for name, v in values.items() if v is not None and v is not False}
            values = {n: v for n, v in values.items() if not (n in _REPEATABLE and v in ((), []))}
        try:
            options = build(values)
        except ValidationError as failure:
            error = failure.errors()[0]
            name = str(error["loc"][0]) if error["loc"] else "options"
            if error["type"] == "extra_forbidden":
                hint = suggest(name, cls.model_fields)
                raise InputError(f"{name!r} is not an option of prepare. {hint}") from None
            raise InputError(f"{flag(name)} {error['input']!r}: {error['msg']}.") from None
        options._check_compatible()
        return options

    def _check_compatible(self) -> None:
        for name in sorted(self.given & {"sf", "smplseed"}):
            if self.s is None:
                raise InputError(f"{flag(name)} does nothing without -s. Add -s niid or -s iid.")
        if "iu" in self.given and self.s != "iid":
            raise InputError("--iu does nothing without -s iid. Add that, or leave --iu out.")
        if len(ways := sorted(self.given & {"mix", "dirichlet", "classes_per_user"})) > 1:
            raise InputError(f"{' and '.join(map(flag, ways))} each set the label mix. Give one.")
        if self.mix is not None and self.power_law is not None:
            raise InputError("--mix keeps every user's size, and --power-law changes it. Give one.")
        for name in sorted(self.given & _SET_BY_SCHEMA) if self.like else []:
            raise InputError(f"--like already determines {flag(name)}. Give one of the two.")
        if self.stratify and self.t == "user":
            raise InputError(
                "--stratify splits each user's samples, and -t user splits none. Give one."
            )

    @model_serializer(mode="wrap")
    def _only_given(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """Dump only the given options, so that loading a dump leaves the defaults as defaults."""
        return {name: value for name, value in dump(self).items() if name in self.given}
