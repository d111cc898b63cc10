"""Handing a node its users, and reading what it found out about them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config import Config
from fedpace.common.data.samples import DIGEST_BYTES, SPLITS
from fedpace.common.data.schema import Schema
from fedpace.common.data.user_lists import Mask, as_bits
from fedpace.common.model.weights import Weights, layout
from fedpace.common.protocol.handshake import SetupRequest, SetupResponse, UserStats
from fedpace.common.protocol.messages import (
    ModelSpec,
    Padding,
    Request,
    Response,
    RpcFailure,
    StepSpec,
)
from fedpace.common.protocol.training import padded_rows
from fedpace.server.nodes.lobby import refusal_in


class Findings(NamedTuple):
    survey: SetupResponse
    census: UserStats
    compared: NDArray[np.uint8]


def assignment(
    config: Config,
    model: ModelSpec,
    schema: Schema,
    frozen: Weights,
    lanes: int | None,
    users: Mask,
    compare: Mask | None = None,
) -> Request:
    """It names the steps that the run will need, so that a node compiles them before any round.
    Without `lanes`, the node says how many suit it."""
    algorithm, train = config.algorithm, config.train
    recipe = StepSpec(
        proximal=algorithm.mu > 0 or algorithm.mu_rule == "adaptive",
        momentum=train.momentum > 0,
        weight_decay=train.weight_decay > 0,
        clip=train.clip is not None,
        correction=algorithm.correction != "none",
        adam=train.optimizer == "adam",
        compiled=train.optimizer == "compiled",
        weighted=bool(schema.roles.weight or train.class_weight),
    )
    content = SetupRequest(
        model=model,
        users=as_bits(users),
        compare=b"" if compare is None else as_bits(compare),
        recipe=recipe,
        padding=Padding(
            lanes=lanes or _most_lanes(config), rows=padded_rows(train.batch_size, 256)
        ),
        fit_lanes=lanes is None,
        class_groups=config.fleet.class_groups,
        gpu=train.device == "gpu",
        validation=config.eval.validation,
        seed=config.seed,
        balances_classes=train.class_weight == "balanced",
    )
    return Request(content, frozen=frozen)


def _most_lanes(config: Config) -> int:
    """Lanes gain nothing on a CPU, nor for users who each keep a real clock or start from
    models of their own."""
    train, fleet = config.train, config.fleet
    is_timed = fleet.clock == "real" if fleet.members else config.stragglers.deadline
    alone = (
        is_timed
        or config.algorithm.schedule != "synchronous"
        or config.algorithm.personal != "none"
    )
    return train.clients_per_round if train.device == "gpu" and not alone else 1


def findings_in(body: Response | RpcFailure, question: Request) -> Findings | str | None:
    """Or the reason why the node refused, or None if it left or hung."""
    if not (isinstance(body, Response) and isinstance(body.content, SetupResponse)):
        return refusal_in(body)
    asked = question.content
    assert isinstance(asked, SetupRequest)
    users, others = (int.from_bytes(bits).bit_count() for bits in (asked.users, asked.compare))
    counts, digests = (np.dtype(kind).str for kind in (np.int64, np.uint8))
    expected = [
        ((users, len(SPLITS)), counts),
        ((users, DIGEST_BYTES), digests),
        ((users, len(asked.class_groups)), counts),
        ((users, 1), counts),
        ((others, DIGEST_BYTES), digests),
    ]
    if layout(body.arrays) != expected or any((array < 0).any() for array in body.arrays):
        return "It reports other users than it was given."
    *census, compared = body.arrays
    return Findings(body.content, UserStats(*census), compared)
