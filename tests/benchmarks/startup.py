"""From starting the process to its first Metadata answer, with no topics."""

import time
from contextlib import closing

from harness.kafka import serves_metadata
from harness.server import Tierlog
from harness.wait import wait_until

from .brokers import new_kafka
from .plan import Plan
from .results import KAFKA, TIERLOG, Results

READY = "Time to ready: ms"


def measure(server: Tierlog) -> float:
    began = time.monotonic()
    server.spawn()
    wait_until(lambda: serves_metadata(server.address), "tierlog to be ready", interval=0.001)
    return time.monotonic() - began


def run(plan: Plan, results: Results) -> None:
    for _ in plan.rounds("startup"):
        with plan.directory() as directory, new_kafka(directory) as kafka:
            results.add(KAFKA, {READY: kafka.seconds_to_ready * 1000})
        with plan.directory() as directory, closing(Tierlog(directory)) as server:
            results.add(TIERLOG, {READY: measure(server) * 1000})
    results.at_most(READY, 0.05)
