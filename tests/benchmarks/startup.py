"""From starting the process to its first Metadata answer, with no topics."""

import time
from collections.abc import Iterator
from contextlib import closing

from harness.kafka import serves_metadata
from harness.server import Tierlog
from harness.wait import wait_until

from .brokers import KAFKA, TIERLOG, new_kafka
from .plan import Plan
from .report import Table
from .usage import peak_megabytes

READY = "Time to ready, ms"
MEMORY = "Peak memory, MB"


def _start(server: Tierlog) -> float:
    began = time.monotonic()
    server.spawn()
    wait_until(lambda: serves_metadata(server.address), "tierlog to be ready", interval=0.001)
    return time.monotonic() - began


def run(plan: Plan) -> Iterator[Table]:
    table = Table("First start (Kafka's storage is formatted beforehand; folder bucket)")
    for _ in plan.rounds("startup"):
        with plan.directory() as directory, new_kafka(directory) as kafka:
            table.add(
                KAFKA, {READY: kafka.seconds_to_ready * 1000, MEMORY: peak_megabytes(kafka.pid)}
            )
        with plan.directory() as directory, closing(Tierlog(directory)) as server:
            table.add(TIERLOG, {READY: _start(server) * 1000, MEMORY: peak_megabytes(server.pid)})
    yield table
