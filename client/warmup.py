"""Building a trainer and trying it out, before any user's clock runs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from common.contents import TrainTask
from common.dataset import Samples
from common.environment import sees_gpu
from common.errors import InputError
from common.models import ModelId, build_model, gist
from common.schema import Schema
from common.seeding import stream
from common.weights import Layout, layout, sha256

if TYPE_CHECKING:
    from client.trainer import Trainer


@dataclass(frozen=True)
class WarmTrainer:
    trainer: "Trainer"
    arithmetic: str
    repeatable: bool
    keeps_statistics: bool
    layout: Layout


def warm_up(name: str, schema: Schema) -> WarmTrainer:
    """Take the same step twice. That readies the graphs, shows up a layer with unseeded
    randomness, and gives a digest by which to compare nodes' arithmetic."""
    model = build_model(name, schema, seed=0)
    from client.kernels import speed_up
    from client.trainer import Trainer

    on_cpu = not sees_gpu()
    if on_cpu:
        speed_up(model)
    rng = stream(0, "trial")
    # Values in [0, 1) are valid pixels, features and, rounded down, tokens.
    x = rng.random((8, *schema.input_shape)).astype(schema.input_dtype)
    samples = Samples(x, rng.integers(schema.classes, size=8, dtype=np.int32))
    task = TrainTask(
        model=ModelId(name=name),
        seed=0,
        round=0,
        user="",
        validation=0,
        steps=1,
        batch_size=8,
        lr=0.01,
        mu=0,
        deadline=None,
    )
    try:
        trainer = Trainer(model, schema, inline=on_cpu and name == "softmax")
        weights = model.get_weights()
        first, second = (trainer.train(weights, samples, task)[0] for _ in range(2))
        trainer.score(weights, [samples])
    except Exception as error:
        raise InputError(f"The model {name} cannot train on {schema}: {gist(error)}") from error
    others = trainer.trainable.others
    return WarmTrainer(
        trainer,
        arithmetic=sha256(first)[:16],
        repeatable=sha256(first) == sha256(second),
        keeps_statistics=sha256(others(first)) != sha256(others(weights)),
        layout=layout(weights),
    )
