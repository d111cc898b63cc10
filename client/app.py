"""The Flower ClientApp."""

from collections.abc import Callable

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from client.node import Node
from common.contents import Assignment, EvaluateTask, Greeting, TrainTask
from common.errors import FedpaceError
from common.messages import APP_RAISED, pack, to_record, unpack, weights_in
from common.models import gist


def _hello(node: Node, message: Message) -> RecordDict:
    return pack(node.hello(unpack(message, Greeting)))


def _assign(node: Node, message: Message) -> RecordDict:
    return pack(node.accept(unpack(message, Assignment)))


def _train(node: Node, message: Message) -> RecordDict:
    task, correction = unpack(message, TrainTask), weights_in(message, "correction")
    arrays, result = node.train(task, weights_in(message), *correction)
    return pack(result, to_record(arrays))


def _gradient(node: Node, message: Message) -> RecordDict:
    gradient = node.gradient(unpack(message, EvaluateTask), weights_in(message))
    return RecordDict({"arrays": to_record([gradient])})


def _evaluate(node: Node, message: Message) -> RecordDict:
    return pack(node.evaluate(unpack(message, EvaluateTask), weights_in(message)))


def create_app(node_for: Callable[[Context], Node]) -> ClientApp:
    def answering(
        handle: Callable[[Node, Message], RecordDict],
    ) -> Callable[[Message, Context], Message]:
        def answer(message: Message, context: Context) -> Message:
            try:
                return Message(handle(node_for(context), message), reply_to=message)
            except Exception as error:  # One user's failure must not end the node.
                reason = str(error) if isinstance(error, FedpaceError) else gist(error)
                return Message(Error(APP_RAISED, reason), reply_to=message)

        return answer

    app = ClientApp()
    app.query("hello")(answering(_hello))
    app.query("assign")(answering(_assign))
    app.query("gradient")(answering(_gradient))
    app.train()(answering(_train))
    app.evaluate()(answering(_evaluate))
    return app
