"""Fetch without sessions, and the look-ups of offsets."""

from blackbox.protocol import SERVED, UNKNOWN_ID
from harness.batches import batch
from harness.codec import Message
from harness.raw import fetch_request

from ..records import EVENTS, fetch
from ..side import Side


def _filled(s: Side, partitions: int = 1) -> str:
    topic = s.topic(partitions)
    for partition in range(partitions):
        s.quiet.append(topic, EVENTS[:9], partition, per_batch=3)
    return topic


def _asking(s: Side, topic: str, **partition: int) -> list[Message]:
    asked = {"partition_max_bytes": 1 << 20} | partition
    return [{"topic": topic, "topic_id": s.id_of(topic), "partitions": [asked]}]


def _look_up(s: Side, topic: str, *partitions: Message, since: int = 0) -> None:
    topics = [{"name": topic, "partitions": list(partitions)}]
    s.every("ListOffsets", since=since, replica_id=-1, topics=topics)


def from_each_offset_in_every_version(s: Side) -> None:
    topic = _filled(s)
    s.delete_records(topic, 1)
    for offset in (-1, 0, 1, 5, 9, 10):
        for level in (0, 1):
            s.every("Fetch", topics=_asking(s, topic, fetch_offset=offset), isolation_level=level)


def wrong_places_and_epochs(s: Side) -> None:
    topic = _filled(s)
    waiting = {"min_bytes": 1, "max_wait_ms": 60_000}
    for partition in (7, -1):
        s.every("Fetch", topics=_asking(s, topic, partition=partition), **waiting)
    for epoch in (0, 3, -2):
        s.every("Fetch", since=9, topics=_asking(s, topic, current_leader_epoch=epoch), **waiting)
    for name in ("missing", "a b"):
        missing = _asking(s, topic)[0] | {"topic": name, "topic_id": UNKNOWN_ID}
        s.every("Fetch", topics=[missing, *_asking(s, topic, fetch_offset=9)])
    s.every("Fetch", topics=[], **waiting)


def divergence(s: Side) -> None:
    topic = _filled(s)
    for offset, epoch in ((9, 0), (15, 0), (3, 1), (-1, 0)):
        topics = _asking(s, topic, fetch_offset=offset, last_fetched_epoch=epoch)
        s.every("Fetch", since=12, topics=topics)


def only_the_first_partition_with_data_may_exceed_the_limits(s: Side) -> None:
    topic = _filled(s, 3)
    first, second = (len(batch(EVENTS[at : at + 3])) for at in (0, 3))
    for limit in (0, 1, first, first + second):
        fetch(s, topic, {0: 9, 2: 0, 1: 0}, partition_max_bytes=limit)
        fetch(s, topic, {0: 9, 2: 0, 1: 0}, max_bytes=limit)


def a_limit_in_the_middle_of_a_batch(s: Side) -> None:
    fetch(s, _filled(s), {0: 0}, partition_max_bytes=len(batch(EVENTS[:3])) + 100)


def odd_numbers(s: Side) -> None:
    topic = _filled(s)
    for options in ({"max_wait_ms": -1}, {"min_bytes": -1}):
        fetch(s, topic, {0: 6}, **options)
    fetch(s, topic, {0: 6}, min_bytes=1 << 20, max_wait_ms=20)


def negative_limits(s: Side) -> None:
    topic = _filled(s)
    fetch(s, topic, {0: 6}, max_bytes=-1)
    fetch(s, topic, {0: 6}, partition_max_bytes=-1)


def a_repeated_partition(s: Side) -> None:
    topic = _filled(s)
    s.call("Fetch", 12, topics=_asking(s, topic) + _asking(s, topic, fetch_offset=6))


def a_long_poll_is_woken(s: Side) -> None:
    topic, reader = s.topic(2), s.connect()
    reader.send("Fetch", 12, **fetch_request(topic, {0: 0, 1: 0}, max_wait_ms=60_000))
    s.append(topic, EVENTS[:2], partition=1)
    reader.receive()


def zstd_needs_version_10(s: Side) -> None:
    for configs in ({}, {"compression.type": "zstd"}):
        topic = s.topic(configs=configs)
        s.produce(topic, batch(EVENTS[:2], "zstd"))
        s.every("Fetch", until=10, topics=_asking(s, topic))


def offsets_by_time_and_sentinel(s: Side) -> None:
    topic = s.topic(2)
    times = [50, 20, 90, 90, 10, 70]
    s.append(
        topic, [e._replace(timestamp=t) for e, t in zip(EVENTS, times, strict=False)], per_batch=2
    )
    for _ in range(2):
        for target in (*range(-7, 1), 20, 50, 51, 90, 91):
            _look_up(s, topic, *({"partition_index": p, "timestamp": target} for p in (0, 1)))
        s.delete_records(topic, 1)


def bad_look_ups(s: Side) -> None:
    topic = _filled(s)
    _look_up(s, "missing", {"timestamp": -1})
    _look_up(s, topic, {"timestamp": -1, "partition_index": 7})
    _look_up(s, topic, {"timestamp": -1}, {"timestamp": -2})
    _look_up(s, topic)
    for epoch in (0, 3, -2):
        _look_up(s, topic, {"timestamp": -1, "current_leader_epoch": epoch}, since=4)


def ends_of_epochs(s: Side) -> None:
    for topic in (_filled(s), s.topic(), "missing"):
        for asked in (
            *({"leader_epoch": epoch} for epoch in (-1, 0, 1)),
            *({"current_leader_epoch": epoch} for epoch in (0, 3, -2)),
            {"partition": 7},
        ):
            topics = [{"topic": topic, "partitions": [asked]}]
            s.every("OffsetForLeaderEpoch", replica_id=-1, topics=topics)


def records_are_deleted(s: Side) -> None:
    compacted = s.topic(configs={"cleanup.policy": "compact"})
    both = s.topic(configs={"cleanup.policy": "compact,delete"})
    for version in SERVED["DeleteRecords"]:
        topic = _filled(s)
        for name, partition, before in (
            *((topic, 0, offset) for offset in (4, 2, 10, -2, -1)),
            (topic, 7, 0),
            ("missing", 0, 0),
            (compacted, 0, 0),
            (both, 0, 0),
        ):
            asked = {"partition_index": partition, "offset": before}
            topics = [{"name": name, "partitions": [asked]}]
            s.call("DeleteRecords", version, topics=topics, timeout_ms=20_000)
            s.list_offset(topic, -2)
