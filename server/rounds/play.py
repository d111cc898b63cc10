"""One round: choose users, give each its steps, merge what comes back and score the new model."""

import time
from collections.abc import Iterable
from dataclasses import replace

from server.algorithms.merging import Merger
from server.federation import Federation
from server.nodes.courier import Reply
from server.nodes.roster import Roster
from server.rounds import evaluation
from server.rounds.inspection import first_to_arrive, in_summing_order, inspect
from server.rounds.ledger import Books, Training
from server.rounds.outcome import Outcome
from server.rounds.plan import Plan, unless_absent
from server.state import ServerState
from server.timing.jobs import plan_jobs
from server.timing.trips import cut_surplus


def play_round(
    federation: Federation, state: ServerState, roster: Roster
) -> tuple[ServerState, Outcome]:
    """Gives the next state and leaves this one as it was, so a round can be played again."""
    config = federation.config
    roster.wait_for_anyone()

    start = time.monotonic()
    plan = plan_training(federation, state, roster)
    replies = roster.exchange(plan.requests, plan.patience)
    state, training = merge_replies(federation, state, plan, replies)
    seconds = time.monotonic() - start
    if not config.evaluates(state.round):
        return state, Outcome(training, seconds)

    start = time.monotonic()
    roster.look_around()
    scores = evaluation.evaluate(federation, state.weights, roster)
    metric = federation.metric
    watch = state.watch.after(scores.metrics.get(metric.validation), config.stop, metric)
    return replace(state, watch=watch), Outcome(training, seconds, scores, time.monotonic() - start)


def plan_training(federation: Federation, state: ServerState, roster: Roster) -> Plan:
    """Who is asked for how many steps. Work that is sure not to count is never sent out."""
    config, population, number = federation.config, federation.population, state.round + 1

    # The selector says who trains, and the config how much each of them should do.
    cohort = federation.selector.select(number, federation.candidates(number))
    jobs = plan_jobs(config, number, cohort, population.sizes)

    # The algorithm says what travels: the model and any correction down, and a change up.
    merger = Merger(federation.algorithm, state)
    corrections = [merger.correction(job.user) for job in jobs]
    jobs = [
        replace(job, bytes_down=merger.bytes_down(correction), bytes_up=merger.bytes_up)
        for job, correction in zip(jobs, corrections, strict=True)
    ]

    # The timing says how many of those steps each gets. Where it also knows when they will
    # arrive, those that an over-selected round would not wait for are known already.
    allotments = federation.timing.allot(jobs)
    trips = [unless_absent(allotment.expected, population, roster) for allotment in allotments]
    trips = cut_surplus(config, trips, config.train.clients_per_round)

    return Plan.of(federation, state, merger, allotments, trips, corrections)


def merge_replies(
    federation: Federation, state: ServerState, plan: Plan, replies: Iterable[Reply]
) -> tuple[ServerState, Training]:
    """The server steps once, after the whole cohort. Replies are summed as they come."""
    config, books = federation.config, Books(federation)

    returns = inspect(federation, plan, replies)
    if len(plan.requests) > config.train.clients_per_round:
        returns = first_to_arrive(config, returns)

    # Each row is final before its work is summed, so the ledger is true of the model.
    for returned in in_summing_order(returns):
        if work := books.enter(returned):
            plan.merger.add(work, returned.arrays)

    weights, parts = plan.merger.finish()
    training = books.close(plan.merger.mu)
    after = replace(
        state,
        round=state.round + 1,
        weights=weights,
        parts=parts,
        faulty_rounds=0 if training.kept_any else state.faulty_rounds + bool(training.faults),
        ledger_rows=state.ledger_rows + len(training.ledger),
    )
    return after, training
