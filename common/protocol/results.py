"""The messages that end a run at real sites: the final model, and each site's own."""

from typing import Annotated

from pydantic import Field

from fedpace.common.protocol.evaluation import PersonalEvaluateRequest
from fedpace.common.protocol.messages import RUN_ID, Content
from fedpace.common.protocol.training import TrainRequest
from fedpace.common.tasks.metrics import Metric


class FinalModel(Content):
    """The request that a site keep the run's model, whose weights come with it. The response is
    empty."""

    run: Annotated[str, Field(pattern=RUN_ID)]
    rounds: int
    metric: Metric
    scoring: PersonalEvaluateRequest


class OwnModelRequest(Content):
    """The request that a site train alone, from the run's initial weights, and compare. The
    response has no content, and the weights only if they are `wanted`."""

    final: FinalModel
    training: TrainRequest
    wanted: bool
