"""The built-in models. Each takes a dataset's schema and gives logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

from common.schema import Schema


def _sequential(schema: Schema, *layers: Any) -> Any:
    import keras

    inputs = keras.Input(schema.input_shape, dtype=schema.input_dtype)
    return keras.Sequential([inputs, *layers, keras.layers.Dense(schema.classes)])


def softmax(schema: Schema) -> Any:
    from keras import layers

    return _sequential(schema, *([layers.Flatten()] if len(schema.input_shape) > 1 else []))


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


class Architecture(NamedTuple):
    kinds: tuple[str, ...]
    """The kinds of data that it can take."""
    build: Callable[[Schema], Any]


# Keras is imported inside the builders, so that a config is checked without loading it.
ARCHITECTURES = {
    "softmax": Architecture(("image", "vector"), softmax),
    "cnn": Architecture(("image",), lambda schema: _two_convolutions(schema, 512)),
    "leaf-cnn": Architecture(("image",), lambda schema: _two_convolutions(schema, 2048)),
}
