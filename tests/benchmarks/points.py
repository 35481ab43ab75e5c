"""What restore points cost: requests, bytes, the time of a restore, and waiting for the bucket."""

import math
import time

from confluent_kafka import Producer

from harness.server import Tierlog

from .brokers import create_topic, new_minio
from .cost import DOLLARS
from .load import delay_proxy
from .plan import Plan
from .results import TIERLOG, Results
from .usage import bucket_requests

PARTITIONS, TRICKLE_SECONDS, SEGMENT_SECONDS = 1000, 30, 300
# Three PUTs and a listing.
REQUESTS_PER_SEGMENT = 4
MONTH_SECONDS = 30 * 86_400
HOUR_OF_POINTS = 3600
BULK_MEGABYTES, DELAY_MS, ACKNOWLEDGEMENTS = 1500, 50, 500
BUCKET = {"flush.policy": "bucket"}
TRICKLE = "1,000 trickling partitions: "
DELAYED = "flush.policy=bucket, 50 ms a request: "


def run(plan: Plan, results: Results) -> None:
    with new_minio(plan.scratch / "minio") as minio:
        with Tierlog(plan.scratch / "trickle", minio.bucket()) as server:
            trickle(plan, results, server)
        with Tierlog(plan.scratch / "bulk", minio.bucket()) as server:
            bulk(plan, results, server)
        settings = {"bucket.sync.interval.ms": 10, "log.roll.ms": 3_600_000}
        with Tierlog(plan.scratch / "lost", minio.bucket(), settings) as server:
            restore(plan, results, server)
        with (
            delay_proxy(minio.address, DELAY_MS) as endpoint,
            Tierlog(plan.scratch / "delayed", minio.bucket().via(endpoint)) as server,
        ):
            wait_for_bucket(plan, results, server)


def trickle(plan: Plan, results: Results, server: Tierlog) -> None:
    """Each partition gets a record every second."""
    topic = create_topic(server, "trickle", PARTITIONS)
    producer, seconds = Producer({"bootstrap.servers": server.address}), plan.sized(TRICKLE_SECONDS)
    before, began, age = bucket_requests(server), time.monotonic(), 0
    for number in range(seconds * PARTITIONS):
        producer.produce(topic.name, b"%0100d" % number, partition=number % PARTITIONS)
        if number % 50 == 0:
            age = max(age, server.get("/v1/status")["restore_point_age_ms"])
            time.sleep(max(0, began + number / PARTITIONS - time.monotonic()))
    producer.flush(60)
    rates = {name: (now - before[name]) / seconds for name, now in bucket_requests(server).items()}
    segments = REQUESTS_PER_SEGMENT * PARTITIONS / SEGMENT_SECONDS * DOLLARS["put"]
    dollars = MONTH_SECONDS * (sum(DOLLARS[name] * rate for name, rate in rates.items()) + segments)
    figures = {
        "PUTs a second": rates["put"],
        "US$ a month, with segments": dollars,
        "the point's greatest age, ms": age,
    }
    results.add(TIERLOG, {TRICKLE + name: value for name, value in figures.items()})
    for name, limit in zip(figures, (1, 40, 2000), strict=True):
        results.within(TRICKLE + name, limit)


def bulk(plan: Plan, results: Results, server: Tierlog) -> None:
    for partitions in (1, 8, 64):
        topic, row = (
            create_topic(server, f"bulk{partitions}", partitions),
            "Bytes uploaded for each stored, ",
        )
        before = server.metric("tierlog_bucket_uploaded_bytes_total")
        topic.produce_bulk(plan.sized(BULK_MEGABYTES))
        server.flush(topic.name)
        uploaded = server.metric("tierlog_bucket_uploaded_bytes_total") - before
        stored = server.metric("tierlog_stored_bytes", topic=topic.name)
        row += f"bulk into {partitions} partition(s)"
        results.add(TIERLOG, {row: uploaded / stored})
        results.within(row, 1.3)


def restore(plan: Plan, results: Results, server: Tierlog) -> None:
    """Points follow each other faster than usual, and each has a tenth of the partitions."""
    topic, row = create_topic(server, "trickle", PARTITIONS), "Restore of an hour's tails: s"
    producer, number = Producer({"bootstrap.servers": server.address, "linger.ms": 0}), 0
    while bucket_requests(server)["list"] < plan.sized(HOUR_OF_POINTS):
        for _ in range(PARTITIONS // 10):
            producer.produce(topic.name, b"%0100d" % number, partition=number % PARTITIONS)
            number += 1
        producer.flush(60)
        time.sleep(0.02)
    del producer
    server.wait_restorable()
    server.lose_disk()
    server.args, began = ["--restore"], time.monotonic()
    server.start(timeout=300)
    results.add(TIERLOG, {row: time.monotonic() - began})
    results.within(row, 10)
    topic.fetch(number)


def wait_for_bucket(plan: Plan, results: Results, server: Tierlog) -> None:
    waiting, usual = create_topic(server, "waiting", 8, BUCKET), create_topic(server, "usual", 8)
    producer, waits = Producer({"bootstrap.servers": server.address, "linger.ms": 0}), []
    waiting.produce(8)
    for _ in range(plan.sized(ACKNOWLEDGEMENTS)):
        producer.produce(
            waiting.name,
            b"x" * 100,
            on_delivery=lambda _, it: waits.append(it.latency() or math.inf),
        )
        producer.poll(0)
        time.sleep(0.02)
    producer.flush(60)
    row = DELAYED + "p99 ms"
    results.add(TIERLOG, {row: 1000 * sorted(waits)[len(waits) * 99 // 100]})
    results.within(row, 300)

    rows = {
        waiting: DELAYED + "bulk MB/s",
        usual: "The same on default settings, until all is restorable: MB/s",
    }
    for _ in plan.rounds("bulk", usual=3):
        for topic, row in rows.items():
            began = time.monotonic()
            written = topic.produce_bulk(
                plan.sized(BULK_MEGABYTES // 3), connections=8, in_flight=5, batch_bytes=1_000_000
            )
            server.wait_restorable()
            results.add(TIERLOG, {row: written.bytes / 1e6 / (time.monotonic() - began)})
    results.at_least(rows[waiting], 0.7, "the default", of=rows[usual])
