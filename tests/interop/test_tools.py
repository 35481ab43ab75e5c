"""Kafka's stock command-line tools manage a tierlog topic."""

import json
import re
from itertools import islice

import pytest

from harness.events import events
from harness.kafka import run_tool, share_classes
from harness.wait import wait_until
from interop.clients import REPLAYS, create_topic, produce
from interop.process import PATIENCE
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


def test_the_tools_that_describe_a_cluster(target, tools):
    cluster_id = target.raw.call("Metadata", 12, topics=[])["cluster_id"]
    identity = run_tool("kafka-cluster", "cluster-id", "--bootstrap-server", target.address)
    assert identity.stdout.split() == ["Cluster", "ID:", cluster_id]
    versions = tools.run("kafka-broker-api-versions")
    assert re.search(r"ConsumerGroupHeartbeat\(68\): 0 to \d \[usable: [1-9]\]", versions)
    features = tools.run("kafka-features", "describe")
    assert re.search(r"Feature: transaction.version .* FinalizedVersionLevel: 2\s", features)


def test_kafka_reassign_partitions_moves_a_partition_to_another_disk(new_server, tmp_path):
    server = new_server(data_dirs=2).start()
    topic = server.raw.create_topic()
    written = server.raw.append(topic, events(100))
    server.offload(topic)
    written += server.raw.append(topic, events(100, seed=1))
    (other,) = (path for path in server.data_dirs if path != server.partition_dir(topic).parent)
    plan = tmp_path / "move.json"
    move = {"topic": topic, "partition": 0, "replicas": [1], "log_dirs": [str(other)]}
    plan.write_text(json.dumps({"version": 1, "partitions": [move]}))

    def reassign(*action):
        options = "--reassignment-json-file", plan, *action
        return Tools(server.address).run("kafka-reassign-partitions", *options)

    assert "Successfully started moving log directory" in reassign("--execute")
    wait_until(lambda: "completed successfully" in reassign("--verify"), "the move", PATIENCE)
    assert (other / f"{topic}-0").is_dir()
    assert server.raw.read(topic) == written
