"""From produce to consume at 20,000 records a second, alone and beside all background work."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from harness.server import Tierlog

from .brokers import alter_topic, contenders, create_topic, delete_topic, offload
from .load import Topic
from .plan import Plan
from .results import DEFAULTS, KAFKA, MB, TIERLOG, Results
from .usage import prime_memory

PARTITIONS = 8
SECONDS = 4
REPLAY_MB_PER_SECOND = 100
COMPACTED_KEYS, EXPORTED_KEYS = 6_000_000, 3_000_000
QUIET, BUSY = "Produce to consume", "The same beside replay, compaction and export"
REPLAY = f"{BUSY}: the replay's MB/s"
LOWEST_PRIORITY = 19
_REPLAYED = 'tierlog_fetched_bytes_total{tier="cold"}'


def measure(row: str, topic: Topic) -> dict[str, float]:
    measured = topic.latency(SECONDS)
    return {f"{row}: {name} ms": measured[f"{name}_ms"] for name in ("p50", "p99")}


def _beside_background_work(server: Tierlog, topic: Topic, history: Topic) -> dict[str, float]:
    keyed = create_topic(server, "keyed", 4, {"cleanup.policy": "compact"})
    exported = create_topic(server, f"exported-{topic.name}", 4)
    keyed.produce_keyed(COMPACTED_KEYS, versions=2)
    exported.produce_keyed(EXPORTED_KEYS, versions=2)
    server.post("/v1/flush", timeout=3600)
    os.sync()
    prime_memory(1000)

    alter_topic(exported, {"export.enable": "true"})
    routes = [f"/v1/topics/{keyed.name}/compact", f"/v1/topics/{exported.name}/export"]
    replay = history.command("consume", connections=1, rate=REPLAY_MB_PER_SECOND)
    command = ["nice", f"-n{LOWEST_PRIORITY}", *replay]
    with (
        ThreadPoolExecutor() as pool,
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as reader,
    ):
        jobs = [pool.submit(server.post, route, 3600) for route in routes]
        began, before = time.monotonic(), server.metrics()[_REPLAYED]
        samples = measure(BUSY, topic)
        replayed = (server.metrics()[_REPLAYED] - before) / MB / (time.monotonic() - began)
        if reader.poll() is not None or any(job.done() for job in jobs):
            raise RuntimeError("the background work ended before the measurement did")
        reader.kill()
        for job in jobs:
            job.result()
    for source in (keyed, exported):
        delete_topic(server, source)
    return samples | {REPLAY: replayed}


def _give_way(endpoint: str) -> None:
    """A real store, like a real replaying client, would not be using the broker's cores."""
    for process in psutil.Process().children(recursive=True):
        if any(endpoint.removeprefix("http://") == word for word in process.cmdline()):
            for thread in process.threads():
                os.setpriority(os.PRIO_PROCESS, thread.id, LOWEST_PRIORITY)


def run(plan: Plan, results: Results) -> None:
    with contenders(plan, {"log.cleaner.enable": False}) as brokers:
        tiered = brokers[DEFAULTS]
        assert isinstance(tiered, Tierlog) and tiered.bucket
        _give_way(tiered.bucket.endpoint)
        history = create_topic(tiered, "history", 1)
        history.produce_bulk(REPLAY_MB_PER_SECOND * (SECONDS + 2))
        offload(tiered, history)

        topics = {name: create_topic(each, "live", PARTITIONS) for name, each in brokers.items()}
        topics[KAFKA].latency(5 * SECONDS)
        for number in plan.rounds("latency"):
            os.sync()
            for column, topic in topics.items():
                results.add(column, measure(QUIET, topic))
            for column, policy in ((TIERLOG, "never"), (DEFAULTS, "auto")):
                live = create_topic(
                    tiered, f"{policy}{number}", PARTITIONS, {"flush.policy": policy}
                )
                results.add(column, _beside_background_work(tiered, live, history))
    results.at_most(f"{QUIET}: p99 ms", 0.5)
    results.at_most(f"{BUSY}: p99 ms", 2, "alone", of=f"{QUIET}: p99 ms")
    results.reaches(REPLAY, 0.9 * REPLAY_MB_PER_SECOND)
