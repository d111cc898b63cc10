"""Flower's simulation with an actor for each core. The argument names the ClientApp."""

import sys

from flwr.simulation import run_simulation

from benchmarks.speed.peers import flower_client, flower_server
from fedpace.common.environment import cores

if __name__ == "__main__":
    run_simulation(
        flower_server.app,
        getattr(flower_client, sys.argv[1]),
        num_supernodes=len(flower_client.TASK.cohorts[0]),
        backend_config={
            "init_args": {"num_cpus": cores(), "include_dashboard": False},
            "client_resources": {"num_cpus": 1, "num_gpus": 0},
        },
    )
