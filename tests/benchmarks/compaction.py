"""One full compaction of a topic that holds every key twice, in random order."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.kafka import Kafka
from harness.server import Tierlog
from harness.wait import wait_until

from .brokers import (
    KAFKA,
    TIERLOG,
    alter_topic,
    create_topic,
    new_kafka,
)
from .load import SMALL_VALUE_BYTES, Transfer
from .plan import Plan
from .report import MB, Table
from .usage import cpu_seconds, peak_megabytes

PARTITIONS = 4
VERSIONS = 2
WARM_UP_KEYS = 500_000
SPEED = "Log compacted, MB/s"

# Each thread's map holds a whole partition of the 10-million-key topic, so one pass is enough.
_CLEANER = {
    "log.cleaner.threads": 2,
    "log.cleaner.dedupe.buffer.size": 256 << 20,
    "log.cleaner.backoff.ms": 20,
    "log.segment.bytes": 128 << 20,
}


def _measure(pid: int, written: Transfer, compact: Callable[[], object]) -> dict[str, float]:
    os.sync()
    began, cpu_before = time.monotonic(), cpu_seconds(pid)
    compact()
    return {
        SPEED: written.bytes / MB / (time.monotonic() - began),
        "Broker CPU-s/GB": written.per_gigabyte(cpu_seconds(pid) - cpu_before),
        "Peak memory, MB": peak_megabytes(pid),
    }


def _cleaned_offsets(kafka: Kafka, topic: str) -> int:
    """Summed over the partitions."""
    lines = (kafka.data_dir / "cleaner-offset-checkpoint").read_text().splitlines()
    return sum(int(line.split()[2]) for line in lines if line.startswith(f"{topic} "))


def _kafka_pass(kafka: Kafka, name: str, keys: int) -> dict[str, float]:
    topic = create_topic(kafka, name, PARTITIONS)
    written = topic.produce(keys, SMALL_VALUE_BYTES, VERSIONS)

    # The cleaner spares the active segment, and only a write rolls it.
    alter_topic(topic, {"segment.ms": "1"})
    end = written.records
    while (cleanable := _active_base_offsets(kafka, name)) != end - PARTITIONS:
        end += topic.produce(PARTITIONS, SMALL_VALUE_BYTES).records

    def compact() -> None:
        alter_topic(topic, {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"})
        wait_until(lambda: _cleaned_offsets(kafka, name) == cleanable, "Kafka's cleaner", 3600)

    samples = _measure(kafka.pid, written, compact)
    topic.fetch(keys + PARTITIONS)
    return samples


def _active_base_offsets(kafka: Kafka, topic: str) -> int:
    """Summed over the partitions."""
    directories = kafka.data_dir.glob(f"{topic}-*")
    return sum(int(max(directory.glob("*.log")).stem) for directory in directories)


def kafka_round(directory: Path, keys: int) -> dict[str, float]:
    with new_kafka(directory, _CLEANER) as kafka:
        _kafka_pass(kafka, "warm", min(keys, WARM_UP_KEYS))
        return _kafka_pass(kafka, "keyed", keys)


def tierlog_round(directory: Path, keys: int) -> dict[str, float]:
    with Tierlog(directory, settings={"log.cleaner.enable": False}) as server:
        topic = create_topic(server, "keyed", PARTITIONS, {"cleanup.policy": "compact"})
        written = topic.produce(keys, SMALL_VALUE_BYTES, VERSIONS)
        server.post("/v1/flush", timeout=3600)
        samples = _measure(
            server.pid, written, lambda: server.post("/v1/topics/keyed/compact", 3600)
        )
        topic.fetch(keys)
        return samples


def run(plan: Plan) -> Iterator[Table]:
    for keys in plan.key_counts:
        table = Table(f"Compaction of {keys:,} keys, each written twice (folder bucket)")
        for _ in plan.rounds("compaction", keys):
            for column, measure in ((KAFKA, kafka_round), (TIERLOG, tierlog_round)):
                with plan.directory() as directory:
                    table.add(column, measure(directory, keys))
        table.remark(f"tierlog runs at {table.ratio(SPEED, TIERLOG, KAFKA):.2f}× Kafka's speed.")
        yield table
