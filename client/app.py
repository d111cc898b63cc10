"""The Flower ClientApp."""

from collections.abc import Callable
from functools import partial

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from client.node import Node
from common.protocol.envelopes import NoAnswer
from common.protocol.flower_records import ROUTES, question_in, reply_with
from common.protocol.messages import Content


def create_app(node_for: Callable[[Context], Node]) -> ClientApp:
    def handle(kind: type[Content], message: Message, context: Context) -> Message:
        try:
            return reply_with(node_for(context).answer(question_in(message, kind)), message)
        except Exception as error:  # One user's failure must not end the node.
            return reply_with(NoAnswer.because_of(error), message)

    app = ClientApp()
    for kind, route in ROUTES.items():
        category, _, action = route.message_type.partition(".")
        getattr(app, category)(action or "default")(partial(handle, kind))
    return app
