"""Kafka's stock command-line tools manage a tierlog topic."""

import json
import re
from itertools import islice

import pytest

from harness.kafka import share_classes
from interop.clients import REPLAYS, create_topic, produce
from interop.records import history, summarise
from interop.tools import Tools


@pytest.fixture
def tool(server):
    share_classes(server.address)
    return Tools(server.address).run


def test_kafka_topics(tool):
    def topics(*arguments):
        return tool("kafka-topics", *arguments)

    topics("--create", "--topic", "orders", "--partitions", "2", "--config", "segment.ms=60000")
    topics("--alter", "--topic", "orders", "--partitions", "3")
    assert topics("--list").split() == ["orders"]
    described = topics("--describe", "--topic", "orders")
    assert "PartitionCount: 3" in described
    assert "segment.ms=60000" in described
    assert len(re.findall(r"Leader: (\d+)\s+Replicas: \1\s+Isr: \1", described)) == 3

    with pytest.raises(RuntimeError, match="already exists"):
        topics("--create", "--topic", "orders")
    topics("--delete", "--topic", "orders")
    assert topics("--list").split() == []


def test_kafka_configs(server, tool):
    def configs(*arguments):
        return tool("kafka-configs", "--topic", "orders", *arguments)

    create_topic(server.address, "orders", 1, {"segment.ms": 60000})
    configs("--alter", "--add-config", "retention.ms=86400000", "--delete-config", "segment.ms")
    overrides = re.findall(r"^\s+(\S+) sensitive=false", configs("--describe"), re.MULTILINE)
    assert overrides == ["retention.ms=86400000"]
    assert "cleanup.policy=delete" in configs("--describe", "--all")
    assert "num.partitions=1 " in tool(
        "kafka-configs", "--describe", "--all", "--entity-type", "brokers"
    )


def test_offsets_sizes_and_deletion_across_the_tiers(server, tool, tmp_path):
    def offset(time):
        printed = tool("kafka-get-offsets", "--topic", "orders", "--time", str(time))
        return int(printed.removeprefix("orders:0:"))

    create_topic(server.address, "orders", 1, {"local.retention.bytes": 0})
    records = list(islice(history(1), 500))
    produce(server.address, "orders", records[:400])
    server.flush("orders")
    produce(server.address, "orders", records[400:])

    assert offset("earliest") == 0
    assert offset("latest-tiered") == 399
    assert offset("earliest-local") == 400
    assert offset("latest") == 500
    assert offset("max-timestamp") == max(records, key=lambda record: record.timestamp).offset
    since = records[200].timestamp
    assert offset(since) == next(r.offset for r in records if r.timestamp >= since)

    report = json.loads(
        tool("kafka-log-dirs", "--describe", "--topic-list", "orders").splitlines()[-1]
    )
    (log_dir,) = report["brokers"][0]["logDirs"]
    (replica,) = log_dir["partitions"]
    on_disk = sum(log.stat().st_size for log in server.partition_dir("orders").glob("*.log"))
    assert (log_dir["error"], replica["partition"], replica["size"]) == (None, "orders-0", on_disk)

    plan = tmp_path / "delete.json"
    cut = {"topic": "orders", "partition": 0, "offset": 150}
    plan.write_text(json.dumps({"version": 1, "partitions": [cut]}))
    assert "low_watermark: 150" in tool("kafka-delete-records", "--offset-json-file", plan)
    assert offset("earliest") == 150
    assert summarise(REPLAYS["java"](server.address, "orders", 1)) == summarise(records[150:])
