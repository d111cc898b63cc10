"""The baseline with all the data in one place. A round sees as many samples as a federated one of
the same config plans to, drawn from everybody's."""

from dataclasses import replace

from fedpace.common.protocol.messages import Request
from fedpace.common.protocol.training import PooledSample, examples_seen, steps_per_epoch
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry, NodeRequest
from fedpace.server.rounds.inspection import Errand, Returned
from fedpace.server.rounds.ledger import Training
from fedpace.server.rounds.round import Round
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.state import ServerState
from fedpace.server.timing.base import Failure, TripPlan, plan_jobs

EVERYBODY = "(all users)"


def train_centrally(
    federation: Federation, roster: NodeRegistry, state: ServerState
) -> tuple[ServerState, Training]:
    assert federation.population.holder_of_all
    now, (slot, users) = Round(federation, state, roster), federation.population.holder_of_all
    job = _job(now)
    (allotment,) = federation.timing.allot([job])
    trip = replace(allotment.expected, node=allotment.expected.node or slot.name)
    if roster.absence(slot):
        trip = trip.failed(Failure("lost", "the node that holds everything is away"))
    if not trip.counts(now.config):
        now.take(Returned(trip))
        return now.close(None)
    pool = PooledSample(users=users, samples=job.samples)
    task = now.task(allotment, 0).model_copy(update={"pool": pool})
    errand = Errand(
        trip, task, NodeRequest(slot, Request(task, state.weights)), now.config.nodes.timeout
    )
    (reply,) = roster.exchange([errand.request], errand.patience)
    now.take(now.inspector.judge(errand, reply))
    return now.close(None)


def _job(now: Round) -> TripPlan:
    config, population = now.config, now.federation.population
    cohort, _ = now.choosing.choose(
        CandidatePool(population.trainable), config.train.clients_per_round, 0
    )
    jobs = plan_jobs(config, now.number, cohort, population.sizes)
    samples = sum(examples_seen(job.steps_planned, job.samples, job.batch_size) for job in jobs)
    batch_size = config.train.batch_size
    batch_size = (
        sum(job.samples for job in jobs) if batch_size == "full" else min(batch_size, samples)
    )
    return TripPlan(
        now.number, EVERYBODY, samples, batch_size, steps_per_epoch(samples, batch_size)
    )
