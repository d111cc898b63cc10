"""The engine that nodes use. It is imported only when a model is needed."""

from client.engines.interface import Engine
from common.data.schema import Schema
from common.model.building import build_learner
from common.model.tensorflow_setup import sees_gpu
from common.own_code import blaming
from common.protocol.messages import ARITHMETIC, EngineId


def keras_engine(name: str, schema: Schema, wanted: EngineId) -> Engine:
    """Of a later release's arithmetic it has only its own, which the server then refuses."""
    engine_id = EngineId(name="tensorflow", arithmetic=min(wanted.arithmetic, ARITHMETIC))
    learner = build_learner(name, schema, 0, engine_id)
    from client.engines.tensorflow.engine import TensorFlowEngine
    from client.engines.tensorflow.kernels import speed_up

    on_cpu = not sees_gpu()
    with blaming(f"The model {name} cannot train on {schema}", name):
        if on_cpu:
            speed_up(learner.model)
        return TensorFlowEngine(learner, engine_id, inline=on_cpu and name == "softmax")
