"""From measurements to a figure and whether it meets a target. None stands for no data."""

from collections.abc import Callable
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.speed.results import Measurement, Results

FLAT_GROWTH, FLAT_ROUNDS = 0.10, 50


class Verdict(NamedTuple):
    figure: str
    met: bool | None
    """None if the run was smaller than the target says."""
    runs: int


def _median(values: list[float], style: str, meets: Callable[[float], bool]) -> Verdict | None:
    if not values:
        return None
    middle, low, high = (style.format(pick(values)) for pick in (median, min, max))
    spread = f" ({low} to {high})" if len(values) > 1 else ""
    return Verdict(middle + spread, meets(median(values)), len(values))


def speed_up(workload: str, peer: str, target: float, results: Results) -> Verdict | None:
    """Over the rounds that both ran, which have the same users."""
    ratios, pairs = [], results.pairs((workload, "fedpace"), (workload, peer))
    for ours, theirs in pairs:
        # A cluster's users are the same in every round, and its rounds too short to take few.
        same_users = "server_bytes" in ours.facts
        last = None if same_users else min(len(ours.round_seconds), len(theirs.round_seconds))
        ratios.append(theirs.steady_seconds(last) / ours.steady_seconds(last))
    verdict = _median(ratios, "{:.2f}x", lambda ratio: ratio >= target)
    # A first round is mostly warming up: Flower's includes starting Ray.
    cold = any(len(run.round_seconds) < 2 for pair in pairs for run in pair)
    return verdict._replace(met=None) if cold else verdict


def _limit(results: Results) -> float | None:
    """The best rate seen, since noise only ever lowers it."""
    runs = [run for run in results.measurements if run.contender == "sgemm"]
    return max((run.facts["core_flops"] * run.facts["cores"] for run in runs), default=None)


def training_efficiency(workload: str, target: float, results: Results) -> Verdict | None:
    shares = [
        fmean(run.facts["round_flop"][run.steady_rounds()]) / run.steady_seconds() / limit
        for run in results.of(workload)
        if (limit := _limit(results))
    ]
    return _median(shares, "{:.1%}", lambda share: share >= target)


def evaluation_efficiency(target: float, users: int, results: Results) -> Verdict | None:
    runs = results.of("evaluation")
    if not (runs and (limit := _limit(results))):
        return None
    seconds = [run.facts["evaluation_seconds"] for run in runs]
    shares = [runs[0].facts["evaluation_flop"] / limit / spent for spent in seconds]
    verdict = _median(shares, "{:.1%}", lambda share: share >= target)
    covered = runs[0].facts["users"]
    figure = f"{verdict.figure}: {covered:,} writers in {median(seconds):.1f} s"
    return Verdict(figure, verdict.met if covered >= users else None, len(runs))


def proximal_cost(target: float, results: Results) -> Verdict | None:
    pairs = results.pairs(("A", "fedpace"), ("A-fedprox", "fedpace"))
    costs = [proximal.steady_seconds() / plain.steady_seconds() - 1 for plain, proximal in pairs]
    return _median(costs, "{:+.1%}", lambda cost: cost <= target)


def server_peak(target: float, results: Results) -> Verdict | None:
    peaks = [run.facts["server_peak_bytes"] / 1e9 for run in results.of("10-nodes")]
    return _median(peaks, "{:.2f} GB", lambda peak: peak < target)


def server_growth(results: Results) -> Verdict | None:
    """The last fifth of the rounds against the second, by which the allocator has settled."""
    growths, rounds = [], FLAT_ROUNDS
    for run in results.of("10-nodes"):
        peaks = [peak for peak in run.facts["server_bytes"] if peak]
        rounds = min(rounds, len(run.round_seconds))
        if fifth := len(peaks) // 5:
            growths.append(median(peaks[-fifth:]) / median(peaks[fifth : 2 * fifth]) - 1)
    verdict = _median(growths, "{:+.1%}", lambda growth: growth <= FLAT_GROWTH)
    return verdict._replace(met=None) if verdict and rounds < FLAT_ROUNDS else verdict


def population_cost(target: float, results: Results) -> Verdict | None:
    if not (pairs := results.pairs(("few-users", "fedpace"), ("all-users", "fedpace"))):
        return None
    # The last round also writes users.csv, which a run does once however long it is.
    last = max(1, len(pairs[0][0].round_seconds) - 1)
    costs = [many.steady_seconds(last) / few.steady_seconds(last) - 1 for few, many in pairs]
    verdict = _median(costs, "{:+.1%}", lambda cost: cost <= target)
    few, many = (run.facts["users"] for run in pairs[0])
    figure = f"{verdict.figure} from {few:,} users to {many:,}"
    return Verdict(figure, verdict.met if many >= 9 * few else None, len(pairs))


def cohort_cost(size: int, memory: bool, target: float, results: Results) -> Verdict | None:
    """Peak memory, or else time for each user, against a cohort of 10."""
    pairs = results.pairs(("cohort-10", "fedpace"), (f"cohort-{size}", "fedpace"))

    def cost(run: Measurement) -> float:
        return run.peak_bytes if memory else run.steady_seconds() / run.facts["cohort"]

    growths = [cost(large) / cost(small) - 1 for small, large in pairs]
    verdict = _median(growths, "{:+.1%}", lambda growth: growth <= target)
    too_few = any(large.facts["cohort"] < size for _, large in pairs)
    return verdict._replace(met=None) if too_few else verdict


def without_tensorflow(results: Results) -> Verdict | None:
    if not (runs := results.of("A", "commands")):
        return None
    heavy = {name for run in runs for name, facts in run.facts.items() if facts["tensorflow"]}
    seconds = (median(run.facts[name]["seconds"] for run in runs) for name in runs[0].facts)
    imported = f"imported by {', '.join(sorted(heavy))}" if heavy else "not imported"
    return Verdict(f"{imported}; {', '.join(f'{s:.1f} s' for s in seconds)}", not heavy, len(runs))


def over_pfl(workload: str, field: str, target: float, results: Results) -> Verdict | None:
    pairs = results.pairs((workload, "fedpace"), (workload, "pfl"))
    ratios = [getattr(ours, field) / getattr(theirs, field) for ours, theirs in pairs]
    return _median(ratios, "{:.2f}x", lambda ratio: ratio <= target)


def study_cost(target: float, results: Results) -> Verdict | None:
    seconds = [run.facts["run_seconds"] for run in results.of("A", "study")]
    return _median(seconds, "{:.3f} s", lambda each: each < target)


def card_share(workload: str, results: Results) -> Verdict | None:
    if not (rates := [run.facts["flops"] for run in results.of("gpu-A", "card")]):
        return None
    shares = [
        fmean(run.facts["round_flop"][run.steady_rounds()]) / run.steady_seconds() / max(rates)
        for run in results.of(workload)
    ]
    return _median(shares, "{:.2%}", lambda share: True)


def backbone_cost(fact: str, results: Results) -> Verdict | None:
    pairs = results.pairs(("small-backbone", "fedpace"), ("large-backbone", "fedpace"))
    ratios = [large.facts[fact] / small.facts[fact] for small, large in pairs]
    if verdict := _median(ratios, "{:.2f}x", lambda ratio: ratio <= 1.5):
        small, large = (
            median(run.facts[fact] for run in side) for side in zip(*pairs, strict=True)
        )
        return verdict._replace(figure=f"{verdict.figure}: {small:.5g}, then {large:.5g}")
    return None
