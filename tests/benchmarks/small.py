"""One record in each request: as fast as may be, and synced."""

from typing import NamedTuple

from .brokers import Broker, contenders, create_topic, delete_topic
from .plan import Plan
from .results import KAFKA, Results
from .usage import CpuMeter

WARM_UP_ROUNDS = 3


class Workload(NamedTuple):
    name: str
    records: int
    partitions: int
    settings: dict[str, str]
    options: dict[str, int]


_TINY = {"record_bytes": 100, "connections": 64}
_SYNCED = {"flush.messages": "1"}
WORKLOADS = [
    Workload("100-byte requests", 200_000, 8, {}, _TINY),
    Workload("100-byte requests, 1 in flight", 100_000, 8, {}, _TINY | {"in_flight": 1}),
    Workload("Synced writes, 1 partition", 10_000, 1, _SYNCED, {"connections": 16}),
    Workload("Synced writes, 8 partitions", 20_000, 8, _SYNCED, {"connections": 16}),
]


def measure(plan: Plan, broker: Broker, name: str, workload: Workload) -> dict[str, float]:
    topic = create_topic(broker, name, workload.partitions, workload.settings)
    meter = CpuMeter(broker.pid)
    written = topic.produce(plan.sized(workload.records), batch_bytes=0, **workload.options)
    cpu_seconds = meter.seconds()
    if written.requests != written.records:
        raise RuntimeError(f"{written.records} records went in {written.requests} requests")
    delete_topic(broker, topic)
    return {
        f"{workload.name}: requests/s": written.requests / written.seconds,
        f"{workload.name}: CPU-µs/request": cpu_seconds * 1e6 / written.requests,
    }


def run(plan: Plan, results: Results) -> None:
    with contenders(plan) as brokers:
        for number in range(WARM_UP_ROUNDS):
            for index, workload in enumerate(WORKLOADS[::2]):
                measure(plan, brokers[KAFKA], f"warm{number}w{index}", workload)
        for number in plan.rounds("small requests"):
            for index, workload in enumerate(WORKLOADS):
                for column, broker in brokers.items():
                    results.add(column, measure(plan, broker, f"small{number}w{index}", workload))
    for workload in WORKLOADS:
        results.at_least(f"{workload.name}: requests/s", 3)
