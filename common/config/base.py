"""The base class, value types and shared checks of the config's tables."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
)

from fedpace.common.errors import suggest
from fedpace.common.plugins import Plugin

Count = Annotated[int, Field(ge=1, le=10**9)]
Seconds = Annotated[float, Field(gt=0, le=10**7)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]


def or_auto(number: str) -> WrapValidator:
    """Return the validator of a key that takes such a number or `auto`, with one error for both."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value.lower() if isinstance(value, str) else value)
        except ValidationError:
            raise ValueError(f"should be {number}, or auto") from None

    return WrapValidator(validate)


def _option(value: Any) -> float | str:
    """Parse an option.

    A command line has only text, so text that spells a number or a boolean becomes a number.
    """
    if not isinstance(value, int | float | str):
        raise ValueError("should be a number or a text")
    if isinstance(value, str) and re.fullmatch(r"[-+]?\d+,\d+", value):
        raise ValueError("should have a point if it is a number, or no comma if it is a text")
    try:
        number = float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except ValueError:
        return str(value)
    if not math.isfinite(number):
        raise ValueError("should be a finite number")
    return number


Option = Annotated[Any, PlainValidator(_option)]
"""A number or a text that is passed to custom code."""


class Section(BaseModel):
    """The base class of the config's tables, which are frozen and refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("should not be true or false")
        return value


def with_defaults_of(
    given: dict[str, Any], table: str, switch: str, choices: Mapping[str, dict[str, Any]]
) -> dict[str, Any]:
    """Add the defaults of the choice that the key `switch` makes, and refuse other choices' keys.

    The first of `choices` is the default.
    """
    given = {key: value for key, value in given.items() if value is not None}
    choice = str(given.get(switch, next(iter(choices))))
    for key in given if choice in choices else []:
        owners = [name for name, keys in choices.items() if key in keys]
        if owners and choice not in owners:
            raise ValueError(
                f"{table}.{key} does nothing while {table}.{switch} is {choice}. It goes with "
                f"{', '.join(owners)}."
            )
    return choices.get(choice, {}) | given


def known_or_custom(name: str, known: Collection[str], kind: str, form: str) -> str:
    """Return a built-in name or a user's `file.py:Name`, and refuse anything else."""
    if name in known or Plugin.named(name):
        return name
    raise ValueError(f"is no built-in {kind}. {suggest(name, known)} {form}")


def needs(key: str, other: str) -> ValueError:
    """Return the error for a key that was given without another."""
    return ValueError(f"{key} does nothing without {other}. Set that too.")
