"""Building the engine that a run asks for. Its library is imported only when a model is needed."""

from importlib import import_module

from fedpace.client.engines.base import Engine
from fedpace.common.data.schema import Schema
from fedpace.common.model.backends import engine_spec
from fedpace.common.model.identity import ModelId
from fedpace.common.model.keras_model import build_learner
from fedpace.common.model.options import DEFAULT_OPTIONS, ModelOptions
from fedpace.common.objective import ObjectiveFile
from fedpace.common.plugins import imports_digest, wrap_user_errors
from fedpace.common.protocol.messages import NUMERICS_VERSION, EngineId

# What a model is built from, and so what its prefix can depend on.
_FORM = {"kind", "shape", "classes", "columns", "id_ranges", "light_background"}


def keras_engine(
    name: str,
    schema: Schema,
    wanted: EngineId,
    objective: ObjectiveFile | None = None,
    width: float = 1,
    options: ModelOptions = DEFAULT_OPTIONS,
) -> Engine:
    """Build a model on the engine that `wanted` names in `backends.ENGINES`.

    The engine's id always has this release's numerics version, and the server compares it.
    """
    spec = engine_spec(wanted.name)
    engine_id = EngineId(name=spec.name, arithmetic=NUMERICS_VERSION)
    learner = build_learner(
        name, schema, 0, engine_id, spec.build_device, objective, width, options
    )
    from fedpace.common.model.learning import normalization, prefix

    module = import_module(f"{__package__}.{spec.name}.engine")
    with wrap_user_errors(f"The model {name} cannot train on {schema}", name):
        normalization.track_normalization_weights(learner.model)
        normalization.allow_moving_statistics(learner.model)
        # An objective may look at the inputs, and at the layers of the prefix.
        is_pretrained, inputs = bool(learner.pretrained), learner.schema
        split = (
            prefix.split_frozen(learner, is_pretrained) if is_pretrained or not objective else None
        )
        if split:
            learner.network, learner.schema = split.rest, split.schema
        engine = module.build_engine(name, learner, engine_id)
        if split:
            code = ModelId.of(name), imports_digest(name), inputs.model_dump_json(include=_FORM)
            engine.use_prefix(
                split.prefix, inputs, repr((code, split.schema.shape, split.fingerprint))
            )
    built: Engine = engine
    return built
