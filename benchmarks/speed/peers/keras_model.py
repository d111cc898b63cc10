"""fedpace's own Keras models, compiled for `fit`."""

from typing import Any

import keras

from benchmarks.speed import megabyte_model
from benchmarks.speed.peers.task import Task
from fedpace.common.data.schema import Schema
from fedpace.common.model.architectures import ARCHITECTURES


def compiled_model(task: Task, steps_per_execution: int = 1) -> Any:
    schema = Schema.model_validate(task.schema)
    if task.model in ARCHITECTURES:
        model = ARCHITECTURES[task.model].build(schema)
    else:
        model = megabyte_model.build(schema.input_shape, schema.classes)
    model.compile(
        keras.optimizers.SGD(task.lr),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=steps_per_execution,
        # XLA is no faster for these models on a CPU, and slower for some.
        jit_compile=False,
    )
    return model
