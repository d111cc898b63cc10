"""Checks on a built model: features that a run cannot support, its objective, and padding."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import keras
import numpy as np
from keras import ops

from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.model.learning import wiring
from fedpace.common.model.learning.heads import Head
from fedpace.common.model.learning.learner import Learner, Minibatch, ObjectiveInputs, Values
from fedpace.common.model.learning.probing import embeddings, intercept_calls, synthetic_samples
from fedpace.common.model.learning.properties import overrides
from fedpace.common.model.text import WORD_BUCKETS
from fedpace.common.model.weights import Vector
from fedpace.common.objective import Batch
from fedpace.common.seeding import stream

# The methods that a run never calls, with what to do instead.
_UNCALLED_METHODS = {
    "train_step": "Put the loss into `compute_loss` or `add_loss`, and the rest into [train]",
    "fit": "Put the loss into `compute_loss` or `add_loss`, and the rest into [train]",
    "test_step": "Compile the model with `metrics=`",
    "predict_step": "Put what it does into `call`",
}
_OFFSET = 1000


def unsupported_features(learner: Learner) -> Iterator[str]:
    """Yield a problem and its remedy for each feature of a model that a run cannot support."""
    model, schema = learner.model, learner.schema
    if getattr(model, "preprocessor", None) is not None:
        yield (
            "It has a preprocessor, which only its own `fit` would apply. Build it with "
            "preprocessor=None, and put the preprocessing in front as layers."
        )
    for name, remedy in _UNCALLED_METHODS.items():
        # keras-hub's `fit` only adds the preprocessor.
        if overrides(model, name) and not getattr(model, name).__module__.startswith("keras_hub"):
            yield f"Its custom `{name}` would never be called. {remedy}."
    for loss, head in _compiled_losses(learner):
        if head is Head.VALUE and schema.targets and _takes_logits(loss) is not None:
            yield "It has a cross-entropy for a number. Name each output after its label."
        elif _takes_logits(loss) is False and not head.gives_probabilities:
            yield (
                f"Its compiled loss takes probabilities, and it gives {head.value}. Set "
                "from_logits=True in the loss."
            )
    if stuck := [a.path for a, b in lora_factors(model) if not (np.any(a) or np.any(b))]:
        yield (
            f"Both LoRA factors are zero in {', '.join(stuck[:3])}, as Keras leaves them after "
            "loading, so they cannot learn. Call enable_lora after loading, or use model.weights."
        )
    if any(variable.overwrite_with_gradient for variable in model.trainable_variables):
        yield "The scales of its float8 layers would be trained. Use another dtype policy."
    rows = [layer.input_dim for layer in embeddings(model)]
    if (
        schema.text_columns
        and rows
        and max(rows) < (size := min(WORD_BUCKETS, max(schema.id_ranges)))
    ):
        yield f"A text's words come as ids below {size:,}. Give its Embedding that many rows."
    if (feature := _scaled_embedding_input(model, schema)) is not None:
        name = schema.feature_names[feature] if schema.columns else f"feature {feature + 1}"
        flag = f"--embedding-columns {name}, or " * bool(schema.columns)
        yield (
            f"Its Embedding looks up {name}, which was scaled into fractions. Prepare the data "
            f"with {flag}--scale none."
        )


def lora_factors(model: Any) -> list[tuple[Any, Any]]:
    """Return the LoRA factors A and B of each layer. Keras creates B right after A."""
    factors = [variable for variable in model.weights if variable.name.startswith("lora_")]
    return list(zip(factors[::2], factors[1::2], strict=False))


def _compiled_losses(learner: Learner) -> Iterator[tuple[Any, Head]]:
    """Yield the compiled loss of each output, with that output's head."""
    model, schema, head = learner.model, learner.schema, learner.properties.head
    if learner.properties.loss != "compiled":
        return
    if isinstance(head, Head):
        yield from ((each.loss, head) for each in model._compile_loss._flat_losses)
        return
    outputs = wiring.call(model, schema, synthetic_samples(model, schema)[0])
    paths, heads = [path for path, _ in keras.tree.flatten_with_path(outputs)], list(head.heads)
    if paths[1:]:
        starts = [span.start for span in wiring.label_spans(model, schema, outputs)]
        heads = [head.heads[sorted(starts).index(start)] for start in starts]
    for each in model._compile_loss._flat_losses:
        for path, own in zip(paths, heads, strict=False):
            if path[: len(each.path)] == tuple(each.path):
                yield each.loss, own


def _takes_logits(loss: Any) -> bool | None:
    function = getattr(loss, "fn", loss)
    name, module = (getattr(function, key, "") for key in ("__name__", "__module__"))
    if not ("crossentropy" in name and module.startswith("keras")):
        return getattr(loss, "from_logits", None)
    return bool(getattr(loss, "_fn_kwargs", {}).get("from_logits"))


def _scaled_embedding_input(model: Any, schema: Schema) -> int | None:
    """Find the first scaled feature that an Embedding looks up. Each scaled feature is shifted by
    a different offset, which then shows in the Embedding's input."""
    if not (schema.scaling and embeddings(model)):
        return None
    is_scaled = (np.array(schema.scaling.mean) != 0) | (np.array(schema.scaling.std) != 1)
    x = np.ones((2, *schema.input_shape), schema.input_dtype)
    x[1] += is_scaled * (_OFFSET + np.arange(len(is_scaled)))
    lookups = list[Any]()

    def record(_: Any, call: Callable[..., Any], inputs: Any, *args: Any, **options: Any) -> Any:
        lookups.append(ops.convert_to_numpy(inputs))
        return call(ops.zeros_like(inputs), *args, **options)

    # Another kind of lookup may fail on such values, after the Embeddings have been recorded.
    with suppress(Exception), intercept_calls(model, embeddings(model), record):
        wiring.call(model, schema, x)
    shifts = [np.ravel(ids[1] - ids[0]) - _OFFSET for ids in lookups if ids.shape[:1] == (2,)]
    features = np.intersect1d(np.concatenate([[], *shifts]), np.flatnonzero(is_scaled))
    return int(features[0]) if len(features) else None


def validate_objective(learner: Learner) -> None:
    """Run the learner's objective on synthetic samples, and raise InputError if it is faulty."""
    assert learner.objective
    x, y = synthetic_samples(learner.network, learner.schema)
    wants_previous = learner.objective.instance.wants_previous

    def batches(prepared: dict[str, Vector]) -> list[Batch]:
        models = _initial_and_perturbed(learner, "objective")
        tensors = {key: ops.convert_to_tensor(value) for key, value in prepared.items()}
        previous = models[1][:2] if wants_previous else None
        inputs = ObjectiveInputs(models[0].trainable, models[0].state, tensors, previous)
        return [learner.objective_batch(each, Minibatch(x, y), True, inputs)[0] for each in models]

    learner.objective.validate(Samples(ops.convert_to_numpy(x), ops.convert_to_numpy(y)), batches)


def can_pad(learner: Learner, is_built_in: bool) -> bool:
    """Return whether padding a batch with masked rows leaves the model's loss unchanged."""
    # Statistics would include the padding, and so would a loss that is not a mean over samples.
    if learner.has_statistics or learner.objective or learner.properties.loss == "compute_loss":
        return False
    try:
        return is_built_in or _padding_changes_nothing(learner)
    except Exception:
        return False


def _padding_changes_nothing(learner: Learner) -> bool:
    # Perturbed, since weights that start at zero would hide the layers before them.
    _, values = _initial_and_perturbed(learner, "padding")
    samples = synthetic_samples(learner.network, learner.schema)

    def loss(rows: list[int], training: bool) -> Any:
        mask = ops.array([1.0, 1.0, 0.0, 0.0]) if len(rows) > 2 else None
        x, y = (ops.take(part, ops.array(rows), axis=0) for part in samples)
        return float(learner.loss(values, Minibatch(x, y, mask=mask), training)[0])

    # Random layers draw by the batch's shape, so only batches of one shape can be compared.
    training = not learner.has_seeds
    same_mean = np.isclose(loss([0, 1], training), loss([0, 1, 2, 3], training), rtol=1e-5)
    return bool(same_mean and loss([0, 1, 2, 3], True) == loss([0, 1, 0, 0], True))


def _initial_and_perturbed(learner: Learner, purpose: str) -> list[Values]:
    """Return the model's values, and the same with noise added to the trainable ones."""
    rng, (weights, frozen) = stream(0, purpose), learner.split_weights()
    initial, state = learner.from_weights(weights, rng)
    perturbed = [(w + rng.normal(0, 0.05, w.shape)).astype(w.dtype) for w in initial]
    rest = [list(map(ops.convert_to_tensor, group)) for group in (state, frozen.arrays)]
    return [Values(list(map(ops.convert_to_tensor, each)), *rest) for each in (initial, perturbed)]
