"""Three nodes beside three Kafka brokers, with three copies of everything and acks=all."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from harness.cluster import Cluster
from harness.kafka import Kafka
from harness.raw import checked
from harness.routed import Routed
from harness.wait import wait_until

from .brokers import LIKE_KAFKA, PROMPT_REMOVAL, Broker, new_kafka, new_minio
from .load import Topic
from .plan import Plan
from .results import DEFAULTS, GB, KAFKA, TIERLOG, Results
from .usage import CpuMeter, peak_megabytes, prime_memory

NODES = (1, 2, 3)
PARTITIONS, PRODUCERS, MEGABYTES, SECONDS = 9, 3, 500, 4
# Kafka takes one request of a connection at a time, and falls behind at one every millisecond.
RATE = 300
SPEED, CPU = "Three nodes, bulk produce: MB/s", "Three nodes, bulk produce: CPU-s/GB"
LATENCY = "Three nodes, produce to consume: {} ms"
MEMORY = "Three nodes, peak memory of all: MB"
MOVE = "Moving a replica with {} MB of history: s"
HISTORIES, TAIL_MEGABYTES = (200, 2000), 10
FAILOVER = "From kill -9 of a leader {} to the next acknowledged write: s"
_TWO_COPIES = {"min.insync.replicas": "2"}


@contextmanager
def _three_kafkas(directory: Path) -> Iterator[list[Kafka]]:
    tuned = {"replica.socket.receive.buffer.bytes": -1}
    nodes = [new_kafka(directory / str(n), {"node.id": n, **tuned}) for n in NODES]
    voters = ",".join(f"{n}@{node.controller}" for n, node in zip(NODES, nodes, strict=True))
    with ExitStack() as stack:
        for node in nodes:
            node.cluster_id = nodes[0].cluster_id
            node.settings["controller.quorum.voters"] = voters
            stack.callback(node.kill)
            node.spawn()
        for node in nodes:
            node.wait_ready()
        yield nodes


def _create(nodes: Sequence[Broker], name: str, replicas: list[list[int]]) -> Topic:
    admin = AdminClient({"bootstrap.servers": nodes[0].address, "log_level": 3})
    wait_until(lambda: len(admin.list_topics(timeout=60).brokers) == len(NODES), "three brokers")
    wanted = NewTopic(name, len(replicas), replica_assignment=replicas, config=_TWO_COPIES)
    admin.create_topics([wanted])[name].result(60)
    latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
    offsets = {TopicPartition(name, index): latest for index in range(len(replicas))}
    wait_until(
        lambda: not any(answer.exception(60) for answer in admin.list_offsets(offsets).values()),
        f"the partitions of {name}",
    )
    return Topic(nodes[0].address, name, len(replicas))


def _spread(nodes: Sequence[Broker], name: str) -> Topic:
    turns = [[*NODES[first:], *NODES[:first]] for first in range(len(NODES))]
    return _create(nodes, name, turns * (PARTITIONS // len(NODES)))


def _delete(nodes: Sequence[Broker], topic: Topic) -> None:
    admin = AdminClient({"bootstrap.servers": topic.address, "log_level": 3})
    admin.delete_topics([topic.name])[topic.name].result(60)
    dirs = [node.data_dir if isinstance(node, Kafka) else node.data_dirs[0] for node in nodes]
    pattern = f"{topic.name}-*"
    wait_until(lambda: not any(any(it.glob(pattern)) for it in dirs), f"{topic.name} to go", 120)
    os.sync()


def measure_bulk(nodes: Sequence[Broker], name: str, megabytes: int) -> dict[str, float]:
    topic = _spread(nodes, name)
    prime_memory(len(nodes) * megabytes)
    meters = [CpuMeter(node.pid) for node in nodes]
    written = topic.produce_bulk(megabytes, connections=PRODUCERS)
    cpu_seconds = sum(meter.seconds() for meter in meters)
    _delete(nodes, topic)
    return {SPEED: written.megabytes_per_second, CPU: cpu_seconds / (written.bytes / GB)}


def _reassign(client: Routed, topic: Topic, replicas: list[int]) -> float:
    began = time.monotonic()
    asked = [{"name": topic.name, "partitions": [{"partition_index": 0, "replicas": replicas}]}]
    checked(client.call("AlterPartitionReassignments", 0, timeout_ms=60_000, topics=asked))

    def has_moved() -> bool:
        placed = client.metadata(topic.name)["partitions"][0]
        return bool(placed["replica_nodes"] == replicas and len(placed["isr_nodes"]) == 2)

    wait_until(has_moved, f"{topic.name} to move", 600, interval=0.005)
    return time.monotonic() - began


def _moves(plan: Plan, results: Results, column: str, nodes: Sequence[Broker]) -> None:
    client = Routed([node.address for node in nodes])
    for megabytes in HISTORIES:
        topic = _create(nodes, f"history{megabytes}", [[1, 2]])
        topic.produce_bulk(plan.sized(megabytes), connections=1)
        if not isinstance(nodes[0], Kafka):
            nodes[0].post(f"/v1/topics/{topic.name}/flush", timeout=3600)
        topic.produce_bulk(plan.sized(TAIL_MEGABYTES), connections=1)
        for number in plan.rounds(f"moves, {column}", 3 if column == KAFKA else 9):
            os.sync()
            seconds = _reassign(client, topic, [1, 2 + number % 2])
            results.add(column, {MOVE.format(megabytes): seconds})
        _delete(nodes, topic)
    client.close()


def _failover(cluster: Cluster, name: str, victim: int) -> float:
    """As a librdkafka producer with its default settings sees it."""
    replicas = [victim, *(node for node in NODES if node != victim)]
    topic = _create(list(cluster.nodes.values()), name, [replicas])
    settings = {"bootstrap.servers": cluster.address, "enable.idempotence": True, "log_level": 0}
    producer, errors = Producer(settings), []

    def write() -> None:
        producer.produce(topic.name, b"value", on_delivery=lambda error, _: errors.append(error))
        if producer.flush(60) or any(errors):
            raise RuntimeError(f"a write has failed: {errors}")

    write()
    began = time.monotonic()
    cluster[victim].kill()
    write()
    seconds = time.monotonic() - began
    cluster.start([victim]).wait_whole()
    return seconds


def run(plan: Plan, results: Results) -> None:
    megabytes = plan.sized(MEGABYTES)
    with (
        _three_kafkas(plan.scratch / "kafka") as kafkas,
        Cluster(plan.scratch / "like-kafka", None, LIKE_KAFKA) as untiered,
        new_minio(plan.scratch / "minio") as minio,
        Cluster(plan.scratch / "defaults", minio.bucket(), PROMPT_REMOVAL) as tiered,
    ):
        contenders: dict[str, Sequence[Broker]] = {
            KAFKA: kafkas,
            TIERLOG: untiered.start().wait_whole().running(),
            DEFAULTS: tiered.start().wait_whole().running(),
        }
        # The JVM compiles in stages, and needs more than one round to reach the last.
        for number, column in enumerate([KAFKA, KAFKA, KAFKA, TIERLOG]):
            measure_bulk(contenders[column], f"warm{number}", megabytes)
        for number in plan.rounds("cluster throughput"):
            for column, nodes in contenders.items():
                results.add(column, measure_bulk(nodes, f"bulk{number}", megabytes))
        for column, nodes in contenders.items():
            results.add(column, {MEMORY: sum(peak_megabytes(node.pid) for node in nodes)})

        topics = {column: _spread(nodes, "live") for column, nodes in contenders.items()}
        topics[KAFKA].latency(5 * SECONDS)
        for _ in plan.rounds("cluster latency"):
            for column, topic in topics.items():
                measured = topic.latency(SECONDS, rate=RATE)
                shares = ("p50", "p99")
                results.add(column, {LATENCY.format(it): measured[f"{it}_ms"] for it in shares})

        _moves(plan, results, KAFKA, kafkas)
        for kafka in kafkas:
            kafka.kill()
        _moves(plan, results, DEFAULTS, contenders[DEFAULTS])
        for number in plan.rounds("failover"):
            for role, offset in (("that is the controller", 0), ("that is not", 1)):
                victim = NODES[(NODES.index(tiered.controller()) + offset) % len(NODES)]
                seconds = _failover(tiered, f"failover{number}-{offset}", victim)
                results.add(DEFAULTS, {FAILOVER.format(role): seconds})

    results.at_least(SPEED, 1)
    results.at_most(LATENCY.format("p99"), 1)
    small, large = (MOVE.format(megabytes) for megabytes in HISTORIES)
    results.at_most(large, 1.25, f"{HISTORIES[0]} MB", of=small, column=DEFAULTS)
    for row in [row for row in results.rows if row.startswith(FAILOVER.partition("{")[0])]:
        results.within(row, 5, DEFAULTS)
