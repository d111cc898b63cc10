"""Asking nodes what they hold, and handing them their users."""

from collections.abc import Mapping
from typing import TypeVar

from flwr.app import Message

from common.contents import Content
from common.messages import NODE_UNAVAILABLE, pack, unpack
from server.courier import Courier, reason_for

C = TypeVar("C", bound=Content)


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
