"""Everyday requests over a bare connection, for tests that must see the server's own answers."""

import uuid
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from .batches import Batch, batch, split
from .codec import Message
from .connection import Connection
from .errors import Error
from .events import Event
from .wait import wait_until

# ListOffsets' sentinels.
LATEST, EARLIEST, MAX_TIMESTAMP, EARLIEST_LOCAL, LATEST_TIERED = -1, -2, -3, -4, -5
# Kinds of config resource.
TOPIC, BROKER = 2, 4
# IncrementalAlterConfigs' operations.
SET, DELETE, APPEND, SUBTRACT = range(4)


class KafkaError(Exception):
    def __init__(self, reply: Message) -> None:
        self.code = Error(reply["error_code"])
        super().__init__(f"{self.code.name}: {reply}")


def checked(reply: Message) -> Message:
    if reply["error_code"]:
        raise KafkaError(reply)
    return reply


def only(items: list[Message]) -> Message:
    (item,) = items
    return item


def config_entries(configs: Mapping[str, object] | None) -> list[Message]:
    return [{"name": name, "value": str(value)} for name, value in (configs or {}).items()]


def produce_request(topic: str, data: bytes | None, partition: int = 0, acks: int = -1) -> Message:
    topics = [{"name": topic, "partition_data": [{"index": partition, "records": data}]}]
    return {"acks": acks, "timeout_ms": 20_000, "topic_data": topics}


def fetch_request(
    topic: str, offsets: Mapping[int, int], partition_max_bytes: int = 1 << 20, **options: Any
) -> Message:
    partitions = [
        {"partition": index, "fetch_offset": offset, "partition_max_bytes": partition_max_bytes}
        for index, offset in offsets.items()
    ]
    topics = [{"topic": topic, "partitions": partitions}]
    return {"max_wait_ms": 500, "min_bytes": 1, "topics": topics, **options}


def produced(reply: Message) -> Message:
    return only(only(reply["responses"])["partition_responses"])


def fetched(reply: Message) -> list[Message]:
    return list(only(checked(reply)["responses"])["partitions"])


class RawClient(Connection):
    """Methods that return a reply leave its error code to the caller. The others raise."""

    def create_topic(
        self, configs: Mapping[str, object] | None = None, partitions: int = 1, name: str = ""
    ) -> str:
        name = name or f"topic-{uuid.uuid4().hex[:8]}"
        topic = {
            "name": name,
            "num_partitions": partitions,
            "replication_factor": 1,
            "configs": config_entries(configs),
        }
        checked(only(self.call("CreateTopics", 7, topics=[topic])["topics"]))
        # Apache Kafka answers before it leads the new partitions.
        wait_until(
            lambda: not any(self.list_offset(name, -1, p)["error_code"] for p in range(partitions)),
            f"{name} to have leaders",
        )
        return name

    def delete_topic(self, topic: str) -> None:
        reply = self.call("DeleteTopics", 5, topic_names=[topic], timeout_ms=20_000)
        checked(only(reply["responses"]))

    def metadata(self, topic: str, create: bool = False) -> Message:
        reply = self.call(
            "Metadata", 12, topics=[{"name": topic}], allow_auto_topic_creation=create
        )
        return only(reply["topics"])

    def leader_epoch(self, topic: str) -> int:
        return int(checked(self.metadata(topic))["partitions"][0]["leader_epoch"])

    def configs(self, name: str, kind: int = TOPIC) -> dict[str, Message]:
        resource = {"resource_type": kind, "resource_name": name, "configuration_keys": None}
        result = checked(only(self.call("DescribeConfigs", 4, resources=[resource])["results"]))
        return {config["name"]: config for config in result["configs"]}

    def alter(
        self, topic: str, configs: Mapping[str, object], operation: int = SET, **options: Any
    ) -> Message:
        entries = [entry | {"config_operation": operation} for entry in config_entries(configs)]
        resource = {"resource_type": TOPIC, "resource_name": topic, "configs": entries}
        reply = self.call("IncrementalAlterConfigs", 1, resources=[resource], **options)
        return only(reply["responses"])

    def new_producer_id(self) -> int:
        def attempt() -> Message | None:
            reply = self.call("InitProducerId", 4, transactional_id=None)
            return None if reply["error_code"] == Error.COORDINATOR_LOAD_IN_PROGRESS else reply

        return int(checked(wait_until(attempt, "a producer id"))["producer_id"])

    def produce(
        self, topic: str, data: bytes | None, partition: int = 0, acks: int = -1
    ) -> Message:
        return produced(self.call("Produce", 9, **produce_request(topic, data, partition, acks)))

    def append(
        self, topic: str, events: Iterable[Event], partition: int = 0, per_batch: int = 10
    ) -> list[Event]:
        """Writes with acks=all, and returns what it wrote."""
        source, written = iter(events), []
        while group := list(islice(source, per_batch)):
            checked(self.produce(topic, batch(group), partition))
            written += group
        return written

    def fetch(self, topic: str, offset: int, partition: int = 0, **options: Any) -> Message:
        request = fetch_request(topic, {partition: offset}, **options)
        return only(fetched(self.call("Fetch", 12, **request)))

    def read_batches(
        self, topic: str, start: int = 0, partition: int = 0, **options: Any
    ) -> list[Batch]:
        """Every batch from `start` to the present end."""
        batches: list[Batch] = []
        end = self.offset(topic, LATEST, partition)

        def next_batches() -> list[Batch]:
            return split(checked(self.fetch(topic, start, partition, **options))["records"])

        while start < end:
            batches += wait_until(next_batches, f"records of {topic}-{partition} at {start}")
            start = batches[-1].end_offset
        return batches

    def read(self, topic: str, start: int = 0, partition: int = 0, **options: Any) -> list[Event]:
        """Every record from `start` to the present end. Insists on dense offsets."""
        batches = self.read_batches(topic, start, partition, **options)
        records = [record for each in batches for record in each.records() if record[0] >= start]
        if [offset for offset, _ in records] != list(range(start, start + len(records))):
            raise AssertionError(f"offsets of {topic}-{partition} have gaps or repeats")
        return [event for _, event in records]

    def list_offset(
        self, topic: str, timestamp: int, partition: int = 0, current_leader_epoch: int = -1
    ) -> Message:
        asked = {
            "partition_index": partition,
            "timestamp": timestamp,
            "current_leader_epoch": current_leader_epoch,
        }
        topics = [{"name": topic, "partitions": [asked]}]
        reply = self.call("ListOffsets", 9, replica_id=-1, topics=topics)
        return only(only(reply["topics"])["partitions"])

    def offset(self, topic: str, timestamp: int, partition: int = 0) -> int:
        return int(checked(self.list_offset(topic, timestamp, partition))["offset"])

    def epoch_end(self, topic: str, epoch: int, current_leader_epoch: int = -1) -> Message:
        asked = {"leader_epoch": epoch, "current_leader_epoch": current_leader_epoch}
        topics = [{"topic": topic, "partitions": [asked]}]
        reply = self.call("OffsetForLeaderEpoch", 4, replica_id=-1, topics=topics)
        return only(only(reply["topics"])["partitions"])

    def delete_records(self, topic: str, before: int) -> Message:
        topics = [{"name": topic, "partitions": [{"offset": before}]}]
        reply = self.call("DeleteRecords", 2, topics=topics, timeout_ms=20_000)
        return only(only(reply["topics"])["partitions"])
