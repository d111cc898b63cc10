"""The rules in a site's policy file."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, ValidationError, model_validator

from fedpace.common.config.base import Count, Positive, Section
from fedpace.common.config.settings import read_toml
from fedpace.common.errors import InputError, PolicyError, cause_of, suggest

Digest = Annotated[
    str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^\s*[0-9a-fA-F]{64}\s*$")
]


class Rules(Section):
    """A site's rules. The defaults are those of a node without a policy file."""

    min_rows: Count = 1
    allowed_code: list[Digest] | None = None
    require_secure_aggregation: bool = False
    require_dp_sgd: bool = False
    epsilon: Positive | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    share_own_model: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if "delta" in self.model_fields_set and not self.epsilon:
            raise ValueError("delta does nothing without epsilon. Set that too.")
        if self.share_own_model and (self.needs_dp_sgd or self.require_secure_aggregation):
            raise ValueError(
                "share_own_model sends a model with neither noise nor masks, which the other rules "
                "forbid. Remove it."
            )
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a policy file."""
        if not (rules := read_toml(path)):
            raise InputError(f"{path} has no rules. Put them back, or start without --policy.")
        try:
            return cls.model_validate(rules)
        except ValidationError as errors:
            raise InputError(f"{path}: {cls._explain(errors.errors()[0])}") from errors

    @classmethod
    def _explain(cls, error: Any) -> str:
        if not error["loc"]:
            return cause_of(error)
        if error["type"] == "extra_forbidden":
            rule = error["loc"][0]
            return f"{rule} is no rule. {suggest(rule, cls.model_fields)}"
        if error["loc"][0] == "allowed_code":
            return "allowed_code should be a list of SHA-256 digests, as `sha256sum` prints them."
        return f"{error['loc'][0]} = {repr(error['input'])[:200]} {cause_of(error)}"

    @property
    def needs_dp_sgd(self) -> bool:
        """Whether all training must be DP-SGD, as a budget implies."""
        return self.require_dp_sgd or self.epsilon is not None

    def broken(self, rule: str, cause: str) -> PolicyError:
        """Return the error for a request that breaks a rule."""
        value = getattr(self, rule)
        shown = rule if isinstance(value, bool | list) else f"{rule} = {value:g}"
        return PolicyError(f"The site declines under its rule {shown}: {cause}")


NO_RULES = Rules()
