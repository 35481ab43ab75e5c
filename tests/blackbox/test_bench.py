"""`tierlog bench` writes and reads what it says that it does."""

import json
from collections import Counter

import pytest

from harness.wait import wait_until

from .test_cli import Cli


def bench(broker, *arguments):
    return json.loads(Cli(broker.address)("bench", *arguments, "--json"))


@pytest.mark.parametrize("options", ["--connections=5", "--acks=1", "--compression=lz4"])
def test_produce_and_consume_count_what_the_log_holds(broker, raw, options):
    topic = raw.create_topic(partitions=3)
    written = bench(broker, "produce", topic, "--records=1001", "--batch-bytes=9000", options)
    if options == "--acks=1":  # Acknowledged before the sync, but readable only after it.
        wait_until(lambda: sum(raw.offset(topic, -1, p) for p in range(3)) >= 1001, "the sync")
    values = [event.value for index in range(3) for event in raw.read(topic, partition=index)]
    assert len(values) == written["records"] == 1001
    assert all(len(value) == 1024 and json.loads(value)["items"] for value in values)
    read = bench(broker, "consume", topic, "--connections=2")
    assert (read["records"], read["bytes"]) == (1001, written["bytes"])


def test_each_key_comes_equally_often_and_in_one_partition(broker, raw):
    topic = raw.create_topic(partitions=4)
    bench(broker, "produce", topic, "--records=1200", "--keys=400", "--record-bytes=100")
    seen = Counter((p, event.key) for p in range(4) for event in raw.read(topic, partition=p))
    assert len({key for _, key in seen}) == 400 and set(seen.values()) == {3}


def test_latency_times_every_record_of_its_own_run(broker, raw):
    topic = raw.create_topic(partitions=2)
    bench(broker, "produce", topic, "--records=10")
    timed = bench(broker, "latency", topic, "--rate=500", "--seconds=1")
    assert timed["records"] == 500
    assert 0 < timed["p50_ms"] <= timed["p99_ms"] <= timed["max_ms"]
