"""Bucket requests on default settings, and their price on S3."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness.server import Tierlog

from .brokers import create_topic, new_minio, offload
from .plan import Plan
from .results import COUNT, GB, PRICE, Results
from .usage import bucket_requests

MEGABYTES = 2000
IDLE_SECONDS = 30
DAY_SECONDS = 86_400
# S3 Standard in us-east-1, per request.
DOLLARS = {"put": 0.005 / 1000, "list": 0.005 / 1000, "get": 0.0004 / 1000, "delete": 0}


def run(plan: Plan, results: Results) -> None:
    @contextmanager
    def counted(row: str, units: float) -> Iterator[None]:
        before = bucket_requests(server)
        yield
        made = {name: (now - before[name]) / units for name, now in bucket_requests(server).items()}
        results.add(COUNT, {row: sum(made.values())})
        results.add(PRICE, {row: sum(DOLLARS[name] * count for name, count in made.items())})

    megabytes = plan.sized(MEGABYTES)
    gigabytes = megabytes * 1e6 / GB
    with (
        new_minio(plan.scratch / "minio") as minio,
        Tierlog(plan.scratch / "tierlog", minio.bucket()) as server,
    ):
        topic = create_topic(server, "orders", 1)
        with counted("Requests per GB written", gigabytes):
            records = topic.produce_bulk(megabytes).records
            offload(server, topic)
        with counted("Requests per GB replayed", gigabytes):
            topic.fetch(records)
        with counted("Requests per segment of a quiet partition", 1):
            topic.produce(1)
            server.flush(topic.name)
        with counted("Requests per idle day", IDLE_SECONDS / DAY_SECONDS):
            time.sleep(IDLE_SECONDS)
