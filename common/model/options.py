"""The keys of [model] that change how a model is built, which every node must therefore know."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Tune = Literal["head", "lora", "all"]
DEFAULT_RANK, MAX_RANK, MAX_TOKENS = 16, 256, 8192


class ModelOptions(BaseModel):
    """What trains in a pretrained model, and how much of a text any model reads."""

    model_config = ConfigDict(frozen=True)

    tune: Tune = "head"
    rank: int = Field(default=DEFAULT_RANK, ge=1, le=MAX_RANK)
    max_tokens: int | None = Field(default=None, ge=1, le=MAX_TOKENS)


DEFAULT_OPTIONS = ModelOptions()
