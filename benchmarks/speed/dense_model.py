"""The FedAvg paper's network of two hidden layers, 784-200-200-62 on FEMNIST."""

import keras
from keras import layers


def build(input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    hidden = [layers.Dense(200, activation="relu") for _ in range(2)]
    return keras.Sequential(
        [keras.Input(input_shape), layers.Flatten(), *hidden, layers.Dense(num_classes)]
    )
