"""The engine that a run asks for. Its library is imported only when a model is needed."""

from typing import TYPE_CHECKING

from fedpace.client.engines.base import Engine
from fedpace.common.data.schema import Schema
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.keras_model import build_learner
from fedpace.common.objective import ObjectiveFile
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.messages import NUMERICS_VERSION, EngineId

if TYPE_CHECKING:
    from fedpace.common.model.learning.learner import Learner


def keras_engine(
    name: str, schema: Schema, wanted: EngineId, objective: ObjectiveFile | None = None
) -> Engine:
    """Of a later release's arithmetic it has only its own, which the server then refuses."""
    on_jax = wanted.name == "jax"
    engine_id = EngineId(
        name="jax" if on_jax else "tensorflow", arithmetic=min(wanted.arithmetic, NUMERICS_VERSION)
    )
    learner = build_learner(name, schema, 0, engine_id, "cpu" if on_jax else None, objective)
    from fedpace.common.model.learning.normalization import allow_moving_statistics, follow_weights

    with wrap_user_errors(f"The model {name} cannot train on {schema}", name):
        if engine_id.arithmetic > 1:
            follow_weights(learner.model)
        allow_moving_statistics(learner.model)
        return (_on_jax if on_jax else _on_tensorflow)(name, learner, engine_id)


def _on_tensorflow(name: str, learner: "Learner", engine_id: EngineId) -> Engine:
    """By the model's layers and never by a timing, so that one config gives one model."""
    from fedpace.client.engines.tensorflow.compiled import CompiledEngine, is_dense
    from fedpace.client.engines.tensorflow.engine import TensorFlowEngine
    from fedpace.client.engines.tensorflow.kernels import narrow_dense, speed_up
    from fedpace.common.model.backends import sees_gpu
    from fedpace.common.model.learning.checks import can_pad

    if sees_gpu():
        return TensorFlowEngine(learner, engine_id)
    speed_up(learner.model)
    is_built_in = name in ARCHITECTURES
    if engine_id.arithmetic > 2 and is_dense(learner.model) and can_pad(learner, is_built_in):
        narrow_dense.speed_up(learner.model)
        # Inline, an own loss's or metric's `cond` can wait for a thread that waits for it.
        return CompiledEngine(learner, engine_id, inline=is_built_in, plain=True)
    plain = is_built_in and not learner.objective
    return TensorFlowEngine(learner, engine_id, inline=plain and name == "softmax", plain=plain)


def _on_jax(name: str, learner: "Learner", engine_id: EngineId) -> Engine:
    import jax
    import keras

    from fedpace.client.engines.jax.engine import JaxEngine
    from fedpace.client.engines.jax.kernels import speed_up
    from fedpace.common.model.learning.checks import can_pad

    with keras.device("cpu"):
        pads = can_pad(learner, name in ARCHITECTURES)
    if jax.default_backend() == "gpu":
        speed_up(learner.model)
    return JaxEngine(learner, engine_id, pads)
