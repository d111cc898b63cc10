"""fedpace's models in PyTorch, with the same layers and the same kind of initial weights."""

import math
from typing import Any

import torch
from pfl.metrics import Weighted
from torch import Tensor, nn


class Classifier(nn.Sequential):
    """With the two methods that pfl asks for."""

    steps = 0

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        # Past Module's own __setattr__, which is slow enough to show in a small step.
        self.__dict__["steps"] = self.steps + 1
        return nn.functional.cross_entropy(self(x), y)

    @torch.no_grad()
    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Weighted]:
        self.eval()
        return {"accuracy": Weighted((self(x).argmax(1) == y).sum().item(), len(y))}


class Permute(nn.Module):
    """Only a view: channels stay last in memory, which oneDNN's convolutions prefer."""

    def __init__(self, *axes: int) -> None:
        super().__init__()
        self._axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self._axes)


class Tenth(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 0.1 * x


class TwoLstms(nn.Module):
    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, units, num_layers=2, batch_first=True)
        for (kernel, recurrent, bias, second_bias), variance in zip(
            self.lstm.all_weights, (2 / inputs, 8 / units), strict=True
        ):
            nn.init.normal_(kernel, std=math.sqrt(variance))
            nn.init.orthogonal_(recurrent)
            # Keras has one bias, and starts with the forget gate open.
            nn.init.ones_(nn.init.zeros_(bias)[units : 2 * units])
            nn.init.zeros_(second_bias).requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0][:, -1]


def build(name: str, schema: dict[str, Any]) -> Classifier:
    layers, features = BODIES[name](schema)
    model = Classifier(*layers, nn.Linear(features, schema["classes"]))
    for layer in model:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model.to(memory_format=torch.channels_last)


def _softmax(schema: dict[str, Any]) -> tuple[list[nn.Module], int]:
    return [nn.Flatten()], math.prod(schema["shape"])


def _dense(schema: dict[str, Any]) -> tuple[list[nn.Module], int]:
    first, second = nn.Linear(math.prod(schema["shape"]), 200), nn.Linear(200, 200)
    return [nn.Flatten(), first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True)], 200


def _cnn(schema: dict[str, Any]) -> tuple[list[nn.Module], int]:
    layers = _convolutions(schema, 5, [32, 64], normalised=False)
    return [*layers, nn.Linear(64 * _pixels(schema, 4), 512), nn.ReLU(inplace=True)], 512


def _celeba_cnn(schema: dict[str, Any]) -> tuple[list[nn.Module], int]:
    return [*_convolutions(schema, 3, [32] * 4, normalised=True), Tenth()], 32 * _pixels(schema, 16)


def _char_lstm(schema: dict[str, Any]) -> tuple[list[nn.Module], int]:
    return [nn.Embedding(len(schema["vocabulary"]), 8), TwoLstms(8, 256)], 256


def _convolutions(
    schema: dict[str, Any], size: int, widths: list[int], normalised: bool
) -> list[nn.Module]:
    channels = math.prod(schema["shape"][2:])
    layers: list[nn.Module] = [Permute(0, 3, 1, 2)]
    for width in widths:
        layers.append(nn.Conv2d(channels, width, size, padding=size // 2))
        layers += [nn.BatchNorm2d(width, eps=1e-3, momentum=0.5)] if normalised else []
        # ReLU after pooling gives the same values for a quarter of the work.
        layers += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU(inplace=True)]
        channels = width
    return [*layers, Permute(0, 2, 3, 1), nn.Flatten()]


def _pixels(schema: dict[str, Any], shrink: int) -> int:
    return math.prod(math.ceil(side / shrink) for side in schema["shape"][:2])


BODIES = {
    "softmax": _softmax,
    "dense": _dense,
    "cnn": _cnn,
    "celeba-cnn": _celeba_cnn,
    "char-lstm": _char_lstm,
}
