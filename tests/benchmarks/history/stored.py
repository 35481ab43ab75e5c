"""What history takes in the bucket, and what it costs to get it there and to rewrite it."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import tools
from harness.minio import Minio
from harness.server import Tierlog

from ..brokers import alter_topic, create_topic, flush
from ..load import Topic
from ..plan import Plan
from ..releases import Binaries, serving
from ..results import FIRST_RELEASE, MB, Results
from ..usage import prime_memory

SHARE = "Stored share, {}"
UPLOAD = "Bulk produce until all is in MinIO, {}: MB/s"
COMPACTION, EXPORT = "Compaction in MinIO: MB/s", "Export in MinIO: MB/s"
PAYLOADS: dict[str, dict[str, Any]] = {
    "orders": {},
    "orders in lz4 batches": {"compression": "lz4"},
    "orders in zstd batches": {"compression": "zstd"},
    "random bytes": {"values": "random"},
}


def stored_bytes(server: Tierlog, topic: Topic) -> int:
    """Everything in the topic's folder."""
    assert server.bucket
    return sum(server.bucket.sizes(f"topics/{topic.name}-").values())


def shares(plan: Plan, binaries: Binaries, minio: Minio, results: Results) -> None:
    """TIERLOG_BENCH_EVENTS may name a file of one's own events."""
    loads: dict[str, Callable[[Topic], object]] = {
        name: partial(Topic.produce_bulk, megabytes=plan.sized(100), **options)
        for name, options in PAYLOADS.items()
    }
    if path := os.environ.get("TIERLOG_BENCH_EVENTS"):
        loads[Path(path).name] = lambda it: tools.output("produce", it.name, path, "-b", it.address)
    for column, program in binaries.items():
        with serving(plan, program, minio) as server:
            for number, (name, load) in enumerate(loads.items()):
                load(topic := create_topic(server, f"share{number}", 1))
                flush(server, topic)
                share = stored_bytes(server, topic) / server.partition(topic.name)["tiered_bytes"]
                results.add(column, {SHARE.format(name): share})
    results.within(SHARE.format("orders"), 0.19)


def uploads(plan: Plan, binaries: Binaries, minio: Minio, results: Results) -> None:
    for _ in plan.rounds("uploads"):
        for name in ("orders", "random bytes"):
            for column, program in binaries.items():
                with serving(plan, program, minio) as server:
                    topic = create_topic(server, "bulk", 8)
                    os.sync()
                    prime_memory(2 * plan.sized(1000))
                    began = time.monotonic()
                    written = topic.produce_bulk(plan.sized(1000), **PAYLOADS[name])
                    flush(server, topic)
                    speed = written.bytes / MB / (time.monotonic() - began)
                    results.add(column, {UPLOAD.format(name): speed})
                    server.kill()
                    assert server.bucket
                    for key in server.bucket.keys(suffix=".log"):
                        server.bucket.delete(key)
    results.at_least(UPLOAD.format("orders"), 1.5, FIRST_RELEASE)
    results.at_least(UPLOAD.format("random bytes"), 1, FIRST_RELEASE)


def rewrites(plan: Plan, binaries: Binaries, minio: Minio, results: Results) -> None:
    steps = [
        (EXPORT, {"export.enable": "true"}, "export"),
        (COMPACTION, {"export.enable": "false", "cleanup.policy": "compact"}, "compact"),
    ]
    for _ in plan.rounds("compaction and export"):
        for column, program in binaries.items():
            with serving(plan, program, minio) as server:
                topic = create_topic(server, "keyed", 4)
                written = topic.produce_keyed(plan.sized(1_000_000), 2)
                flush(server, topic)
                for row, settings, route in steps:
                    os.sync()
                    prime_memory(written.bytes / MB)
                    began = time.monotonic()
                    alter_topic(topic, settings)
                    server.post(f"/v1/topics/{topic.name}/{route}", timeout=3600)
                    results.add(column, {row: written.bytes / MB / (time.monotonic() - began)})
                topic.fetch(plan.sized(1_000_000))
    for row, *_ in steps:
        results.at_least(row, 1, FIRST_RELEASE)
