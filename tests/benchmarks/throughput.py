"""Bulk produce and hot fetch. The brokers take turns within each round, so drift hits all alike."""

import os
import time
from collections.abc import Iterator

from harness.server import Tierlog
from harness.wait import wait_until

from .brokers import (
    KAFKA,
    Broker,
    create_topic,
    delete_topic,
    new_kafka,
    new_minio,
)
from .plan import Plan
from .report import MB, Table
from .usage import cpu_seconds, peak_megabytes

PARTITIONS = 8
LIKE_KAFKA = "tierlog, like for like"
DEFAULTS = "tierlog, defaults + MinIO"
PRODUCE = "Produce, MB/s"
FETCH = "Hot fetch, MB/s"
MEMORY = "Peak memory, MB"


def _round(broker: Broker, name: str, megabytes: int) -> dict[str, float]:
    tiered = broker if isinstance(broker, Tierlog) and broker.bucket else None
    topic = create_topic(broker, name, PARTITIONS)

    cpu_before = cpu_seconds(broker.pid)
    written = topic.produce_bulk(megabytes)
    acknowledged = time.monotonic()
    if tiered:
        tiered.post(f"/v1/topics/{name}/flush", timeout=3600)
    seconds_to_bucket = written.seconds + time.monotonic() - acknowledged
    produce_cpu = cpu_seconds(broker.pid) - cpu_before

    os.sync()  # Write-back must not compete with the fetch.
    cpu_before = cpu_seconds(broker.pid)
    read = topic.fetch(written.records)
    fetch_cpu = cpu_seconds(broker.pid) - cpu_before

    delete_topic(broker, topic)
    samples = {
        PRODUCE: written.megabytes_per_second,
        "Produce, broker CPU-s/GB": written.per_gigabyte(produce_cpu),
        "Produce, client CPU-s/GB": written.per_gigabyte(written.cpu_seconds),
        FETCH: read.megabytes_per_second,
        "Hot fetch, broker CPU-s/GB": read.per_gigabyte(fetch_cpu),
        "Hot fetch, client CPU-s/GB": read.per_gigabyte(read.cpu_seconds),
    }
    if tiered and (bucket := tiered.bucket):
        samples["Produce until all is in the bucket, MB/s"] = written.bytes / MB / seconds_to_bucket
        wait_until(lambda: not bucket.keys("topics/", ".log"), "the bucket to empty", 120, 0.2)
        os.sync()
    return samples


def run(plan: Plan) -> Iterator[Table]:
    table = Table(f"{plan.megabytes:,} MB of 1 KiB JSON records, {PARTITIONS} partitions")
    like_kafka = {"log.flush.policy": "never", "remote.log.storage.system.enable": False}
    prompt_removal = {"bucket.delete.delay.ms": 0}  # Acts only between rounds.
    with (
        new_kafka(plan.scratch / "kafka") as kafka,
        Tierlog(plan.scratch / "like-kafka", settings=like_kafka) as untiered,
        new_minio(plan.scratch / "minio") as minio,
        Tierlog(plan.scratch / "defaults", minio.bucket(), prompt_removal) as tiered,
    ):
        brokers: dict[str, Broker] = {KAFKA: kafka, LIKE_KAFKA: untiered, DEFAULTS: tiered}
        # The JVM compiles in stages, and needs more than one round to reach the last.
        for number, column in enumerate([KAFKA, KAFKA, LIKE_KAFKA]):
            _round(brokers[column], f"warm{number}", plan.megabytes)
        for number in plan.rounds("throughput"):
            for column, broker in brokers.items():
                table.add(column, _round(broker, f"bulk{number}", plan.megabytes))
        for column, broker in brokers.items():
            table.add(column, {MEMORY: peak_megabytes(broker.pid)})

    for row, what in ((PRODUCE, "produce"), (FETCH, "hot fetch")):
        ratio = table.ratio(row, LIKE_KAFKA, KAFKA)
        table.target(f"{what} at least matches Kafka, like for like", f"{ratio:.2f}×", ratio >= 1)
    ratio = table.ratio(MEMORY, LIKE_KAFKA, KAFKA)
    table.target("at most a fifth of Kafka's memory", f"{ratio:.1%}", ratio <= 0.2)
    table.remark(
        "Like for like is no fsync and no tiering. With MinIO, produce CPU includes the upload."
    )
    yield table
