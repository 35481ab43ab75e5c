"""A whole topic to Parquet: tierlog's export, and a script that consumes from Kafka."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq  # type: ignore[import-untyped]

from harness.server import Tierlog

from .brokers import alter_topic, create_topic, new_kafka
from .keyed import PARTITIONS, SPEED, compare
from .load import Transfer
from .plan import Plan
from .results import KAFKA, MB, TIERLOG, Results
from .usage import CpuMeter, peak_megabytes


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
        "peak memory, MB": peak_megabytes,
    }


def script_round(directory: Path, keys: int) -> dict[str, float]:
    with new_kafka(directory / "kafka") as kafka:
        topic = create_topic(kafka, "orders", PARTITIONS)
        written = topic.produce_keyed(keys)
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
        written = topic.produce_keyed(keys)
        server.post("/v1/flush", timeout=3600)
        os.sync()
        began, meter = time.monotonic(), CpuMeter(server.pid)
        alter_topic(topic, {"export.enable": "true"})
        server.post("/v1/topics/orders/export", timeout=3600)
        seconds, cpu = time.monotonic() - began, meter.seconds()
        output = directory / "tierlog-bucket/export/orders/data"
        return _samples(written, output, seconds, cpu, peak_megabytes(server.pid))


def run(plan: Plan, results: Results) -> None:
    compare(plan, results, "Export", {KAFKA: script_round, TIERLOG: tierlog_round}, 5)
