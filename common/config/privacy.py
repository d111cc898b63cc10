"""The config table of differential privacy and secure aggregation."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from fedpace.common.config.base import BelowOne, Count, NonNegative, Positive, Section, Share, needs

Method = Literal["gaussian", "blt", "dp-sgd"]
_SECURE = {"neighbours", "threshold", "range", "colluders", "dropouts"}


class Privacy(Section):
    """The config table [privacy]: differential privacy and secure aggregation."""

    clip: Positive | Literal["auto"] | None = None
    """Each user's update, or each sample's gradient, is clipped to this L2 norm. `auto` follows the
    median norm of the updates. Setting it turns on differential privacy."""
    noise_multiplier: Annotated[NonNegative, Field(le=10**6)] | None = None
    """The noise has a standard deviation of this multiple of `privacy.clip`."""
    epsilon: Annotated[float, Field(ge=0.01, le=10**4)] | None = None
    """The whole run may spend this epsilon, and the noise is calibrated to it. Use it instead of
    `privacy.noise_multiplier`."""
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Epsilon is reported at this delta. The default is 1e-5, and ten times less for each tenfold
    beyond 10,000 users, or samples of one site."""
    unit: Literal["user", "sample"] = "user"
    """The guarantee protects each `user`, with noise from the server, or each `sample`, with
    DP-SGD at the sites."""
    mechanism: Literal["gaussian", "blt"] = "gaussian"
    """The server adds independent `gaussian` noise, or correlated `blt` noise, which needs no
    random sample of users."""
    separation: Count | None = None
    """With `blt` noise, a user's trips are at least this many rounds apart. The default is the
    number of users divided by the cohort's size, rounded down."""
    noise: Literal["secret", "seeded"] | None = None
    """The noise is `secret` by default. `seeded` noise can be replayed, and so gives no privacy
    guarantee."""
    public_schema: bool = False
    """If true, you declare that the dataset's schema, such as its classes, is public."""
    secure_aggregation: bool = False
    """If true, users mask their updates and scores, so that the server sees only sums."""
    sampling: Literal["poisson", "fixed"] | None = Field(default=None, validate_default=True)
    """With `gaussian` noise, each user joins a round independently (`poisson`), or cohorts have a
    `fixed` size. The default is `poisson`, or `fixed` under secure aggregation."""
    colluders: BelowOne | None = None
    """Secure aggregation withstands this share of a cohort colluding with the server. The default
    is 0.05."""
    dropouts: BelowOne | None = None
    """Secure aggregation survives the loss of this share of a cohort. The default is 0.1, or more
    if the run's stragglers, over-selection or devices are expected to lose more."""
    neighbours: Annotated[int, Field(ge=2, le=1000, multiple_of=2)] | None = None
    """In secure aggregation, each user shares masks with this many others. By default it follows
    from `privacy.colluders` and `privacy.dropouts`."""
    threshold: Share | None = None
    """To recover a user's secret, this fraction of the users who hold its shares must respond. By
    default it follows from `privacy.colluders`."""
    range: Annotated[float, Field(ge=1e-9, le=1e9)] | None = None
    """In secure aggregation, the run stops if a value in an update exceeds this magnitude. The
    default is 16."""

    @property
    def method(self) -> Method | None:
        """How noise is added, or None without differential privacy."""
        return None if not self.clip else "dp-sgd" if self.unit == "sample" else self.mechanism

    @property
    def protects_users(self) -> bool:
        """Whether the server adds noise to sums of clipped updates."""
        return self.method in ("gaussian", "blt")

    @field_validator("clip", mode="wrap")
    @classmethod
    def _one_error(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError("should be a number greater than 0, or auto") from None

    @field_validator("sampling")
    @classmethod
    def _default_sampling(cls, given: str | None, info: ValidationInfo) -> str | None:
        others = info.data
        if given or not others.get("clip") or others.get("unit") != "user":
            return given
        by_default = "fixed" if others.get("secure_aggregation") else "poisson"
        return by_default if others.get("mechanism") == "gaussian" else None

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in given.items() if value is not None}
        if "clip" not in given:
            # Formats 1 to 3 of run.json hold these two for every run.
            is_stored = (given.get("delta"), given.get("noise")) == (1e-5, "seeded")
            return given | ({"delta": None, "noise": None} if is_stored else {})
        has_noise = str(given.get("noise_multiplier")) not in ("0", "0.0")
        return {"noise": "secret" if has_noise else "seeded"} | given

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys()
        noises = given & {"noise_multiplier", "epsilon"}
        if len(noises) > 1:
            raise ValueError("privacy.epsilon determines privacy.noise_multiplier. Keep one.")
        if given - {"secure_aggregation", *_SECURE} and not (self.clip and noises):
            raise ValueError(
                "Privacy needs both privacy.clip and privacy.epsilon or privacy.noise_multiplier."
            )
        for key in [] if self.secure_aggregation else sorted(given & _SECURE):
            raise needs(f"privacy.{key}", "privacy.secure_aggregation")
        if self.range and self.protects_users:
            raise ValueError(
                "privacy.range does nothing, as no value exceeds privacy.clip. Remove the range."
            )
        if self.neighbours and self.dropouts is not None:
            raise ValueError("privacy.dropouts determines privacy.neighbours. Keep one.")
        if self.neighbours and self.threshold and self.colluders is not None:
            raise ValueError(
                "privacy.colluders does nothing beside both privacy.neighbours and "
                "privacy.threshold. Remove one of the three."
            )
        return self

    @model_validator(mode="after")
    def _method_fits(self) -> Self:
        if self.unit == "sample" and (self.mechanism == "blt" or self.clip == "auto"):
            key = "privacy.clip=auto" if self.clip == "auto" else "privacy.mechanism=blt"
            raise ValueError(
                f"{key} is for the server's noise, and under privacy.unit=sample the sites add "
                "their own. Change one of them."
            )
        if self.sampling and self.method != "gaussian":
            raise ValueError(
                "privacy.sampling does nothing here. It goes with privacy.mechanism=gaussian and "
                "privacy.unit=user."
            )
        if self.separation and self.method != "blt":
            raise needs("privacy.separation", "privacy.mechanism=blt")
        if self.sampling == "poisson" and self.secure_aggregation:
            raise ValueError(
                "The privacy guarantee would not hold: secure aggregation skips a round with too "
                "few users, so under privacy.sampling=poisson one user could decide whether the "
                "others count. Leave that key out, or set privacy.mechanism=blt."
            )
        return self
