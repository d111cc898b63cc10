"""The table [fleet]: the devices that users train on."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from common.config.section import NonNegative, Section, Share

Rate = Annotated[float, Field(ge=1e-6, le=1e12)]
DEVICE_LIMIT = 100_000


class Device(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: Annotated[str, Field(min_length=1, max_length=200)] = "device"
    share: Annotated[float, Field(gt=0, le=1e12)] = 1.0
    step_rate: Rate
    jitter: Annotated[float, Field(ge=0, le=3)] = 0.0
    down_mbps: Rate | None = None
    up_mbps: Rate | None = None
    latency: Annotated[float, Field(ge=0, le=10**7)] = 0.0
    availability: Share = 1.0
    dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    classes: list[Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    user: str | None = None

    @field_validator("classes", mode="before")
    @classmethod
    def _spell_out(cls, value: Any) -> Any:
        if isinstance(value, int):
            return [value]
        if not isinstance(value, str):
            return value
        classes: list[int] = []
        for part in re.split(r"[,;\s]+", re.sub(r"\s*[-\u2013]\s*", "-", value.strip())):
            span = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part)
            if not span or int(span[1]) > int(span[2] or span[1]):
                raise ValueError("should be class numbers and ranges, such as 0-9 12")
            classes += range(int(span[1]), int(span[2] or span[1]) + 1)
        return classes


class Fleet(Section):
    file: str | None = None
    """Only as given: its rows become `devices`, so that a run depends on the file no longer."""
    devices: Annotated[list[Device], Field(max_length=DEVICE_LIMIT)] = Field(default_factory=list)
    clock: Literal["virtual", "real"] = "virtual"
    over_selection: Annotated[NonNegative, Field(le=100)] = 0.0

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.devices and (self.over_selection or self.clock == "real"):
            key = "over_selection" if self.over_selection else "clock"
            raise ValueError(f"fleet.{key} needs a fleet. Give fleet.devices or fleet.file.")
        for device in self.devices:
            if device.user and device.classes:
                raise ValueError(f"The device {device.name} names a user and classes. Keep one.")
        owners = Counter(device.user for device in self.devices if device.user)
        for user, count in owners.most_common(1):
            if count > 1:
                raise ValueError(f"The fleet gives the user {user!r} {count} devices.")
        return self
