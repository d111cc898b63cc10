"""Handing a node its users, and reading what it found out about them."""

from collections.abc import Sequence

from common.config import Config
from common.model.weights import Weights
from common.protocol.envelopes import Answer, NoAnswer, Question
from common.protocol.messages import Assignment, ModelUse, Recipe, Survey
from server.nodes.lobby import refusal_in


def assignment(
    config: Config, model: ModelUse, frozen: Weights, users: list[str], compare: Sequence[str] = ()
) -> Question:
    """It names the steps that the run will need, so that a node compiles them before any round."""
    algorithm, train = config.algorithm, config.train
    recipe = Recipe(
        proximal=algorithm.mu > 0 or algorithm.mu_rule == "adaptive",
        momentum=train.momentum > 0,
        weight_decay=train.weight_decay > 0,
        clip=train.clip is not None,
        correction=algorithm.correction != "none",
        adam=train.optimizer == "adam",
    )
    content = Assignment(
        model=model,
        users=users,
        compare=list(compare),
        recipe=recipe,
        count_labels=any(device.classes for device in config.fleet.devices),
        gpu=train.device == "gpu",
    )
    return Question(content, frozen=frozen)


def survey_in(body: Answer | NoAnswer, users: list[str]) -> Survey | str | None:
    """Or the reason why the node refused, or None if it left or hung."""
    if not (isinstance(body, Answer) and isinstance(body.content, Survey)):
        return refusal_in(body)
    same_users = body.content.users.keys() == set(users)
    return body.content if same_users else "It reports other users than it was given."
