"""FLamby's logistic regression, with the initial weights of PyTorch's linear layer."""

import keras


def build(input_shape, num_classes):
    limit = input_shape[0] ** -0.5
    kernel, bias = (keras.initializers.RandomUniform(-limit, limit) for _ in range(2))
    layer = keras.layers.Dense(1, "sigmoid", kernel_initializer=kernel, bias_initializer=bias)
    model = keras.Sequential([keras.Input(input_shape), layer])
    model.compile(optimizer=None, loss="binary_crossentropy")
    return model
