"""One head of 16 KB on FEMNIST, on a frozen backbone of 0.2 MB and on one of 103 MB."""

import keras
from keras import layers


def small(input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    return _on_frozen([64], input_shape, num_classes)


def large(input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    return _on_frozen([5000, 4300, 64], input_shape, num_classes)


def _on_frozen(widths: list[int], input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    backbone = [layers.Dense(width, activation="relu", trainable=False) for width in widths]
    return keras.Sequential(
        [keras.Input(input_shape), layers.Flatten(), *backbone, layers.Dense(num_classes)]
    )
