"""The limit: a model's direct arithmetic, at one core's SGEMM rate times the cores."""

import math
import sys
from typing import Any

from benchmarks.speed.processes import ProcessTree
from benchmarks.speed.results import Measurement
from benchmarks.speed.trial import Trial
from fedpace.common.data.schema import Schema
from fedpace.common.environment import cores
from fedpace.common.protocol.training import examples_seen

SGEMM = """
import timeit, numpy as np
a, b, c = np.random.default_rng(0).random((3, 1536, 1536), np.float32)
print(2 * len(a) ** 3 / min(timeit.repeat(lambda: np.matmul(a, b, out=c), number=1, repeat=6)))
"""
CARD = """
import timeit, jax
a = jax.random.normal(jax.random.key(0), (8192, 8192))
def best(function, x):
    compiled = jax.jit(function)
    return min(timeit.repeat(lambda: compiled(x).block_until_ready(), number=1, repeat=12))
large = jax.numpy.ones(2**29)
print(2 * len(a) ** 3 / best(lambda a: a @ a, a), 2 * large.nbytes / best(lambda x: x + 1, large))
"""
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}


def measure(trial: Trial) -> Measurement:
    with ProcessTree(trial.folder, ONE_THREAD) as tree:
        process = tree.start(sys.executable, "-c", SGEMM)
        tree.watch(lambda: process.poll() == 0)
    return Measurement(facts={"core_flops": float(tree.output().split()[-1]), "cores": cores()})


def measure_card(trial: Trial) -> Measurement:
    with ProcessTree(trial.folder) as tree:
        process = tree.start(sys.executable, "-c", CARD)
        tree.watch(lambda: process.poll() == 0)
    flops, bandwidth = map(float, tree.output().split()[-2:])
    return Measurement(facts={"flops": flops, "bandwidth": bandwidth})


def arithmetic(trial: Trial, test_samples: int) -> dict[str, Any]:
    """Floating-point operations in each round and in an evaluation, for models that have a row."""
    if not (layers := _multiply_adds(trial.workload.model, trial.schema())):
        return {}
    forward = 2 * sum(layers)
    # Each layer also needs its weights' gradient, and all but the first their input's.
    training = 3 * forward - 2 * layers[0]
    examples = [
        sum(examples_seen(job.steps_planned, job.samples, job.batch_size) for job in cohort)
        for cohort in trial.cohorts()
    ]
    return {
        "round_flop": [training * count for count in examples],
        "evaluation_flop": forward * test_samples,
    }


def _multiply_adds(model: str, schema: Schema) -> list[int]:
    """For one sample, in each layer that has weights."""
    if model == "softmax":
        return [math.prod(schema.input_shape) * schema.classes]
    if model != "cnn":
        return []
    *sides, channels = schema.input_shape
    whole, halved, quartered = (math.prod(-(-side // by) for side in sides) for by in (1, 2, 4))
    convolutions = [whole * 5 * 5 * channels * 32, halved * 5 * 5 * 32 * 64]
    return [*convolutions, quartered * 64 * 512, 512 * schema.classes]
