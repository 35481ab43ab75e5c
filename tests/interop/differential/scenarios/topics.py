"""Creating, describing, growing and deleting topics."""

from typing import Any

from blackbox.protocol import SERVED, UNKNOWN_ID
from harness.codec import NO_ID, Message
from harness.raw import config_entries

from ..side import Side

_ASSIGNED = {"num_partitions": -1, "replication_factor": -1}


def _new(name: str, **changes: Any) -> Message:
    return {"name": name, "num_partitions": 1, "replication_factor": 1} | changes


def _page(s: Side, *names: str, **fields: Any) -> Message:
    return s.call("DescribeTopicPartitions", 0, topics=[{"name": n} for n in names], **fields)


def a_topic_is_created_in_every_version(s: Side) -> None:
    configs = config_entries({"cleanup.policy": "compact"})
    for version in SERVED["CreateTopics"]:
        topics = [
            _new(s.name("topic"), num_partitions=2, configs=configs),
            _new(s.name("topic"), assignments=[{"broker_ids": [1]}], **_ASSIGNED),
            _new(s.name("topic"), **_ASSIGNED),
        ]
        s.call("CreateTopics", version, topics=topics)
    s.settle()
    s.call("Metadata", 9, topics=None)


def a_dry_run_creates_nothing(s: Side) -> None:
    s.every("CreateTopics", until=6, topics=[_new(s.name("topic"))], validate_only=True)
    s.settle()
    s.call("Metadata", 12, topics=None)


def bad_creations(s: Side) -> None:
    taken, name = s.topic(name=s.name("a.b")), s.name("topic")
    mistakes: list[Message] = [
        *({"name": bad} for bad in ("", ".", "..", "a/b", "caffè", "x" * 250)),
        *({"name": other} for other in (taken, taken.replace(".", "_"), "__consumer_offsets")),
        *({"num_partitions": count} for count in (0, -2)),
        *({"replication_factor": factor} for factor in (0, -2, 3)),
        {"assignments": [{"broker_ids": [1]}]},
        *(_ASSIGNED | {"assignments": [{"broker_ids": ids}]} for ids in ([9], [], [1, 1])),
        _ASSIGNED | {"assignments": [{"partition_index": 1, "broker_ids": [1]}]},
        {"configs": config_entries({"retention.ms": "soon"})},
        {"configs": config_entries({"no.such.setting": 1})},
        {"configs": [{"name": "retention.ms", "value": None}]},
    ]
    for changes in mistakes:
        s.every("CreateTopics", topics=[_new(name) | changes])
    s.every("CreateTopics", topics=[_new(name)] * 2)
    s.every("CreateTopics", topics=[])


def metadata_in_every_version(s: Side) -> None:
    topic = s.topic(2)
    for topics in ([{"name": topic}], [{"name": topic}] * 2, []):
        s.every("Metadata", topics=topics)
    s.every("Metadata", since=1, topics=None)
    s.every("Metadata", since=12, topics=[{"name": None, "topic_id": s.id_of(topic)}])
    s.every(
        "Metadata",
        since=8,
        topics=[{"name": topic}],
        include_cluster_authorized_operations=True,
        include_topic_authorized_operations=True,
    )


def metadata_of_what_is_not_there(s: Side) -> None:
    for name in (s.name("topic"), "a b", ""):
        s.every("Metadata", since=4, topics=[{"name": name}], allow_auto_topic_creation=False)
    s.every("Metadata", topics=[{"name": "a b"}])
    s.every("Metadata", since=12, topics=[{"name": None, "topic_id": UNKNOWN_ID}])


def metadata_creates_a_topic(s: Side) -> None:
    name = s.name("topic")
    s.metadata(name, create=True)
    s.wait(lambda: not s.quiet.list_offset(name, -1)["error_code"], "the topic")
    s.metadata(name)


def internal_topics(s: Side) -> None:
    for name in ("__consumer_offsets", "__transaction_state"):
        s.metadata(name)
        _page(s, name)


def partitions_are_described_in_pages(s: Side) -> None:
    first, second, third = s.topic(3), s.topic(2), s.topic()
    _page(s)
    _page(s, third, "missing", "a b", first, first)
    for limit in (1, 2, 3, 5, 6):
        cursor = None
        for _ in range(6):
            reply = _page(s, third, first, second, response_partition_limit=limit, cursor=cursor)
            if not (cursor := reply["next_cursor"]):
                break
    for limit in (0, -1):
        _page(s, first, response_partition_limit=limit)
    for name, index in ((second, 1), (second, 9), (second, -1), (third, 0)):
        _page(s, first, second, cursor={"topic_name": name, "partition_index": index})
    _page(s, cursor={"topic_name": second, "partition_index": 1})


def a_topic_grows(s: Side) -> None:
    topic = s.topic()

    def grow(version: int, validate_only: bool = False, **changes: Any) -> None:
        topics = [{"name": topic, "count": 2 + version, "assignments": None} | changes]
        s.call(
            "CreatePartitions",
            version,
            topics=topics,
            timeout_ms=20_000,
            validate_only=validate_only,
        )

    misplaced: list[list[list[int]]] = [[[9]], [[1], [1]], [[1, 1]], [[]], []]
    for version in SERVED["CreatePartitions"]:
        grow(version, name="missing")
        for count in (1 + version, 0, -1):
            grow(version, count=count)
        for ids in misplaced:
            grow(version, assignments=[{"broker_ids": each} for each in ids])
        grow(version, validate_only=True)
        grow(version, assignments=[{"broker_ids": [1]}] if version % 2 else None)
        s.settle()
        s.metadata(topic)
    twice = [{"name": topic, "count": 9, "assignments": None}] * 2
    s.every("CreatePartitions", topics=twice, timeout_ms=20_000)


def a_topic_is_deleted_and_its_name_reused(s: Side) -> None:
    name = s.name("topic")
    for version in SERVED["DeleteTopics"]:
        by_id = [{"topic_id": s.id_of(s.topic(name=name))}]
        for _ in range(2):
            s.call("DeleteTopics", version, topic_names=[name], topics=by_id, timeout_ms=20_000)
        s.settle()
        s.metadata(name)
    s.call("DeleteTopics", 6, topics=[{"name": s.topic(name=name)}], timeout_ms=20_000)


def bad_deletions(s: Side) -> None:
    topic = s.topic()
    for names in ([], ["a b"], [topic, topic]):
        s.every("DeleteTopics", until=5, topic_names=names, timeout_ms=20_000)
    by_id = {"topic_id": s.id_of(topic)}
    for topics in (
        [{"topic_id": UNKNOWN_ID}],
        [{"topic_id": NO_ID}],
        [by_id | {"name": topic}],
        [by_id, by_id],
        [by_id, {"name": topic}],
    ):
        s.call("DeleteTopics", 6, topics=topics, timeout_ms=20_000)
    s.metadata(topic)
