"""One consumer replays one partition that is only in MinIO, through a fresh server each time."""

import os
from collections.abc import Iterator

from harness.server import Tierlog
from harness.wait import wait_until

from .brokers import create_topic, new_minio
from .load import Topic, delay_proxy
from .plan import Plan
from .report import MB, Table
from .usage import cpu_seconds, peak_megabytes

DIRECT = "direct"
PROXIED = "proxy, +0 ms"
DELAYED = "proxy, +50 ms"
SPEED = "Replay, MB/s"


def _replay(server: Tierlog, topic: Topic, records: int) -> dict[str, float]:
    def counters() -> tuple[float, float, float]:
        return (
            cpu_seconds(server.pid),
            server.metric("tierlog_bucket_downloaded_bytes_total"),
            server.metric("tierlog_bucket_requests_total", operation="get"),
        )

    server.start()
    before = counters()
    read = topic.fetch(records)
    cpu, downloaded, gets = (now - then for now, then in zip(counters(), before, strict=True))
    memory = peak_megabytes(server.pid)
    server.stop()
    return {
        SPEED: read.megabytes_per_second,
        "Replayed, MB": read.bytes / MB,
        "Downloaded, MB": downloaded / MB,
        "GET requests": gets,
        "Broker CPU-s/GB": read.per_gigabyte(cpu),
        "Peak memory, MB": memory,
    }


def run(plan: Plan) -> Iterator[Table]:
    table = Table(f"Cold replay of {plan.megabytes:,} MB in one partition from MinIO")
    with (
        new_minio(plan.scratch / "minio") as minio,
        delay_proxy(minio.address, 0) as proxied,
        delay_proxy(minio.address, 50) as delayed,
        Tierlog(plan.scratch / "tierlog", bucket := minio.bucket()) as server,
    ):
        topic = create_topic(server, "cold", 1, {"local.retention.bytes": "0"})
        records = topic.produce_bulk(plan.megabytes).records
        server.post("/v1/flush", timeout=3600)
        wait_until(lambda: server.partition("cold")["local_start_offset"] == records, "eviction")
        server.stop()
        os.sync()
        _replay(server, topic, records)  # Brings the objects into MinIO's page cache.

        endpoints = {DIRECT: minio.endpoint, PROXIED: proxied, DELAYED: delayed}
        for _ in plan.rounds("cold"):
            for column, endpoint in endpoints.items():
                server.bucket = bucket.via(endpoint)
                table.add(column, _replay(server, topic, records))

    longer = table.ratio(SPEED, PROXIED, DELAYED) - 1
    table.target(
        "50 ms more per request adds at most 30% to the time", f"{longer:+.0%}", longer <= 0.3
    )
    yield table
