"""The parts of a user's model that a run could not follow, or would follow to its harm."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.model.learning.learner import Learner, Values
from fedpace.common.model.learning.traits import (
    ModelProperties,
    overrides,
    trial_samples,
    trial_scope,
)
from fedpace.common.model.learning.trial_inputs import embeddings
from fedpace.common.seeding import stream

_STEPS = {
    "train_step": "Put the loss into `compute_loss` or `add_loss`, and the rest into [train]",
    "fit": "Put the loss into `compute_loss` or `add_loss`, and the rest into [train]",
    "test_step": "Compile the model with `metrics=`",
    "predict_step": "Put what it does into `call`",
}
_MARK = 1000


def obstacles(model: Any, traits: ModelProperties, schema: Schema) -> Iterator[str]:
    """Each with its remedy."""
    for method, remedy in _STEPS.items():
        # keras-hub's `fit` only adds a preprocessor, and a model that has one never gets here.
        if overrides(model, method) and not getattr(model, method).__module__.startswith(
            "keras_hub"
        ):
            yield f"Its own `{method}` would never be called. {remedy}."
    if (
        traits.loss == "compiled"
        and _takes_logits(model.loss) is False
        and not traits.head.is_squashed
    ):
        yield (
            f"Its compiled loss takes probabilities, and it gives {traits.head.value}. Set "
            "from_logits=True in the loss."
        )
    if stuck := [a.path for a, b in lora_factors(model) if not (np.any(a) or np.any(b))]:
        yield (
            f"Both LoRA factors are zero in {', '.join(stuck[:3])}, as Keras leaves them after "
            "loading, so they cannot learn. Call enable_lora after loading, or use model.weights."
        )
    if any(variable.overwrite_with_gradient for variable in model.trainable_variables):
        yield "The scales of its float8 layers would be trained. Use another dtype policy."
    if (feature := _scaled_and_looked_up(model, schema)) is not None:
        name = schema.feature_names[feature] if schema.columns else f"feature {feature + 1}"
        flag = f"--embedding-columns {name}, or " * bool(schema.columns)
        yield (
            f"Its Embedding looks up {name}, which was scaled into fractions. Prepare the data "
            f"with {flag}--scale none."
        )


def lora_factors(model: Any) -> list[tuple[Any, Any]]:
    """A and B of each layer that has them. Keras makes B right after A."""
    found = [variable for variable in model.weights if variable.name.startswith("lora_")]
    return list(zip(found[::2], found[1::2], strict=False))


def _takes_logits(loss: Any) -> bool | None:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", "")
    is_named = "crossentropy" in name and "keras" in getattr(loss, "__module__", "keras")
    return getattr(loss, "from_logits", False if is_named else None)


def _scaled_and_looked_up(model: Any, schema: Schema) -> int | None:
    """The first such feature. Each is moved by an amount of its own, which then shows in what an
    Embedding is given."""
    if not (schema.scaling and embeddings(model)):
        return None
    is_scaled = (np.array(schema.scaling.mean) != 0) | (np.array(schema.scaling.std) != 1)
    x = np.ones((2, *schema.input_shape), schema.input_dtype)
    x[1] += is_scaled * (_MARK + np.arange(len(is_scaled)))
    given = list[Any]()

    def noting(call: Callable[..., Any], inputs: Any, *rest: Any, **options: Any) -> Any:
        given.append(ops.convert_to_numpy(inputs))
        return call(ops.zeros_like(inputs), *rest, **options)

    # Another kind of lookup may fail on such values, after the Embeddings have shown theirs.
    with ExitStack() as stack, suppress(Exception), trial_scope(model):
        for layer in embeddings(model):
            stack.enter_context(patch.dict(vars(layer), call=partial(noting, layer.call)))
        model(x)
    moves = [np.ravel(ids[1] - ids[0]) - _MARK for ids in given if ids.shape[:1] == (2,)]
    found = np.intersect1d(np.concatenate([[], *moves]), np.flatnonzero(is_scaled))
    return int(found[0]) if len(found) else None


def can_pad(learner: Learner, is_built_in: bool) -> bool:
    """Statistics would see the padding, and so would any loss that is not a mean over samples, as
    an objective need not be."""
    if learner.has_statistics or learner.objective or learner.traits.loss == "compute_loss":
        return False
    try:
        return is_built_in or _padding_changes_nothing(learner)
    except Exception:
        return False


def _padding_changes_nothing(learner: Learner) -> bool:
    rng, (live, frozen) = stream(0, "padding"), learner.split_weights()
    trainable, state = learner.arrays(live, rng)
    # Shaken, since weights that start at zero would hide what lies before them.
    trainable = [(w + rng.normal(0, 0.05, w.shape)).astype(w.dtype) for w in trainable]
    groups = trainable, state, frozen.arrays
    values = Values(*([ops.convert_to_tensor(array) for array in group] for group in groups))
    x, y = trial_samples(learner.model, learner.schema)

    def loss(rows: list[int], training: bool) -> Any:
        mask = ops.array([1.0, 1.0, 0.0, 0.0]) if len(rows) > 2 else None
        batch = (ops.take(part, ops.array(rows), axis=0) for part in (x, y))
        return float(learner.loss(values, next(batch), next(batch), training, mask)[0])

    # Random layers draw by the batch's shape, so only batches of one shape can be compared.
    unpadded = loss([0, 1], training := not learner.has_seeds)
    same_mean = np.isclose(unpadded, loss([0, 1, 2, 3], training), rtol=1e-5)
    return bool(same_mean and loss([0, 1, 2, 3], True) == loss([0, 1, 0, 0], True))
