"""Bulk produce and hot fetch. The brokers take turns within each round, so drift hits all alike."""

import os

from . import floors
from .brokers import Broker, contenders, create_topic, delete_topic, flush
from .load import BULK_VALUE_BYTES
from .plan import Plan
from .results import FLOOR, GB, KAFKA, MB, TIERLOG, Results
from .usage import CpuMeter, peak_megabytes, prime_memory

PARTITIONS = 8
PRODUCERS = 4
MEGABYTES = 1000
FETCH_PASSES = 2
PRODUCE = {"none": "Bulk produce", "lz4": "Bulk produce, lz4"}
FETCH = {1: "Hot fetch, 1 consumer", 8: "Hot fetch, 8 consumers"}
SPEED, CPU = "{}: MB/s", "{}: CPU-s/GB"
MEMORY = "Peak memory under bulk load: MB"


def measure(broker: Broker, name: str, megabytes: int, codec: str) -> dict[str, float]:
    topic = create_topic(broker, name, PARTITIONS)
    prime_memory(megabytes)
    meter = CpuMeter(broker.pid)
    written = topic.produce_bulk(megabytes, compression=codec, connections=PRODUCERS)
    flush(broker, topic)
    # Compressed records count at the size that the application wrote.
    size = written.bytes if codec == "none" else written.records * BULK_VALUE_BYTES
    samples = {
        SPEED.format(PRODUCE[codec]): size / MB / written.seconds,
        CPU.format(PRODUCE[codec]): meter.seconds() / (size / GB),
    }
    if codec == "none":
        samples["Bulk produce: the client's CPU-s/GB"] = written.per_gigabyte(written.cpu_seconds)
        os.sync()  # Write-back must not compete with the fetch.
        for consumers, row in FETCH.items():
            meter = CpuMeter(broker.pid)
            passes = [topic.fetch(written.records, consumers) for _ in range(FETCH_PASSES)]
            total = sum(read.bytes for read in passes)
            samples[SPEED.format(row)] = total / MB / sum(read.seconds for read in passes)
            samples[CPU.format(row)] = meter.seconds() / (total / GB)
    delete_topic(broker, topic)
    return samples


def _floors(plan: Plan) -> dict[str, float]:
    with plan.directory() as directory:
        appended = floors.receive_and_append(directory, plan.sized(MEGABYTES), PRODUCERS)
        os.sync()
        costs = {row: floors.sendfile(directory, consumers) for consumers, row in FETCH.items()}
    os.sync()
    return {
        form.format(row): value
        for row, cost in ({PRODUCE["none"]: appended} | costs).items()
        for form, value in zip((SPEED, CPU), cost, strict=True)
    }


def run(plan: Plan, results: Results) -> None:
    megabytes = plan.sized(MEGABYTES)
    with contenders(plan) as brokers:
        # The JVM compiles in stages, and needs more than one round to reach the last.
        for number, column in enumerate([KAFKA, KAFKA, KAFKA, TIERLOG]):
            for codec in PRODUCE:
                measure(brokers[column], f"warm{number}{codec}", megabytes, codec)
        for number in plan.rounds("throughput"):
            for codec in PRODUCE:
                for column, broker in brokers.items():
                    results.add(column, measure(broker, f"bulk{number}{codec}", megabytes, codec))
            results.add(FLOOR, _floors(plan))
        for column, broker in brokers.items():
            results.add(column, {MEMORY: peak_megabytes(broker.pid)})

    results.rows = dict(sorted(results.rows.items()))
    for row in PRODUCE.values():
        results.at_least(SPEED.format(row), 1.3)
        results.at_most(CPU.format(row), 0.6)
    for row in FETCH.values():
        results.at_least(SPEED.format(row), 1)
    for row in (PRODUCE["none"], *FETCH.values()):
        results.at_most(CPU.format(row), 1.5, FLOOR)
    results.at_most(MEMORY, 0.1)
