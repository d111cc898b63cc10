"""The time of a step of DP-SGD against a plain one. usage: python -m benchmarks.dp_sgd DATA"""

import sys
from statistics import median

from fedpace.client.data import training_samples
from fedpace.client.engines.registry import keras_engine
from fedpace.client.training import train
from fedpace.common.model.backends import load_backend
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import DpSgd, TrainRequest
from fedpace.runtimes.nodes import open_dataset

CASES = ("mlp", 20, 300), ("mlp", 64, 300), ("cnn", 20, 10)
REPEATS = 7


def main(data: str) -> None:
    """Print the median time of both kinds of step, on the first user's samples."""
    load_backend("tensorflow")
    dataset = open_dataset(data)
    for name, batch_size, steps in CASES:
        engine = keras_engine(name, dataset.schema, EngineId())
        plain = TrainRequest.trial(StepSpec(), Padding(rows=batch_size))
        plain = plain.model_copy(update={"steps": steps, "batch_size": batch_size})
        private = plain.model_copy(update={"dp_sgd": DpSgd(clip=1, noise_multiplier=1)})
        start = engine, engine.trial_weights(), training_samples(dataset, plain, dataset.users[0])
        times = [
            [train(*start, task)[1].seconds for task in (plain, private)] for _ in range(REPEATS)
        ]
        before, after = (1000 * median(column) / steps for column in zip(*times, strict=True))
        print(
            f"{name}, batch {batch_size}: {before:.2f} ms and {after:.2f} ms, {after / before:.1f}x"
        )


if __name__ == "__main__":
    main(sys.argv[1])
