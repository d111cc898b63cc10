"""Building the engine that a run asks for. Its library is imported only when a model is needed."""

from importlib import import_module

from fedpace.client.engines.base import Engine
from fedpace.common.data.schema import Schema
from fedpace.common.model.backends import engine_spec
from fedpace.common.model.keras_model import build_learner
from fedpace.common.objective import ObjectiveFile
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.messages import NUMERICS_VERSION, EngineId


def keras_engine(
    name: str,
    schema: Schema,
    wanted: EngineId,
    objective: ObjectiveFile | None = None,
    width: float = 1,
) -> Engine:
    """Build a model on the engine that `wanted` names in `backends.ENGINES`.

    The engine's id always has this release's numerics version, and the server compares it.
    """
    spec = engine_spec(wanted.name)
    engine_id = EngineId(name=spec.name, arithmetic=NUMERICS_VERSION)
    learner = build_learner(name, schema, 0, engine_id, spec.build_device, objective, width)
    from fedpace.common.model.learning import normalization

    module = import_module(f"{__package__}.{spec.name}.engine")
    with wrap_user_errors(f"The model {name} cannot train on {schema}", name):
        normalization.track_normalization_weights(learner.model)
        normalization.allow_moving_statistics(learner.model)
        engine: Engine = module.build_engine(name, learner, engine_id)
    return engine
