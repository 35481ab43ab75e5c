"""Small writes on default settings: tierlog syncs each before it answers, and Kafka does not."""

from harness.server import Tierlog

from .brokers import Broker, create_topic, new_kafka, new_minio
from .plan import Plan
from .results import DEFAULTS, KAFKA, Results
from .usage import CpuMeter, prime_memory

RECORDS, CONNECTIONS, WARM_UP_ROUNDS = 100_000, 4, 3
ROW = "One 1 KiB record a batch, {:,} partitions: {}"


def run(plan: Plan, results: Results) -> None:
    records = plan.sized(RECORDS)
    with (
        new_kafka(plan.scratch / "kafka") as kafka,
        new_minio(plan.scratch / "minio") as minio,
        Tierlog(plan.scratch / "defaults", minio.bucket()) as tierlog,
    ):
        brokers: dict[str, Broker] = {KAFKA: kafka, DEFAULTS: tierlog}
        for partitions in (8, 1000):
            topics = {
                column: create_topic(broker, f"over{partitions}", partitions)
                for column, broker in brokers.items()
            }
            for _ in range(WARM_UP_ROUNDS):
                topics[KAFKA].produce(records, batch_bytes=0, connections=CONNECTIONS)
            speed, cpu = (ROW.format(partitions, it) for it in ("records/s", "CPU-µs/record"))
            for _ in plan.rounds(f"{partitions} partitions"):
                for column, topic in topics.items():
                    prime_memory(records * 2e-3)
                    meter = CpuMeter(brokers[column].pid)
                    written = topic.produce(records, batch_bytes=0, connections=CONNECTIONS)
                    micros = meter.seconds() * 1e6 / records
                    results.add(column, {speed: records / written.seconds, cpu: micros})
            results.at_least(speed, 2, column=DEFAULTS)
