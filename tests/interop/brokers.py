"""The broker under test: tierlog, or Apache Kafka to check the tests' own expectations."""

import uuid
from collections.abc import Mapping
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from harness.kafka import Kafka
from harness.raw import LATEST, RawClient, checked
from harness.server import Tierlog

from .process import PATIENCE
from .records import Record

# Kafka's defaults would have the tests spend most of their time waiting.
PROMPT: Mapping[str, object] = {
    "group.initial.rebalance.delay.ms": 0,
    "group.consumer.heartbeat.interval.ms": 300,
    "group.consumer.min.heartbeat.interval.ms": 300,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
}


def unique(prefix: str) -> str:
    """Tests share one Apache Kafka, so their topics and groups need names of their own."""
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


class Broker:
    """What tests do to a broker and ask of it. Tiers and crashes are for tierlog alone."""

    def __init__(self, node: Tierlog | Kafka) -> None:
        self.address = node.address
        self.tierlog = node if isinstance(node, Tierlog) else None
        self._connect()

    def _connect(self) -> None:
        self.raw = RawClient(self.address)
        self.admin: Any = AdminClient({"bootstrap.servers": self.address, "log_level": 0})

    def close(self) -> None:
        self.raw.close()
        del self.admin

    def crash(self) -> None:
        """kill -9, and a new start."""
        if self.tierlog:
            self.close()
            self.tierlog.restart(kill=True)
            self._connect()

    def offload(self, topic: str) -> None:
        """Leaves all that the topic holds in the bucket alone. What follows stays on disk."""
        if self.tierlog:
            self.tierlog.offload(topic)

    def compact(self, topic: str) -> None:
        if self.tierlog:
            self.tierlog.post(f"/v1/topics/{topic}/compact")

    def assert_has_a_seam(self, topic: str) -> None:
        """Every partition begins in the bucket alone, and ends on the disk alone."""
        for state in self.tierlog.partitions(topic) if self.tierlog else []:
            assert 0 < state["local_start_offset"] == state["tiered_end_offset"], state
            assert state["tiered_end_offset"] < state["end_offset"], state

    def assert_served_from(self, *tiers: str) -> None:
        """Since its latest start."""
        if self.tierlog:
            for tier in tiers:
                assert self.tierlog.metric("tierlog_fetched_bytes_total", tier=tier) > 0, tier

    def end_offsets(self, topic: str) -> dict[int, int]:
        count = len(checked(self.raw.metadata(topic))["partitions"])
        return {index: self.raw.offset(topic, LATEST, index) for index in range(count)}

    def committed(self, group: str, topic: str) -> dict[int, int]:
        offsets = self.raw.committed_offsets(group).items()
        return {index: offset for (name, index), offset in offsets if name == topic}

    def commit(self, group: str, topic: str, offsets: Mapping[int, int]) -> None:
        for partition, offset in offsets.items():
            checked(self.raw.commit(group, topic, offset, partition))

    def describe_group(self, group: str) -> Any:
        return self.admin.describe_consumer_groups([group])[group].result(PATIENCE)

    def read(self, topic: str, isolation: str = "read_committed") -> list[Record]:
        """All that can be read now, by partition and offset."""
        consumer: Any = Consumer(
            {
                "bootstrap.servers": self.address,
                "group.id": "unused",
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "fetch.wait.max.ms": 50,
                "auto.offset.reset": "earliest",
                "isolation.level": isolation,
            }
        )
        records = []
        try:
            unfinished = set(consumer.list_topics(topic, PATIENCE).topics[topic].partitions)
            consumer.assign([TopicPartition(topic, index, 0) for index in unfinished])
            while unfinished:
                if (m := consumer.poll(PATIENCE)) is None:
                    raise TimeoutError(f"partitions {unfinished} of {topic} do not end")
                if not m.error():
                    fields = m.timestamp()[1], m.key(), m.value(), m.headers() or []
                    records.append(Record(m.partition(), m.offset(), *fields))
                elif m.error().code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(m.partition())
                else:
                    raise KafkaException(m.error())
        finally:
            consumer.close()
        return sorted(records)
