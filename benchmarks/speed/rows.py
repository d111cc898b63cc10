"""The table of targets, and the runs that each row needs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.speed import verdicts
from benchmarks.speed.results import Results


class Target(NamedTuple):
    text: str
    judge: Callable[[Results], verdicts.Verdict | None]
    needs: list[tuple[str, str]]
    """Each a workload and a contender."""


class Row(NamedTuple):
    work: str
    targets: list[Target]


def _ours(*workloads: str) -> list[tuple[str, str]]:
    return [(workload, "fedpace") for workload in workloads]


def _against(workload: str, peer: str, ratio: float, text: str) -> Target:
    judge = partial(verdicts.speed_up, workload, peer, ratio)
    return Target(text, judge, [*_ours(workload), (workload, peer)])


def _peers(workload: str, pfl: float, quickstart: float) -> list[Target]:
    return [
        _against(workload, "pfl", pfl, f"{pfl}x pfl"),
        _against(workload, "flower-rebuilt", quickstart, f"{quickstart}x Flower's quickstart way"),
        _against(workload, "flower-warm", 1, "faster than Flower kept warm"),
    ]


def _cohort(size: int) -> list[Target]:
    needs = _ours("cohort-10", f"cohort-{size}")
    time = partial(verdicts.cohort_cost, size, False, 0.10)
    memory = partial(verdicts.cohort_cost, size, True, 0.25)
    return [
        Target(f"{size:,}: time linear (for each user, at most +10%)", time, needs),
        Target(f"{size:,}: memory within 25%", memory, needs),
    ]


def _lean(workload: str) -> list[Target]:
    needs = [*_ours(workload), (workload, "pfl")]
    return [
        Target(
            f"{what} within {most}x of pfl's",
            partial(verdicts.over_pfl, workload, field, most),
            needs,
        )
        for what, field, most in (
            ("start-up", "startup_seconds", 1.2),
            ("peak memory", "peak_bytes", 1.5),
        )
    ]


def _on_gpu(work: str, workload: str, ratio: float) -> Row:
    needs = [("gpu-A", "card"), *_ours(workload)]
    share = Target("share of the card's rate", partial(verdicts.card_share, workload), needs)
    return Row(f"GPU, {work}", [_against(workload, "pfl", ratio, f"{ratio}x pfl"), share])


_SGEMM = ("A", "sgemm")

ROWS = {
    "A": Row(
        "A: `cnn`, 10 users a round, 1 epoch, batch 20, local",
        [
            Target(
                "80% of the limit",
                partial(verdicts.training_efficiency, "A", 0.80),
                [_SGEMM, *_ours("A")],
            ),
            *_peers("A", pfl=1, quickstart=6),
            *_lean("A"),
        ],
    ),
    "B": Row("B: `softmax`, 10 users, 20 epochs, batch 10, local", _peers("B", 8, 50) + _lean("B")),
    "dense": Row("784-200-200-62, 5 epochs, local", [_against("dense", "pfl", 3, "3x pfl")]),
    "study": Row(
        "a study of 60 two-round runs",
        [Target("under 0.3 s a run", partial(verdicts.study_cost, 0.3), [("A", "study")])],
    ),
    "gpu-A": _on_gpu("`cnn`, 10 users a round", "gpu-A", 3),
    "gpu-A-100": _on_gpu("`cnn`, 100 users a round", "gpu-A-100", 10),
    "gpu-B": _on_gpu("B", "gpu-B", 20),
    "celeba": Row("`celeba-cnn`, local", [_against("celeba-cnn", "pfl", 1, "faster than pfl")]),
    "lstm": Row("`char-lstm`, local", [_against("char-lstm", "pfl", 1.5, "1.5x pfl")]),
    "fedprox": Row(
        "FedProx against FedAvg, on A",
        [
            Target(
                "at most 5% slower", partial(verdicts.proximal_cost, 0.05), _ours("A", "A-fedprox")
            )
        ],
    ),
    "cluster": Row(
        "cluster, 3 nodes, 1 MB model, one step each",
        [_against("3-nodes", "flower-deployment", 200, "200x Flower's stock deployment")],
    ),
    "server-memory": Row(
        "cluster, 10 nodes, 26 MB model",
        [
            Target("server under 1.5 GB", partial(verdicts.server_peak, 1.5), _ours("10-nodes")),
            Target(
                f"flat over {verdicts.FLAT_ROUNDS} rounds (at most {verdicts.FLAT_GROWTH:+.0%})",
                verdicts.server_growth,
                _ours("10-nodes"),
            ),
        ],
    ),
    "backbone": Row(
        "cluster, 2 nodes, a frozen backbone of 0.2 MB, then 103 MB",
        [
            Target(
                f"{what} a round within 1.5x",
                partial(verdicts.backbone_cost, fact),
                _ours("small-backbone", "large-backbone"),
            )
            for what, fact in (("bytes", "round_bytes"), ("server's time", "server_round_seconds"))
        ],
    ),
    "population": Row(
        "a tenth of the users, then all: `softmax`, 10 users, 400 steps",
        [
            Target(
                "round time within 10%",
                partial(verdicts.population_cost, 0.10),
                _ours("few-users", "all-users"),
            )
        ],
    ),
    "cohort": Row("cohort of 10, then more: `cnn`, one step, local", _cohort(100) + _cohort(1000)),
    "evaluation": Row(
        "evaluating all 3,597 writers with `cnn`",
        [
            Target(
                "70% of the limit",
                partial(verdicts.evaluation_efficiency, 0.70, 3597),
                [_SGEMM, *_ours("evaluation")],
            )
        ],
    ),
    "imports": Row(
        "`fedpace --help`, `inspect`, a config error",
        [Target("without importing TensorFlow", verdicts.without_tensorflow, [("A", "commands")])],
    ),
}
CPU_ROWS = [name for name in ROWS if not name.startswith("gpu-")]
