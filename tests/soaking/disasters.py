"""The soak of restores: every node loses its disk under a running pipeline, again and again.

Each restore must show one moment. It has every order that was acknowledged by the time that it
prints, and each stage's outputs are exactly its inputs up to its committed offsets.
"""

import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from harness import ROOT, tools
from harness.batches import committed, split
from harness.cluster import ALERT, Cluster
from harness.minio import Minio
from harness.raw import RawClient, checked
from harness.server import environment
from harness.wait import wait_until

from .pipeline import PARTITIONS, SOURCE, STAGES, TOPICS
from .run import Report
from .worker import PATIENCE

# Segments close often, so that restores begin in manifests as well as in tails.
SETTINGS = ALERT | {"log.roll.ms": 2500}
MOMENT = re.compile(r"last restore point is of (\S+Z)")


def committed_values(client: RawClient, topic: str, index: int) -> list[tuple[int, bytes]]:
    found: list[tuple[int, bytes]] = []
    start, end = 0, client.stable_offset(topic, index)
    while start < end:
        reply = checked(client.fetch(topic, start, index, isolation_level=1))
        batches = split(reply["records"])
        for each in committed(batches, reply["aborted_transactions"] or []):
            found += [(at, event.value or b"") for at, event in each.records() if at >= start]
        start = batches[-1].end_offset if batches else start
    return found


def audit(client: RawClient, promised: set[bytes]) -> tuple[list[str], int]:
    """Returns the anomalies, and how many orders have passed both stages."""
    logs = {t: [committed_values(client, t, index) for index in range(PARTITIONS)] for t in TOPICS}
    values = {t: Counter(value for log in logs[t] for _, value in log) for t in TOPICS}
    anomalies = []
    if lost := promised - set(values[SOURCE]):
        anomalies.append(f"{len(lost)} acknowledged orders are lost, such as {min(lost)!r}")
    for stage, (source, outputs) in STAGES.items():
        offsets = client.committed_offsets(stage)
        ends = [offsets.get((source, index), 0) for index in range(PARTITIONS)]
        read = zip(logs[source], ends, strict=True)
        inputs = Counter(value for log, end in read for offset, value in log if offset < end)
        for topic in (topic for topic in outputs if values[topic] != inputs):
            missing, surplus = (inputs - values[topic]).total(), (values[topic] - inputs).total()
            anomalies.append(f"{topic} has {missing} records too few and {surplus} too many")
    return anomalies, values[TOPICS[-1]].total()


def run_pipeline(cluster: Cluster, number: int, log: Path, seconds: float) -> float:
    """Returns when every node was killed."""
    reported = cluster.raw.stable_offset(TOPICS[-1])
    with ExitStack() as stack, (log.parent / "clients.log").open("a") as complaints:
        for part in [["source", str(number), str(log)], *([stage] for stage in STAGES)]:
            command = [sys.executable, "-m", "soaking.pipeline", cluster.address, *part]
            process = subprocess.Popen(
                command, cwd=ROOT / "tests", env=environment(), stderr=complaints
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
        wait_until(lambda: cluster.raw.stable_offset(TOPICS[-1]) > reported, "a report", PATIENCE)
        time.sleep(seconds)
        killed_at = time.time()
        cluster.kill()
    return killed_at


def acknowledged_by(log: Path, moment: float) -> set[bytes]:
    # The last line may be cut short.
    lines = (line.split() for line in log.read_bytes().split(b"\n")[:-1])
    return {value for at, value in lines if float(at) <= moment}


def soak(
    directory: Path, minio: Minio, disasters: int, seed: int, progress: Callable[[str], None]
) -> Report:
    rng, bucket = random.Random(seed), minio.bucket()
    promised: set[bytes] = set()
    anomalies: list[str] = []
    killed_at, ages, passed = 0.0, [], 0
    for number in range(disasters + 1):
        size = (3, 1)[number % 2]
        with Cluster(directory / f"cluster-{number}", bucket, SETTINGS, size) as cluster:
            for node in cluster.nodes.values():
                node.args += ["--restore"] * (number > 0)
            cluster.start().wait_whole(PATIENCE)
            if number == 0:
                for topic in TOPICS:
                    cluster.create_topic(topic, [[1, 2, 3], [2, 3, 1], [3, 1, 2]])
            else:
                (printed,) = set(MOMENT.findall(cluster.all_logs()))
                moment = datetime.fromisoformat(printed).timestamp()
                ages.append(killed_at - moment)
                promised |= acknowledged_by(directory / f"orders-{number - 1}.log", moment)
                found, passed = audit(cluster.raw, promised)
                # A point that lacks a partition promises less, and says so.
                is_whole = "took no part" not in cluster.all_logs()
                anomalies += [f"restore {number}: {it}" for it in found]
                anomalies += [f"restore {number} was not whole"] * (not is_whole)
                progress(f"restore {number}: {ages[-1]:.2f} s old, {passed} orders reported")
            if number == disasters or anomalies:
                anomalies += [
                    f"{it}" for it in tools.findings(cluster[1], "--deep") if it[0] != "in_flight"
                ]
                break
            log = directory / f"orders-{number}.log"
            killed_at = run_pipeline(cluster, number, log, rng.uniform(1, 4))
    figures = {"restores": len(ages), "orders through both stages": passed}
    return Report(figures | {"ms of the oldest point": int(1000 * max(ages, default=0))}, anomalies)
