"""The Flower ClientApp."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from flwr.clientapp import ClientApp

from fedpace.client.node import Node
from fedpace.client.secure import Keyring
from fedpace.common.protocol.flower_records import (
    ROUTES,
    reply_with,
    request_in,
    to_record,
    to_weights,
)
from fedpace.common.protocol.handshake import SetupResponse
from fedpace.common.protocol.messages import Content, Request, Response, RpcFailure

FROZEN, SECRET, ANSWERED = "fedpace-frozen", "fedpace-secret", "fedpace-answered"


def create_app(node_for: Callable[[Context], Node]) -> ClientApp:
    """Return a ClientApp that passes each message to the node of its context."""

    def handle(kind: type[Content], message: Message, context: Context) -> Message:
        try:
            return reply_with(
                _handle(node_for(context), request_in(message, kind), context), message
            )
        except Exception as error:  # One user's failure must not end the node.
            return reply_with(RpcFailure.because_of(error), message)

    app = ClientApp()
    for kind, route in ROUTES.items():
        category, _, action = route.message_type.partition(".")
        getattr(app, category)(action or "default")(partial(handle, kind))
    return app


def _handle(node: Node, request: Request, context: Context) -> Response:
    """Handle a request. Flower may give a node's next message to another process, so what must last
    is kept in the context."""
    if SECRET in context.state:
        secret, answered = context.state[SECRET]["bytes"], context.state[ANSWERED]
        node = replace(node, keys=Keyring(cast(bytes, secret), cast(Any, answered)))
    else:
        context.state[SECRET] = ConfigRecord({"bytes": node.keys.secret})
        context.state[ANSWERED] = ConfigRecord()
    if not request.frozen and isinstance(frozen := context.state.get(FROZEN), ArrayRecord):
        return node.handle(replace(request, frozen=to_weights(frozen)))
    response = node.handle(request)
    if isinstance(response.content, SetupResponse) and not response.content.had_frozen:
        context.state[FROZEN] = to_record(request.frozen)
    return response
