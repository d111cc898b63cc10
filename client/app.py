"""The Flower ClientApp."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from flwr.clientapp import ClientApp

from fedpace.client.node import Node
from fedpace.common.protocol.flower_records import (
    ROUTES,
    reply_with,
    request_in,
    to_record,
    to_weights,
)
from fedpace.common.protocol.handshake import SetupResponse
from fedpace.common.protocol.messages import Content, Request, Response, RpcFailure

FROZEN, SECRET = "fedpace-frozen", "fedpace-secret"


def create_app(node_for: Callable[[Context], Node]) -> ClientApp:
    def handle(kind: type[Content], message: Message, context: Context) -> Message:
        try:
            return reply_with(
                _answer(node_for(context), request_in(message, kind), context), message
            )
        except Exception as error:  # One user's failure must not end the node.
            return reply_with(RpcFailure.because_of(error), message)

    app = ClientApp()
    for kind, route in ROUTES.items():
        category, _, action = route.message_type.partition(".")
        getattr(app, category)(action or "default")(partial(handle, kind))
    return app


def _answer(node: Node, question: Request, context: Context) -> Response:
    """Flower may give a node's next message to another process. Only its context follows it."""
    own = context.state.setdefault(SECRET, ConfigRecord({"bytes": node.secret}))["bytes"]
    assert isinstance(own, bytes)
    node = replace(node, secret=own)
    if not question.frozen and isinstance(kept := context.state.get(FROZEN), ArrayRecord):
        return node.answer(replace(question, frozen=to_weights(kept)))
    answer = node.answer(question)
    if isinstance(answer.content, SetupResponse) and not answer.content.had_frozen:
        context.state[FROZEN] = to_record(question.frozen)
    return answer
