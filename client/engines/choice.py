"""The engine that nodes use. It is imported only when a model is needed."""

from client.engines.interface import Engine
from common.data.schema import Schema
from common.model.keras_model import build_model
from common.model.tensorflow_setup import sees_gpu
from common.own_code import blaming


def tensorflow_engine(name: str, schema: Schema) -> Engine:
    model = build_model(name, schema, seed=0)
    from client.engines.tensorflow.engine import TensorFlowEngine
    from client.engines.tensorflow.kernels import speed_up

    on_cpu = not sees_gpu()
    with blaming(f"The model {name} cannot train on {schema}", name):
        if on_cpu:
            speed_up(model)
        return TensorFlowEngine(model, schema, inline=on_cpu and name == "softmax")
