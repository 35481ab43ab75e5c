"""A whole topic to Parquet: tierlog's export, and a script that consumes from Kafka."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq  # type: ignore[import-untyped]

from harness.server import Tierlog

from .brokers import TIERLOG, alter_topic, create_topic, new_kafka
from .load import SMALL_VALUE_BYTES, Transfer
from .plan import Plan
from .report import MB, Table
from .usage import cpu_seconds, peak_megabytes

PARTITIONS = 4
SCRIPT = "consumer + pyarrow"
SPEED = "Log exported, MB/s"


def _samples(
    written: Transfer, output: Path, seconds: float, cpu_seconds: float, peak_megabytes: float
) -> dict[str, float]:
    files = list(output.rglob("*.parquet"))
    rows = sum(pq.read_metadata(file).num_rows for file in files)
    if rows != written.records:
        raise RuntimeError(f"{output} holds {rows} rows, not {written.records}")
    return {
        SPEED: written.bytes / MB / seconds,
        "CPU-s/GB": written.per_gigabyte(cpu_seconds),
        "Peak memory, MB": peak_megabytes,
        "Parquet written, MB": sum(file.stat().st_size for file in files) / MB,
    }


def script_round(directory: Path, keys: int) -> dict[str, float]:
    with new_kafka(directory / "kafka") as kafka:
        topic = create_topic(kafka, "orders", PARTITIONS)
        written = topic.produce(keys, SMALL_VALUE_BYTES)
        topic.fetch(keys)  # Warms Kafka up.
        os.sync()
        script = [sys.executable, "-m", "benchmarks.export_script"]
        cost = subprocess.check_output(
            [*script, kafka.address, "orders", directory / "all.parquet"]
        )
    return _samples(written, directory, **json.loads(cost))


def tierlog_round(directory: Path, keys: int) -> dict[str, float]:
    with Tierlog(directory) as server:
        topic = create_topic(server, "orders", PARTITIONS)
        written = topic.produce(keys, SMALL_VALUE_BYTES)
        server.post("/v1/flush", timeout=3600)
        os.sync()
        began, cpu_before = time.monotonic(), cpu_seconds(server.pid)
        alter_topic(topic, {"export.enable": "true"})
        server.post("/v1/topics/orders/export", timeout=3600)
        seconds, cpu = time.monotonic() - began, cpu_seconds(server.pid) - cpu_before
        output = directory / "tierlog-bucket/export/orders/data"
        return _samples(written, output, seconds, cpu, peak_megabytes(server.pid))


def run(plan: Plan) -> Iterator[Table]:
    for keys in plan.key_counts:
        table = Table(f"Parquet export of {keys:,} keys, each written once (folder bucket)")
        for _ in plan.rounds("export", keys):
            for column, measure in ((SCRIPT, script_round), (TIERLOG, tierlog_round)):
                with plan.directory() as directory:
                    table.add(column, measure(directory, keys))
        table.remark(
            f"tierlog runs at {table.ratio(SPEED, TIERLOG, SCRIPT):.2f}× the script's speed."
        )
        table.remark("The script's CPU and memory leave out the Kafka broker that it reads from.")
        yield table
