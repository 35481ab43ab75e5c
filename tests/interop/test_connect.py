"""Kafka Connect in distributed mode, and MirrorMaker 2."""

import http.client
import json
from itertools import islice

import pytest

from harness import HOST, kafka, web
from harness.ports import free_port
from harness.raw import LATEST
from interop.brokers import PROMPT, Broker, unique
from interop.clients import produce
from interop.records import history

# One broker cannot hold Connect's default of three replicas, and few partitions start sooner.
WORKER = {
    "config.storage.replication.factor": 1,
    "offset.storage.replication.factor": 1,
    "status.storage.replication.factor": 1,
    "offset.storage.partitions": 2,
    "status.storage.partitions": 2,
    "offset.flush.interval.ms": 500,
    "heartbeat.interval.ms": 300,
    "scheduled.rebalance.max.delay.ms": 0,
    "plugin.discovery": "service_load",
}


def command(main_class, properties, settings):
    properties.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    java = kafka.java(pom="connect.xml", log_level="WARN")
    return [*java, f"org.apache.kafka.connect.{main_class}", str(properties)]


def rest(address, method, path, body=None):
    """The answer, or None while the worker is starting or rebalancing."""
    connection = http.client.HTTPConnection(address, timeout=100)
    try:
        connection.request(
            method, path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        answer = json.loads(response.read())
    finally:
        connection.close()
    assert response.status in (200, 201, 404, 409), answer
    return answer if response.status < 300 else None


def test_two_workers_copy_a_file_through_a_topic(target, launch, tmp_path):
    cluster, topic = unique("connect"), target.raw.create_topic()
    storage = {
        f"{kind}.storage.topic": f"{cluster}-{kind}" for kind in ("config", "offset", "status")
    }
    source, sink = tmp_path / "source.txt", tmp_path / "sink.txt"
    source.touch()
    sink.touch()
    connectors = {
        f"{cluster}-in": {"connector.class": "FileStreamSource", "file": source, "topic": topic},
        f"{cluster}-out": {"connector.class": "FileStreamSink", "file": sink, "topics": topic},
    }

    def start_worker():
        address = f"{HOST}:{free_port()}"
        settings = {
            "bootstrap.servers": target.address,
            "group.id": cluster,
            "listeners": f"http://{address}",
            "rest.advertised.host.name": HOST,
            "key.converter": "org.apache.kafka.connect.storage.StringConverter",
            "value.converter": "org.apache.kafka.connect.storage.StringConverter",
            "exactly.once.source.support": "enabled",
            "consumer.isolation.level": "read_committed",
            **storage,
            **WORKER,
        }
        properties = tmp_path / "worker.properties"
        worker = launch("worker", command("cli.ConnectDistributed", properties, settings))
        worker.wait_until(lambda: web.answers_ok(address, "/health"), "its start", interval=0.3)
        return worker, address

    def busy_workers(address):
        """Those that run a connector or a task, once all four of these run."""
        statuses = [rest(address, "GET", f"/connectors/{name}/status") for name in connectors]
        parts = [part for s in statuses if s for part in (s["connector"], *s["tasks"])]
        assert not [part for part in parts if part["state"] == "FAILED"]
        running = [part["worker_id"] for part in parts if part["state"] == "RUNNING"]
        return set(running) if len(running) == 4 else set()

    def copy(worker, label):
        with source.open("a") as file:
            file.writelines(f"{label} line {number}\n" for number in range(200))
        lines = source.read_text().splitlines()
        worker.wait_until(lambda: sink.read_text().count("\n") >= len(lines), f"{label} lines")
        assert sink.read_text().splitlines() == lines
        records = target.read(topic)
        assert [record.value.decode() for record in records] == lines
        worker.wait_until(
            lambda: (
                target.committed(f"connect-{cluster}-out", topic).get(0, 0) > records[-1].offset
            ),
            "the sink's commit",
        )

    first, first_address = start_worker()
    for name, config in connectors.items():
        request = "PUT", f"/connectors/{name}/config", {k: str(v) for k, v in config.items()}
        first.wait_until(lambda r=request: rest(first_address, *r), f"the creation of {name}")
    first.wait_until(lambda: busy_workers(first_address), "both connectors", interval=0.3)
    copy(first, "early")

    # The second worker learns the connectors and their progress from the bucket.
    for name in storage.values():
        target.compact(name)
        target.offload(name)
    target.crash()
    second, address = start_worker()
    second.wait_until(
        lambda: busy_workers(address) == {first_address, address}, "shared work", interval=0.3
    )
    target.assert_served_from("cold")
    copy(second, "shared")

    first.terminate()
    second.wait_until(lambda: busy_workers(address) == {address}, "the take-over", interval=0.3)
    copy(second, "late")
    (position,) = rest(address, "GET", f"/connectors/{cluster}-in/offsets")["offsets"]
    assert position["offset"] == {"position": source.stat().st_size}


@pytest.fixture
def origin(tmp_path):
    with kafka.Kafka(tmp_path / "origin", {**PROMPT, "log.retention.ms": -1}) as node:
        broker = Broker(node)
        yield broker
        broker.close()


def test_mirror_maker_moves_a_live_topic_and_its_group(target, origin, launch, tmp_path):
    topic = origin.raw.create_topic({"max.message.bytes": 2_000_000}, partitions=3)
    group, records, written = unique("readers"), history(3), []
    settings = {
        "clusters": "old, new",
        "old.bootstrap.servers": origin.address,
        "new.bootstrap.servers": target.address,
        # Off by default in Connect, whose retries after a crash then repeat records.
        "new.producer.enable.idempotence": "true",
        "old->new.enabled": "true",
        "old->new.topics": topic,
        "replication.policy.class": "org.apache.kafka.connect.mirror.IdentityReplicationPolicy",
        "replication.factor": 1,
        "checkpoints.topic.replication.factor": 1,
        "offset-syncs.topic.replication.factor": 1,
        "heartbeats.topic.replication.factor": 1,
        "new->old.emit.heartbeats.enabled": "false",
        "emit.checkpoints.interval.seconds": 1,
        "sync.group.offsets.enabled": "true",
        "sync.group.offsets.interval.seconds": 1,
        "offset.lag.max": 0,
        **{f"new.{name}": value for name, value in WORKER.items()},
    }

    def write():
        share = list(islice(records, 300))
        produce(origin.address, topic, share, {"compression.type": "lz4"})
        written.extend(share)

    def wait_for_the_copy():
        def arrived():
            ends = (target.raw.list_offset(topic, LATEST, index)["offset"] for index in range(3))
            return sum(ends) >= len(written)

        mirror.wait_until(arrived, "the copy", interval=0.3)
        assert target.read(topic) == sorted(written)

    write()
    origin.commit(group, topic, {0: 1, 1: 1, 2: 1})
    properties = tmp_path / "mirror.properties"
    mirror = launch("mirror", command("mirror.MirrorMaker", properties, settings))
    wait_for_the_copy()
    assert target.raw.configs(topic)["max.message.bytes"]["value"] == "2000000"

    target.offload(topic)
    write()
    wait_for_the_copy()
    write()
    target.crash()
    write()
    wait_for_the_copy()
    target.assert_has_a_seam(topic)

    ends = origin.end_offsets(topic)
    origin.commit(group, topic, ends)
    mirror.wait_until(lambda: target.committed(group, topic) == ends, "the group's offsets")
