"""The config table [fleet]: the devices that users train on, and the built-in fleet of phones."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from fedpace.common.config.base import NonNegative, Seconds, Section, Share
from fedpace.common.config.submodel import Width

Rate = Annotated[float, Field(ge=1e-6, le=1e12)]
DEVICE_LIMIT = 100_000
GENERATED_TRACE = "generated-day-night"


class Device(Section):
    """One kind of device in a fleet, with its speed, its network link and its reliability."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: Annotated[str, Field(min_length=1, max_length=200)] = "device"
    """`users.csv` shows this name for the device."""
    share: Annotated[float, Field(gt=0, le=1e12)] = 1.0
    """The device goes to this share of the users, relative to the other devices' shares."""
    step_rate: Rate
    """The device runs this many training steps a second."""
    jitter: Annotated[float, Field(ge=0, le=3)] = 0.0
    """The step rate varies from round to round, with this standard deviation of its logarithm."""
    down_mbps: Rate | None = None
    """The device downloads this many megabits a second. By default there is no limit."""
    up_mbps: Rate | None = None
    """The device uploads this many megabits a second. By default there is no limit."""
    latency: Annotated[float, Field(ge=0, le=10**7)] = 0.0
    """Each message takes this many extra seconds, in either direction."""
    availability: Share = 1.0
    """The device is available for selection in a round with this probability."""
    dropout: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The device drops out during a round with this probability, and its user is then `lost`."""
    width: Width = 1.0
    """Under a `submodel.rule`, the device trains this share of each hidden layer's channels.
    `step_rate` is still that of the whole model."""
    classes: list[Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    """The device goes to the users with the largest share of these classes. Give class numbers or
    ranges, as in `0-9 12`."""
    user: str | None = None
    """The device goes to this one user."""
    host: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """Users whose devices have the same host train one at a time, as the users of one node do."""

    @field_validator("classes", mode="before")
    @classmethod
    def _expand_ranges(cls, value: Any) -> Any:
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
    """The config table [fleet], which describes the users' devices and when they are online."""

    name: Literal["phones"] | None = None
    """The run uses this built-in fleet instead of your own devices."""
    file: str | None = None
    """The devices are read from this CSV file. Its rows are copied into `fleet.devices`, so the run
    does not need the file afterwards."""
    devices: Annotated[list[Device], Field(max_length=DEVICE_LIMIT)] = Field(default_factory=list)
    """The devices are listed here, as one table each."""
    step_cost: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """A step of the run's model takes this many times as long as those with which the devices'
    rates were measured."""
    clock: Literal["virtual", "real"] = "virtual"
    """With `virtual`, the devices' time is simulated. With `real`, the nodes slow down to their
    devices' speeds."""
    over_selection: Annotated[NonNegative, Field(le=100)] = 0.0
    """The server selects this share of extra users, on top of the cohort."""
    min_step_rate: Rate | None = None
    """Users whose devices have a lower `step_rate` are never selected. They are still scored."""
    trace: str | None = None
    """Devices are available at the times in this CSV file, or in the built-in
    `generated-day-night`."""
    trace_period: Seconds | None = None
    """The trace repeats after this many seconds. By default the period follows from the file."""

    @property
    def members(self) -> list[Device]:
        """The fleet's devices, built in or given, or an empty list if there is no fleet."""
        devices = _phones() if self.name else self.devices
        if self.step_cost == 1:
            return devices
        return [d.model_copy(update={"step_rate": d.step_rate / self.step_cost}) for d in devices]

    @property
    def class_groups(self) -> list[list[int]]:
        """The classes of each device that is tied to classes, in order."""
        return [device.classes for device in self.devices if device.classes]

    @property
    def is_virtual(self) -> bool:
        """Whether there is a fleet and its time is simulated."""
        return bool(self.members) and self.clock == "virtual"

    @property
    def trace_file(self) -> Path | None:
        """The path of the availability trace, or None if it is not a file."""
        return None if self.trace in (None, GENERATED_TRACE) else Path(str(self.trace))

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if self.name and self.devices:
            raise ValueError("fleet.name is a whole fleet, and other devices are given. Keep one.")
        for key in [] if self.members else self.model_dump(exclude_defaults=True):
            raise ValueError(
                f"fleet.{key} needs a fleet. Give fleet.name, fleet.devices or fleet.file."
            )
        if self.trace and self.clock == "real":
            raise ValueError(
                "fleet.trace needs the virtual clock, since real nodes would sleep for hours. "
                "Set fleet.clock=virtual, or remove the trace."
            )
        if self.trace and self.min_step_rate:
            raise ValueError(
                "fleet.trace and fleet.min_step_rate both say who is available. Keep the trace, "
                "and give the slow devices no interval in it."
            )
        if self.trace_period and not self.trace_file:
            raise ValueError(
                "fleet.trace_period does nothing without a file as fleet.trace. Remove it."
            )
        for device in self.devices:
            if device.host and self.clock == "real":
                raise ValueError(
                    f"The host of the device {device.name} needs the virtual clock, since real "
                    "users share nodes instead. Set fleet.clock=virtual, or remove the host."
                )
            if device.user and device.classes:
                raise ValueError(f"The device {device.name} names a user and classes. Keep one.")
        owners = Counter(device.user for device in self.devices if device.user)
        for user, count in owners.most_common(1):
            if count > 1:
                raise ValueError(f"The fleet gives the user {user!r} {count} devices. Keep one.")
        return self


# The fleet `phones`, from the measurements of FLASH: Yang et al., "Characterizing Impacts of
# Heterogeneity in Federated Learning upon Large-Scale Smartphone Data", WWW 2021, and
# github.com/PKU-Chengxu/FLASH (BSD-2-Clause). Runs name this fleet, so its figures never change.

# The steps were timed with this model on FEMNIST.
PHONE_MODEL, PHONE_BATCH_SIZE = "leaf-cnn", 10

# How many such phones there were, and the mean and deviation of a step in milliseconds.
_TIERS = {"low": (18820, 1642, 99.5), "mid": (16428, 588, 23.9), "high": (159, 179, 2.3)}
# The means of 19 links, down and up, in megabits a second.
_LINKS = [(59.9, 39.5), (32.4, 24.0), (19.0, 22.2), (79.3, 53.1), (33.7, 23.8)]
_LINKS += [(30.2, 21.1), (27.8, 41.1), (37.3, 25.6), (26.4, 18.7), (34.3, 29.1)]
_LINKS += [(29.3, 20.4), (57.7, 32.3), (71.1, 50.2), (41.0, 29.8), (58.2, 45.9)]
_LINKS += [(34.5, 26.3), (53.7, 5.3), (138.7, 45.1), (25.4, 3.4)]


@cache
def _phones() -> list[Device]:
    """Return a device for each tier on each link, as FLASH does not say which phone had which."""
    return [
        Device(
            name=f"{tier} phone",
            share=count,
            step_rate=1000 / mean,
            jitter=deviation / mean,
            down_mbps=down,
            up_mbps=up,
        )
        for tier, (count, mean, deviation) in _TIERS.items()
        for down, up in _LINKS
    ]
