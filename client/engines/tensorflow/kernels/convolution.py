"""Convolution by Fourier transform, as a chain of matrix products.

A 5x5 kernel on a 14x14 map costs a quarter of the direct arithmetic this way. The height is
transformed at half-integer frequencies, of which a real signal needs just half, and each complex
product takes three real ones: (a + ib)(c + id) = (ac - bd) + i((a + b)(c + d) - ac - bd).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

# Outside these limits, the transforms cost more than they save.
MIN_TAPS, MIN_CHANNELS, MAX_PIXELS = 25, 16, 32 * 32


def supports(layer: Any) -> bool:
    """Return whether a layer is a convolution that `convolve` computes faster."""
    return (
        type(layer) is keras.layers.Conv2D
        and (layer.strides, layer.dilation_rate, layer.groups) == ((1, 1), (1, 1), 1)
        and (layer.padding, layer.data_format) == ("same", "channels_last")
        and all(taps % 2 for taps in layer.kernel_size)
        and np.prod(layer.kernel_size) >= MIN_TAPS
        and min(layer.kernel.shape[2:]) >= MIN_CHANNELS
    )


def convolve(direct: Callable[[Any, Any], Any], x: Any, kernel: Any) -> Any:
    """Convolve by Fourier transform, or by `direct` if the image is large or of unknown size."""
    _, height, width, _ = x.shape
    if not (height and width) or height * width > MAX_PIXELS:
        return direct(x, kernel)
    return SpectralConvolution((height, width), kernel.shape[:2])(x, tf.convert_to_tensor(kernel))


class Transform(NamedTuple):
    """A 2-D transform as two real matrices: one for the height, and one for the width."""

    height: Any
    width: Any


class SpectralConvolution:
    """A convolution with stride 1 and "same" padding, for a kernel with odd sides."""

    def __init__(self, image: tuple[int, int], kernel: tuple[int, int]) -> None:
        # Long enough that the circular wrap-around meets only zeros.
        rows, columns = (size + taps // 2 for size, taps in zip(image, kernel, strict=True))
        self._down = (np.arange(-(-rows // 2)) + 0.5) / (rows + rows % 2)
        self._across = np.arange(columns) / columns
        pixels = [np.arange(size) for size in image]
        self._image = self._forward(*pixels)
        self._kernel = self._forward(*(taps // 2 - np.arange(taps) for taps in kernel))
        self._inverse = self._backward(*pixels)

    def __call__(self, x: Any, kernel: Any) -> Any:
        """Convolve a batch of images with a kernel."""
        _, height, width, _ = x.shape
        spectrum = _apply(self._image, tf.transpose(x, (1, 2, 0, 3)))
        products = tf.matmul(spectrum, _apply(self._kernel, kernel))
        y = tf.reshape(products, (len(self._down), 3 * len(self._across), -1))
        y = tf.reshape(_matmul(self._inverse.width, y), (2 * len(self._down), -1))
        y = tf.reshape(_matmul(self._inverse.height, y), (height, width, -1, kernel.shape[-1]))
        return tf.transpose(y, (2, 0, 1, 3))

    def _forward(self, rows: Any, columns: Any) -> Transform:
        down, across = _waves(self._down, rows), _waves(self._across, columns)
        real = np.hstack([across.real, -across.imag])
        imaginary = np.hstack([across.imag, across.real])
        return Transform(_interleave(down), np.vstack([real, imaginary, real + imaginary]))

    def _backward(self, rows: Any, columns: Any) -> Transform:
        down, across = _waves(self._down, rows), _waves(self._across, columns).conj().T
        across = np.hstack([(1 - 1j) * across, (-1 - 1j) * across, 1j * across]) / len(self._across)
        return Transform(_interleave(down).T / len(down), np.vstack([across.real, across.imag]))


def _waves(frequencies: Any, positions: Any) -> Any:
    return np.exp(-2j * np.pi * np.outer(frequencies, positions))


def _interleave(waves: Any) -> Any:
    return np.stack([waves.real, waves.imag], axis=1).reshape(-1, waves.shape[1])


def _matmul(matrix: Any, x: Any) -> Any:
    return tf.matmul(tf.constant(matrix, tf.float32), x)


def _apply(transform: Transform, x: Any) -> Any:
    """Transform (height, width, n, channels) into (products, n, channels)."""
    height, width, _, channels = x.shape
    frequencies = len(transform.height) // 2
    x = _matmul(transform.height, tf.reshape(x, (height, -1)))
    x = _matmul(transform.width, tf.reshape(x, (frequencies, 2 * width, -1)))
    return tf.reshape(x, (frequencies * len(transform.width), -1, channels))
