"""Asking nodes what they hold, and handing them their users."""

from collections.abc import Mapping
from typing import TypeVar

from flwr.app import Message

from common.config import Config
from common.contents import Assignment, Content, Recipe
from common.messages import NODE_UNAVAILABLE, pack, unpack
from common.models import ModelId
from server.courier import Courier, reason_for

C = TypeVar("C", bound=Content)


def assignment(config: Config, model: ModelId, users: list[str]) -> Assignment:
    """It names the graph that the run will need, so that a node traces it before any round."""
    algorithm, train = config.algorithm, config.train
    recipe = Recipe(
        proximal=algorithm.mu > 0 or algorithm.mu_rule == "adaptive",
        momentum=train.momentum > 0,
        weight_decay=train.weight_decay > 0,
        clip=train.clip is not None,
        correction=algorithm.correction != "none",
    )
    return Assignment(
        model=model,
        users=users,
        recipe=recipe,
        count_labels=any(device.classes for device in config.fleet.devices),
        gpu=train.device == "gpu",
    )


def ask(
    courier: Courier,
    message_type: str,
    questions: Mapping[int, Content],
    kind: type[C],
    patience: float,
) -> tuple[dict[int, C], dict[int, str]]:
    """The answers by node, and the reasons of those that refused. The rest left or hung."""
    messages = [
        Message(pack(question), node, message_type, group_id=str(node))
        for node, question in questions.items()
    ]
    answers, refusals = {}, {}
    for reply in courier.exchange(messages, patience):
        if reply.has_error() and (
            reply.error.code == NODE_UNAVAILABLE or not reply.metadata.group_id
        ):
            continue
        node = int(reply.metadata.group_id)
        if reply.has_error():
            refusals[node] = reason_for(reply)
            continue
        try:
            answers[node] = unpack(reply, kind)
        except ValueError:
            refusals[node] = "Its answer is not that of this release's fedpace ClientApp."
    return answers, refusals
