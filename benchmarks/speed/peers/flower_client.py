"""Two ClientApps that train with Keras's `fit`."""

from functools import cache
from typing import Any

import tensorflow as tf
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from benchmarks.speed.peers.keras_model import compiled_model
from benchmarks.speed.peers.task import Task, samples

TASK = Task.read()
STEPS_PER_CALL = 512

# One to a line: `flwr run` looks for the name in the source, and misses it in a tuple.
rebuilt = ClientApp()
warm = ClientApp()
_samples = cache(samples)


@rebuilt.train()
def train_a_new_model(message: Message, _: Context) -> Message:
    """The way of Flower's quickstart."""
    model = compiled_model(TASK)
    x, y = _begin(message, model)
    model.fit(x, y, batch_size=TASK.batch_size, epochs=TASK.epochs, verbose=0)
    return _reply(message, model, len(y))


@warm.train()
def train_the_kept_model(message: Message, _: Context) -> Message:
    model = _kept_model()
    x, y = _begin(message, model)
    # All epochs as one, because `fit` has a cost for each.
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(TASK.batch_size).cache()
    model.fit(batches.repeat(TASK.epochs), shuffle=False, verbose=0)
    return _reply(message, model, len(y))


@cache
def _kept_model() -> Any:
    return compiled_model(TASK, steps_per_execution=STEPS_PER_CALL)


def _begin(message: Message, model: Any) -> tuple[Any, Any]:
    model.set_weights(message.content["arrays"].to_numpy_ndarrays())
    model.optimizer.iterations.assign(0)
    return _samples(message.content["config"]["user"])


def _reply(message: Message, model: Any, examples: int) -> Message:
    TASK.check_steps(message.content["config"]["user"], int(model.optimizer.iterations.numpy()))
    metrics = MetricRecord({"num-examples": examples})
    content = RecordDict({"arrays": ArrayRecord(model.get_weights()), "metrics": metrics})
    return Message(content, reply_to=message)
