"""A model of 1.02 MB on FEMNIST, for timing what carries the messages."""

import keras
from keras import layers


def build(input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    hidden = layers.Dense(300, activation="relu")
    return keras.Sequential(
        [keras.Input(input_shape), layers.Flatten(), hidden, layers.Dense(num_classes)]
    )
