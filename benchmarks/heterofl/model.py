"""The MNIST model of HeteroFL, and its way of mixing widths."""

import fedpace


def build(input_shape, num_classes):
    """Build four convolutions with BatchNorm. The paper's scaler is left out, as BatchNorm undoes
    it."""
    import keras
    from keras import layers

    # PyTorch's default, on which the paper's learning rate depends.
    uniform = {"scale": 1 / 3, "distribution": "uniform"}
    blocks = [layers.Rescaling(1 / 0.3081, -0.1307 / 0.3081)]
    for filters in (64, 128, 256, 512):
        initializer = keras.initializers.VarianceScaling(**uniform)
        blocks += [layers.Conv2D(filters, 3, padding="same", kernel_initializer=initializer)]
        blocks += [layers.BatchNormalization(epsilon=1e-5, momentum=0.9), layers.ReLU()]
        blocks += [layers.MaxPool2D() if filters < 512 else layers.GlobalAveragePooling2D()]
    last = layers.Dense(
        num_classes, kernel_initializer=keras.initializers.VarianceScaling(**uniform)
    )
    return keras.Sequential([keras.Input(input_shape), *blocks, last])


class Mix(fedpace.Planner):
    """Draws each trip's width afresh."""

    def width(self, trip):
        return trip.rng.choice(self.widths)
