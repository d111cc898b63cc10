"""The config table [submodel], which gives slow devices a narrower model."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from fedpace.common.config.base import Section, Share, or_auto
from fedpace.common.errors import InputError

# HeteroFL's five widths.
DEFAULT_WIDTHS = (1.0, 0.5, 0.25, 0.125, 0.0625)
# Each width is a model that every node builds, and that every evaluation scores.
WIDTH_LIMIT = 16


def _from_text(value: Any) -> Any:
    """Read a text such as 1/4 or 25%."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d{1,6})\s*/\s*([1-9]\d{0,5})", value.strip()):
        return int(match[1]) / int(match[2])
    if match := re.fullmatch(r"(\d{1,3}(?:\.\d{1,9})?)\s*%", value.strip()):
        return float(match[1]) / 100
    if value.count("/") > 1:
        raise ValueError("is a date, which a spreadsheet makes of 1/4. Write it as 0.25")
    return value


# Rounded as it is in the names of columns and files, so that no two widths share one.
Width = Annotated[
    Share, BeforeValidator(_from_text), AfterValidator(lambda width: float(f"{width:g}"))
]


class Submodel(Section):
    """The config table [submodel], which says what part of the model each device trains."""

    rule: Literal["none", "nested", "rolling", "random", "planner"] = "none"
    """A sub-model keeps each layer's first channels (`nested`), a window that moves by one channel
    a round (`rolling`), a `random` choice for each trip, or those that the `planner` names. With
    `none`, every device trains the whole model. The other two keys make `nested` the default."""
    width: Annotated[Width | Literal["auto"], or_auto("above 0 and at most 1")] | None = None
    """Every device keeps this share of each hidden layer's channels. With `auto`, each gets the
    widest model that it can train by the deadline. By default each device has its own `width`."""
    widths: Annotated[list[Width], Field(min_length=1, max_length=WIDTH_LIMIT)] | None = None
    """`auto` and a planner choose among these widths, as in `1,0.5,0.25`. For `auto` the default is
    1, 1/2, 1/4, 1/8 and 1/16, without any that would leave a layer empty."""

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        is_used = any(given.get(key) is not None for key in ("width", "widths"))
        return {"rule": "nested"} | given if is_used else given

    @field_validator("widths", mode="before")
    @classmethod
    def _split(cls, given: Any) -> Any:
        if isinstance(given, str):
            return [part.strip() for part in given.strip("[] ").split(",")]
        return [given] if isinstance(given, int | float) else given

    @model_validator(mode="after")
    def _check_used(self) -> Self:
        if self.rule == "none" and (self.width or self.widths):
            raise ValueError(
                "A width does nothing while submodel.rule is none. Remove one of them."
            )
        return self

    @property
    def is_on(self) -> bool:
        """Whether devices may train less than the whole model."""
        return self.rule != "none"


def parse_width(given: object, key: str) -> float:
    """Return a device's width, or raise an error that names the key."""
    try:
        width: float = TypeAdapter(Width).validate_python(given)
    except ValidationError:
        raise InputError(
            f"{key} takes a number above 0 and at most 1, such as 0.25 or 1/4, and not "
            f"{given!r:.40}."
        ) from None
    return width
