"""What in a dataset's schema was worked out from its users' data, which no noise covers."""

from typing import Any

from pydantic import BaseModel

from common.data.schema import Schema

HASHED_WORD = "#{}"


class Provenance(BaseModel):
    statistics: list[str] = []
    """Of these very users, so that nobody can call them public."""
    conventions: list[str] = []
    """Read off the data or taken from another's, and yet possibly known beforehand."""


def is_hashed(vocabulary: tuple[str, ...]) -> bool:
    """No word has a `#` in it."""
    return vocabulary[2:3] == (HASHED_WORD.format(2),)


def provenance(schema: Schema, origin: dict[str, Any], is_stated: bool) -> Provenance:
    """`is_stated`: the files carry a schema. If they have no origin, their author wrote it."""
    if is_stated and not origin:
        return Provenance()
    options = origin.get("options", {})
    if "like" in options:
        return Provenance(conventions=["schema, which came from --like"])
    has_words = schema.default_model == "bag-of-words" and not is_hashed(schema.vocabulary)
    statistics = {
        "vocabulary": has_words,
        "scaling": schema.scaling or schema.target_scaling or schema.weight_unit != 1,
        "filling of gaps": schema.fill and origin.get("gaps", options.get("missing") != "drop"),
    }
    # Earlier releases did not write down whether the classes were fixed beforehand.
    is_femnist = schema.shape == (28, 28) and len(schema.class_names) == 62
    is_known = is_femnist or schema.default_model in ("char-lstm", "celeba-cnn")
    conventions = {
        "list of classes": schema.classes > 1 and not (is_known or origin.get("fixed_classes")),
        "categories": any(column.categories for column in schema.columns),
        "range of ids": bool(schema.id_ranges),
        "range and background of the pixels": schema.kind == "image" and not is_known,
    }
    return Provenance(
        statistics=[name for name, found in statistics.items() if found],
        conventions=[name for name, found in conventions.items() if found],
    )
