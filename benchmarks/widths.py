"""The time and bytes of each width against the cost model. usage: python -m benchmarks.widths
DATA"""

import sys

from fedpace.client.engines.registry import keras_engine
from fedpace.client.training import train
from fedpace.common.model.backends import load_backend
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest
from fedpace.runtimes.nodes import open_dataset

STEPS, WIDTHS, BATCH_SIZE = {"cnn": 20, "mlp": 200}, (1, 0.5, 0.25, 0.125), 20


def main(data: str) -> None:
    """Print the best time of three trips, on the first user's samples."""
    load_backend("tensorflow")
    dataset = open_dataset(data)
    samples = dataset.read(dataset.users[0], "train")
    for name, steps in STEPS.items():
        task = TrainRequest.trial(StepSpec(), Padding(rows=BATCH_SIZE))
        task = task.model_copy(update={"steps": steps, "batch_size": BATCH_SIZE})
        for width in WIDTHS:
            engine = keras_engine(name, dataset.schema, EngineId(), None, width)
            weights = engine.trial_weights()
            # The first trip compiles the step.
            times = [train(engine, weights, samples, task)[1].seconds for _ in range(4)][1:]
            cost = engine.structure.cost(width) if engine.structure else 1
            size = sum(array.nbytes for array in weights)
            print(
                f"{name} at {width:g}: {1000 * min(times) / steps:.2f} ms, cost {cost:.3f}, "
                f"{size:,} bytes"
            )


if __name__ == "__main__":
    main(sys.argv[1])
