"""Produce, and idempotent producers."""

import time
from typing import Any

from blackbox.protocol import UNKNOWN_ID
from harness.batches import CODECS, CONTROL, LOG_APPEND_TIME, batch, varint
from harness.events import Event
from harness.raw import produce_request

from ..records import EVENTS, fetch, inspect, producers
from ..side import Side

_TEN = EVENTS[:10]
_GOOD = batch(_TEN)


def _every(s: Side, topic: str, data: bytes | None, since: int = 0, **options: Any) -> None:
    request = produce_request(topic, data, **options)
    is_known = topic in s.transcript.topic_ids.values()
    request["topic_data"][0]["topic_id"] = s.id_of(topic) if is_known else UNKNOWN_ID
    s.every("Produce", since=since, **request)


def _numbered(
    s: Side, topic: str, producer: int, epoch: int, sequence: int, count: int = 2
) -> None:
    s.produce(topic, batch(EVENTS[:count], producer_id=producer, epoch=epoch, sequence=sequence))


def each_codec_in_every_version(s: Side) -> None:
    topic = s.topic()
    for codec in CODECS:
        _every(s, topic, batch(EVENTS[:2], codec))
    _every(s, topic, batch(EVENTS[:1]), acks=1)
    s.produce(topic, batch(EVENTS[:1]))
    fetch(s, topic, {0: 0})


def versions_that_are_only_advertised(s: Side) -> None:
    topic = s.topic()
    for version in range(3):
        s.call("Produce", version, **produce_request(topic, _GOOD))


def a_topic_chooses_the_codec(s: Side) -> None:
    producer = s.new_producer_id()
    for target in ("uncompressed", "gzip", "snappy", "lz4", "zstd"):
        topic = s.topic(configs={"compression.type": target})
        for number, codec in enumerate(CODECS):
            data = batch(EVENTS[:2], codec, producer_id=producer, epoch=0, sequence=2 * number)
            s.produce(topic, data)
        fetch(s, topic, {0: 0})


def a_topic_stamps_the_time(s: Side) -> None:
    topic = s.topic(configs={"message.timestamp.type": "LogAppendTime"})
    _every(s, topic, batch(EVENTS[:2]))
    producer = s.new_producer_id()
    for _ in range(2):
        _numbered(s, topic, producer, 0, 0)
    inspect(s, topic)
    s.list_offset(topic, 0)


def headers_that_are_corrected(s: Side) -> None:
    topic = s.topic()
    for codec in ("none", "gzip"):
        s.produce(topic, batch(EVENTS[:3], codec, max_timestamp=5))
        s.produce(topic, batch([Event(b"", b"", -1)], codec))
        s.produce(topic, batch(EVENTS[:2], codec, flags=LOG_APPEND_TIME))
    fetch(s, topic, {0: 0})


def bad_batches(s: Side) -> None:
    topic = s.topic()
    for data in (
        _GOOD[:-2] + b"?" + _GOOD[-1:],
        *(batch(_TEN, magic=magic) for magic in (1, 3)),
        *(b"", _GOOD[:30], _GOOD[:-5], _GOOD * 2),
        _GOOD[:7] + b"\1" + _GOOD[8:],
        *(batch(_TEN, count=count) for count in (11, 9, 0, 2**31 - 1)),
        batch(_TEN, last_offset_delta=3),
        batch(_TEN[:1], payload=varint(2**20) + b"abc"),
        batch(_TEN, flags=CONTROL),
        batch(_TEN, producer_id=5, epoch=0),
    ):
        _every(s, topic, data, since=12)
    s.list_offset(topic, -1)


def unreadable_batches(s: Side) -> None:
    topic = s.topic()
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        s.produce(topic, batch(_TEN, codec, payload=b"junk" * 9))
    s.produce(topic, batch(_TEN, flags=7))


def stray_bytes_after_a_batch(s: Side) -> None:
    s.produce(s.topic(), _GOOD + b"xx")


def a_producer_id_without_an_epoch(s: Side) -> None:
    _numbered(s, s.topic(), s.new_producer_id(), -1, 0)


def limits_of_a_topic(s: Side) -> None:
    _every(s, s.topic(configs={"max.message.bytes": 100}), _GOOD)
    roomy = s.topic(configs={"segment.bytes": 1 << 20, "max.message.bytes": 2 << 20})
    s.produce(roomy, batch([Event(b"", bytes(1 << 20), 1)]))
    inflating = s.topic(configs={"max.message.bytes": 1000, "compression.type": "uncompressed"})
    s.produce(inflating, batch([Event(b"", bytes(2000), 1)], "gzip"))
    _every(s, s.topic(configs={"min.insync.replicas": 2}), _GOOD, since=12)


def the_records_at_fault_are_named(s: Side) -> None:
    topic = s.topic(configs={"cleanup.policy": "compact"})
    keyless = EVENTS[1]._replace(key=None)  # type: ignore[arg-type]
    early = EVENTS[2]._replace(timestamp=int(time.time() + 86_400) * 1000)
    for codec in ("none", "lz4"):
        for faulty in ([keyless], [early], [keyless, early]):
            _every(s, topic, batch([EVENTS[0], *faulty], codec), since=7)
    _every(s, s.topic(configs={"message.timestamp.before.max.ms": 1000}), batch(EVENTS[:2]))


def wrong_places_and_acks(s: Side) -> None:
    topic = s.topic()
    for partition in (7, -1):
        _every(s, topic, _GOOD, partition=partition)
    for name in ("missing", "a b"):
        _every(s, name, _GOOD)
    _every(s, topic, _GOOD, acks=2)
    for internal in ("__consumer_offsets", "__transaction_state"):
        s.produce(internal, _GOOD)
    s.every("Produce", acks=1, topic_data=[])


def partitions_fail_separately(s: Side) -> None:
    topic = s.topic(2)
    data = [{"index": 0, "records": batch(_TEN, count=3)}, {"index": 1, "records": _GOOD}]
    s.call(
        "Produce",
        9,
        acks=-1,
        timeout_ms=20_000,
        topic_data=[{"name": topic, "partition_data": data}],
    )


def pipelined_requests_and_acks_0(s: Side) -> None:
    topic = s.topic()
    for data, acks in ((_GOOD, 0), (batch(_TEN, count=3), 1), (_GOOD, -1)):
        s.send("Produce", 9, **produce_request(topic, data, acks=acks))
    s.receive()
    s.receive()
    s.send("Produce", 9, **produce_request(topic, batch(_TEN, count=3), acks=0))
    s.is_closed_by_server()
    s.call("ApiVersions", 0)


def producer_ids_are_always_fresh(s: Side) -> None:
    earlier = s.new_producer_id()
    s.every("InitProducerId", transactional_id=None, producer_id=earlier, producer_epoch=0)


def the_last_five_batches_are_remembered(s: Side) -> None:
    topic, producer = s.topic(), s.new_producer_id()
    for sequence in (*range(0, 14, 2), 12, 4, 2, 0, 16, 13):
        _numbered(s, topic, producer, 0, sequence)
    _numbered(s, topic, producer, 0, 12, count=1)
    _numbered(s, topic, producer, 0, 12, count=3)
    _every(s, topic, batch(EVENTS[:2], producer_id=producer, epoch=0, sequence=99))
    producers(s, topic)


def epochs_of_an_idempotent_producer(s: Side) -> None:
    topic, producer = s.topic(), s.new_producer_id()
    for epoch, sequence in (
        (1, 0),
        (1, 2),
        (0, 4),
        (0, 0),
        (2, 4),
        (2, 0),
        (1, 2),
        (2, 2),
    ):
        _numbered(s, topic, producer, epoch, sequence)
    _every(s, topic, batch(EVENTS[:2], producer_id=producer, epoch=0, sequence=0))
    inspect(s, topic)


def an_unknown_producer_starts_anywhere_and_wraps(s: Side) -> None:
    topic = s.topic()
    s.append(topic, EVENTS[:1])
    for sequences in ((2**31 - 1, 1, 2**31 - 1), (2**31 - 2, 0), (77, 79)):
        producer = s.new_producer_id()
        for sequence in sequences:
            _numbered(s, topic, producer, 3, sequence)
    producers(s, topic)


def an_unknown_producer_on_an_empty_partition(s: Side) -> None:
    topic, producer = s.topic(), s.new_producer_id()
    _numbered(s, topic, producer, 0, 4)
    producers(s, topic)


def deleting_records_keeps_the_producer(s: Side) -> None:
    topic, producer = s.topic(), s.new_producer_id()
    _numbered(s, topic, producer, 0, 0)
    s.delete_records(topic, -1)
    for sequence in (0, 9, 2):
        _numbered(s, topic, producer, 0, sequence)
    producers(s, topic)
