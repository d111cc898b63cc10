"""The built-in models. Each takes a dataset's schema and outputs logits."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fedpace.common.data.schema import Schema

# Higher ids share an embedding's rows.
MAX_IDS, ID_WIDTH = 2**17, 16
# For the usual rate, a text's words make a vector of about this length, and the features beside it
# one of at least that. Squared error has no bound on its gradient, and needs a shorter vector.
WORDS_NORM, OTHERS_NORM, REGRESSION_NORM = 12, 8, 2
# With more classes than this, words share a narrower embedding.
MOST_DIRECT_CLASSES, WORD_WIDTH = 256, 64


def _sequential(schema: Schema, *layers: Any) -> Any:
    import keras

    inputs = keras.Input(schema.input_shape, dtype=schema.input_dtype)
    if schema.text_columns:
        return _on_words(schema, inputs, layers)
    if not schema.id_ranges:
        return keras.Sequential([inputs, *layers, keras.layers.Dense(schema.classes)])
    values = with_ids_embedded(schema.id_ranges, inputs)
    for layer in (*layers, keras.layers.Dense(schema.classes)):
        values = layer(values)
    return keras.Model(inputs, values)


def _on_words(schema: Schema, inputs: Any, hidden: Sequence[Any]) -> Any:
    """Build a model of each text's bag of words and the other features. Without hidden layers it is
    linear, with a weight for each word and class."""
    import keras
    from keras import layers, ops

    is_linear, bags = not hidden and schema.classes <= MOST_DIRECT_CLASSES, []
    for span in (span for column, span in schema.spans if column.is_text):
        ids = ops.cast(inputs[:, span], "int32")
        shape = (schema.classes, "zeros") if is_linear else (WORD_WIDTH,)
        vectors = layers.Embedding(schema.id_ranges[span.start], *shape)(ids)
        is_word = ops.cast(ids > 0, "float32")
        weights = (
            text_norm(schema, WORDS_NORM)
            * is_word
            / ops.sqrt(ops.maximum(ops.sum(is_word, 1, True), 1.0))
        )
        bags.append(ops.sum(vectors * ops.expand_dims(weights, -1), axis=1))
    others = [i for c, span in schema.spans if not c.is_text for i in range(span.start, span.stop)]
    ranges = [schema.id_ranges[index] for index in others]
    # With no other feature, the last layer only adds its bias.
    values = (
        beside_text(schema, with_ids_embedded(ranges, ops.take(inputs, others, axis=1)))
        if others
        else inputs[:, :1] * 0
    )
    values = values if is_linear else ops.concatenate([*bags, values], axis=1)
    for layer in hidden:
        values = layer(values)
    values = layers.Dense(
        schema.classes, kernel_initializer="zeros" if is_linear else "glorot_uniform"
    )(values)
    values = at_one_labels_rate(schema, sum(bags, values)) if is_linear else values
    return keras.Model(inputs, with_stable_numbers(schema, values, WORDS_NORM))


def text_norm(schema: Schema, usual: float) -> float:
    """Return the length of the vector that stands for one text, or for an image."""
    if schema.task != "regression":
        return usual
    return REGRESSION_NORM / math.sqrt(max(1, len(schema.text_columns)))


def with_stable_numbers(schema: Schema, outputs: Any, norm: float) -> Any:
    """Scale a multitask's numbers as if the vectors of that length, which suit its classes, had the
    shorter one of regression."""
    from keras import layers

    if not schema.targets or schema.is_one_hot.all():
        return outputs
    factor = REGRESSION_NORM / math.sqrt(max(1, len(schema.text_columns))) / norm
    return layers.Rescaling([1.0 if each else factor for each in schema.is_one_hot])(outputs)


def beside_text(schema: Schema, features: Any) -> Any:
    """Scale the features beside a text, which would otherwise learn far more slowly than it."""
    factor = OTHERS_NORM / math.sqrt(features.shape[1])
    return features * factor if factor > 1 and schema.task != "regression" else features


def at_one_labels_rate(schema: Schema, outputs: Any) -> Any:
    """Scale a linear model's outputs so that each of several labels learns as fast as it would
    alone, although the loss is their mean."""
    from keras import layers

    labels = len(schema.targets) or schema.classes
    return layers.Rescaling(labels**0.5)(outputs) if schema.has_several_labels else outputs


def with_ids_embedded(id_ranges: Sequence[int], inputs: Any) -> Any:
    """Replace id columns by embeddings. Each column has its own, and tokens share one."""
    from keras import initializers, layers, ops

    ids = [column for column, size in enumerate(id_ranges) if size]
    numbers = [column for column, size in enumerate(id_ranges) if not size]
    are_tokens = not numbers and len(set(id_ranges)) == 1 and len(ids) > 2
    parts = [ops.take(inputs, numbers, axis=1)] if numbers else []
    for columns in [ids] if are_tokens else [[column] for column in ids]:
        # The last row is for ids that the data did not have.
        size = id_ranges[columns[0]]
        values = ops.cast(ops.clip(ops.take(inputs, columns, axis=1), 0, size), "int32")
        initializer = initializers.RandomNormal(stddev=len(columns) ** -0.5)
        embedding = layers.Embedding(min(size + 1, MAX_IDS), ID_WIDTH, initializer)
        parts.append(layers.Flatten()(embedding(ops.mod(values, MAX_IDS))))
    return ops.concatenate(parts, axis=1) if parts[1:] else parts[0]


def softmax(schema: Schema) -> Any:
    """Build a linear model: softmax regression, or linear regression for a numeric label."""
    from keras import layers

    if schema.has_several_labels and not schema.text_columns:
        import keras

        inputs = keras.Input(schema.input_shape, dtype=schema.input_dtype)
        values = with_ids_embedded(schema.id_ranges, inputs) if schema.id_ranges else inputs
        outputs = layers.Dense(schema.classes, kernel_initializer="zeros")(layers.Flatten()(values))
        return keras.Model(inputs, at_one_labels_rate(schema, outputs))
    return _sequential(schema, *([layers.Flatten()] if len(schema.input_shape) > 1 else []))


def mlp(schema: Schema) -> Any:
    """Build the two-hidden-layer network (2NN) of McMahan et al. 2017."""
    from keras import layers

    hidden = [layers.Dense(200, activation="relu") for _ in range(2)]
    return _sequential(schema, layers.Flatten(), *hidden)


def _two_convolutions(schema: Schema, hidden: int) -> Any:
    from keras import layers

    return _sequential(
        schema,
        layers.Conv2D(32, 5, padding="same", activation="relu"),
        layers.MaxPool2D(padding="same"),
        layers.Conv2D(64, 5, padding="same", activation="relu"),
        layers.MaxPool2D(padding="same"),
        layers.Flatten(),
        layers.Dense(hidden, activation="relu"),
    )


def dropout_cnn(schema: Schema) -> Any:
    """Build the EMNIST model of Reddi et al. 2021."""
    import keras
    from keras import layers

    glorot = {"kernel_initializer": "glorot_normal"}
    return keras.Sequential(
        [
            keras.Input(schema.input_shape, dtype=schema.input_dtype),
            layers.Conv2D(32, 3, activation="relu", **glorot),
            layers.Conv2D(64, 3, activation="relu", **glorot),
            layers.MaxPool2D(),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(128, activation="relu", **glorot),
            layers.Dropout(0.5),
            layers.Dense(schema.classes, **glorot),
        ]
    )


def celeba_cnn(schema: Schema) -> Any:
    """Build LEAF's model for CelebA."""
    from keras import layers

    blocks = []
    for _ in range(4):
        blocks += [
            layers.Conv2D(32, 3, padding="same"),
            # At Keras's 0.99, a user's few steps leave the statistics near where they started.
            layers.BatchNormalization(momentum=0.5),
            layers.MaxPool2D(padding="same"),
            layers.ReLU(),
        ]
    # Unscaled, the 1,152 positive features make SGD oscillate at ordinary learning rates.
    return _sequential(schema, *blocks, layers.Flatten(), layers.Rescaling(0.1))


def char_lstm(schema: Schema) -> Any:
    """Build LEAF's model for Shakespeare."""
    from keras import initializers, layers

    # Keras's default initialisers give so weak a signal that the model long predicts only spaces.
    return _sequential(
        schema,
        layers.Embedding(len(schema.vocabulary), 8, initializers.RandomNormal(stddev=1)),
        layers.LSTM(256, kernel_initializer="he_normal", return_sequences=True),
        layers.LSTM(256, kernel_initializer=initializers.VarianceScaling(8)),
    )


def bag_of_words(schema: Schema) -> Any:
    """Build a linear model of free text's words, or for LEAF's tokens max-pool their embeddings."""
    from keras import layers

    if schema.text_columns:
        return _sequential(schema)
    embedding = layers.Embedding(len(schema.vocabulary), 32)
    return _sequential(schema, embedding, layers.GlobalMaxPool1D())


def unet(schema: Schema) -> Any:
    """Build a small U-Net (Ronneberger et al. 2015) over a sequence, an image or a volume."""
    import keras
    from keras import initializers, layers, ops

    rank = len(schema.label_shape)
    convolve, enlarge, pool = (
        getattr(layers, name.format(rank)) for name in ("Conv{}D", "Conv{}DTranspose", "MaxPool{}D")
    )
    values = inputs = keras.Input(schema.input_shape)
    if size := max(schema.id_ranges, default=0):
        ids = ops.mod(ops.cast(ops.clip(inputs, 0, size), "int32"), MAX_IDS)
        values = layers.Embedding(
            min(size + 1, MAX_IDS), ID_WIDTH, initializers.RandomNormal(stddev=1)
        )(ids)
    elif len(schema.input_shape) == rank:
        values = ops.expand_dims(inputs, -1)

    def block(filters: int, values: Any) -> Any:
        values = convolve(filters, 3, padding="same", use_bias=False)(values)
        # Unlike BatchNorm, it keeps no statistics that would differ between users.
        return layers.ReLU()(layers.GroupNormalization(4)(values))

    skipped = []
    for filters in (16, 32):
        skipped.append(block(filters, values))
        values = pool(2, padding="same")(skipped[-1])
    values = block(64, values)
    for skip in reversed(skipped):
        values = enlarge(skip.shape[-1], 2, strides=2)(values)
        values = values[(slice(None), *map(slice, skip.shape[1:-1]))]
        values = block(skip.shape[-1], ops.concatenate([values, skip], axis=-1))
    return keras.Model(inputs, convolve(schema.classes, 1)(values))


class Architecture(NamedTuple):
    """A built-in model: the kinds of data that it accepts, and the function that builds it."""

    kinds: tuple[str, ...]
    build: Callable[[Schema], Any]


# Keras is imported inside the builders, so that a config is checked without loading it.
ARCHITECTURES = {
    "softmax": Architecture(("image", "vector", "sequence", "array", "free text"), softmax),
    "mlp": Architecture(("image", "vector", "sequence", "array", "free text"), mlp),
    "cnn": Architecture(("image",), lambda schema: _two_convolutions(schema, 512)),
    "leaf-cnn": Architecture(("image",), lambda schema: _two_convolutions(schema, 2048)),
    "dropout-cnn": Architecture(("image",), dropout_cnn),
    "celeba-cnn": Architecture(("image",), celeba_cnn),
    "char-lstm": Architecture(("text",), char_lstm),
    "bag-of-words": Architecture(("text", "free text"), bag_of_words),
    "unet": Architecture(("masks",), unet),
}
