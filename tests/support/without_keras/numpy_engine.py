"""A linear model as an `Engine` and a `GlobalModel`, for tests that are not about Keras."""

import math

import numpy as np

from fedpace.client.engines.base import Sums
from fedpace.common.config import Config
from fedpace.common.errors import InputError
from fedpace.common.model.global_model import BuildOptions
from fedpace.common.model.partition import Frozen, Layer
from fedpace.common.model.weights import Trainable
from fedpace.common.protocol.messages import EngineId
from fedpace.common.seeding import stream


class NumpyModel:
    frozen, has_custom_loss, metrics, warnings = Frozen(), False, [], []
    outputs, file_name = "logits", "model.keras"
    objective, optimizer, needs_large_batches = None, None, False
    has_convolutions_or_attention = False
    layers = Layer("kernel", [0]), Layer("bias", [1])

    def __init__(self, blueprint):
        schema, self._seed = blueprint.schema, blueprint.config.seed
        self._shape = math.prod(schema.shape), schema.classes
        self.trainable = Trainable({0: self._shape, 1: self._shape[1:]}, 2)

    @property
    def structure(self):
        raise InputError("A linear model has no hidden layer to narrow.")

    def initial_weights(self):
        kernel = stream(self._seed, "model").uniform(-0.5, 0.5, self._shape)
        return [kernel.astype(np.float32), np.zeros(self._shape[1], np.float32)]

    def save(self, weights, path, width=1):
        with path.open("wb") as file:
            np.savez(file, *weights)


class NumpyEngine:
    id, platform, on_gpu = EngineId(name="numpy"), "NumPy", False
    frozen_sha256, needs_large_batches, structure, encoder = None, False, None, None

    def __init__(self, name, schema, wanted, objective=None, width=1, options=None):
        model = NumpyModel(BuildOptions(name, schema, Config(), wanted))
        self.trainable, self.trial_weights = model.trainable, model.initial_weights

    def prepare(self, step_spec, padding):
        pass

    def begin(self, weights, samples, task, correction, anchor=None, previous=None):
        return _LocalTrainer(self.trainable, weights, samples, task, correction, anchor or weights)

    def begin_private(self, weights, samples, task, correction, noise):
        return _LocalTrainer(self.trainable, weights, samples, task, correction, weights, noise)

    def score(self, weights, users):
        scores = []
        for x, y in users:
            losses, guesses, _ = _forward(weights, x, y)
            hits = int((guesses == y).sum())
            scores.append(Sums(hits, losses.sum(dtype=float), np.zeros(0)))
        return scores

    def outputs(self, weights, x):
        return x.reshape(len(x), -1) @ weights[0] + weights[1]

    def gradient(self, weights, samples, anchor=None):
        return _forward(weights, *samples)[2]


class _LocalTrainer:
    def __init__(self, trainable, weights, samples, task, correction, anchor, noise=None):
        self._split, self._samples, self._task = trainable.split, samples, task
        self._correction = 0 if correction is None else correction
        self._now, self._start = trainable.vector(weights), trainable.vector(anchor)
        self._velocity, self._loss_sum, self._noise = 0, 0.0, noise

    @np.errstate(all="ignore")
    def step(self, indices, sizes):
        task = self._task
        for rows in np.split(indices, sizes.cumsum()[:-1]):
            losses, _, gradient = _forward(self.weights(), *(part[rows] for part in self._samples))
            gradient = self._private_gradient(rows) if task.dp_sgd else gradient
            if task.clip:
                gradient *= task.clip / max(task.clip, np.linalg.norm(gradient))
            pulls = task.weight_decay * self._now + task.mu * (self._now - self._start)
            self._velocity = task.momentum * self._velocity + gradient + pulls + self._correction
            self._now = self._now - task.lr * self._velocity
            self._loss_sum += float(losses.sum())
        return self._loss_sum

    def _private_gradient(self, rows):
        terms, total = self._task.dp_sgd, np.empty_like(self._now)
        self._noise.fill_normal(total)
        total *= terms.clip * terms.noise_multiplier
        for row in rows:
            gradient = _forward(self.weights(), *(part[[row]] for part in self._samples))[2]
            total += gradient * min(1, terms.clip / max(1e-30, np.linalg.norm(gradient)))
        return total / self._task.batch_size

    def weights(self):
        return self._split(self._now)


@np.errstate(all="ignore")
def _forward(weights, x, y, factors=1):
    """Each sample's loss and likeliest class, and the gradient of the mean loss."""
    kernel, bias = weights
    x = x.reshape(len(y), len(kernel))
    logits = x @ kernel + bias
    if y.dtype.kind == "f":
        gaps = logits - y[:, None]
        errors = 2 * gaps / max(1, len(y)) * np.float32(factors).reshape(-1, 1)
        return gaps[:, 0] ** 2, np.nan, np.concatenate([(x.T @ errors).ravel(), errors.sum(axis=0)])
    logits -= logits.max(axis=1, keepdims=True)
    logs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    errors = (np.exp(logs) - np.eye(len(bias), dtype=np.float32)[y]) / max(1, len(y))
    errors *= np.float32(factors).reshape(-1, 1)
    gradient = np.concatenate([(x.T @ errors).ravel(), errors.sum(axis=0)])
    return -logs[np.arange(len(y)), y], logs.argmax(axis=1), gradient
