"""Produce and Fetch, seen from a bare connection."""

import random
import time

import pytest

from harness.batches import CODECS, batch, split
from harness.errors import Error
from harness.events import Event, events
from harness.raw import RawClient, checked, fetch_request, fetched, only, produce_request, produced
from harness.wait import wait_until

from .protocol import unique

EVENTS = list(events(200))
FOREVER_MS = 600_000


def is_silent(client):
    return not client.has_reply(0.2)


@pytest.mark.parametrize("codec", CODECS)
def test_batches_are_stored_as_sent(raw, topic, codec):
    sent = [batch(EVENTS, codec), batch(EVENTS[:1], codec)]
    assert [raw.produce(topic, data)["base_offset"] for data in sent] == [0, 200]
    assert [stored.as_sent for stored in raw.read_batches(topic)] == sent
    assert raw.offset(topic, EVENTS[150].timestamp) == 150


@pytest.mark.parametrize("target", ["uncompressed", "gzip", "snappy", "lz4", "zstd"])
def test_a_topic_may_choose_the_codec(raw, target):
    topic = raw.create_topic({"compression.type": target})
    for codec in CODECS:
        checked(raw.produce(topic, batch(EVENTS, codec)))
    number = CODECS.get(target, CODECS["none"])[0]
    assert {stored.codec for stored in raw.read_batches(topic)} == {number}
    assert raw.read(topic) == EVENTS * len(CODECS)


def test_null_and_empty_are_kept_apart(raw, topic):
    odd = [Event(key, value, 5) for key in (None, b"") for value in (None, b"")]
    assert raw.append(topic, odd) == raw.read(topic)


def test_a_wrong_max_timestamp_is_corrected(raw, topic):
    checked(raw.produce(topic, batch(EVENTS, max_timestamp=EVENTS[0].timestamp)))
    assert raw.offset(topic, EVENTS[150].timestamp) == 150
    assert raw.read(topic) == EVENTS


def test_log_append_time(raw):
    topic = raw.create_topic({"message.timestamp.type": "LogAppendTime"})
    before = int(time.time() * 1000)
    stamp = checked(raw.produce(topic, batch(EVENTS, "lz4")))["log_append_time_ms"]
    assert before <= stamp <= time.time() * 1000
    assert raw.read(topic) == [event._replace(timestamp=stamp) for event in EVENTS]
    assert raw.offset(topic, before) == 0


def test_pipelined_requests_are_applied_and_answered_in_order(raw, topic):
    levels = random.Random(1).choices([0, 1, -1], k=199) + [-1]
    for event, acks in zip(EVENTS, levels, strict=True):
        raw.send("Produce", 9, **produce_request(topic, batch([event]), acks=acks))
    answered = [offset for offset, acks in enumerate(levels) if acks]
    assert [produced(raw.receive())["base_offset"] for _ in answered] == answered
    assert raw.read(topic) == EVENTS


def test_a_failed_request_does_not_cancel_those_behind_it(raw, topic):
    for data in (batch(EVENTS[:1]), batch(EVENTS, count=3), batch(EVENTS[1:2])):
        raw.send("Produce", 9, **produce_request(topic, data))
    raw.send("Fetch", 12, **fetch_request(topic, {0: 0}))
    assert [produced(raw.receive())["base_offset"] for _ in range(3)] == [0, -1, 1]
    assert only(fetched(raw.receive()))["high_watermark"] == 2


def test_partitions_of_one_request_fail_separately(raw):
    topic = raw.create_topic(partitions=2)
    data = [{"index": 0, "records": batch(EVENTS, count=3)}, {"index": 1, "records": batch(EVENTS)}]
    topics = [{"name": topic, "partition_data": data}]
    answer = raw.call("Produce", 9, acks=-1, timeout_ms=20_000, topic_data=topics)
    errors = {p["index"]: p["error_code"] for p in only(answer["responses"])["partition_responses"]}
    assert errors == {0: Error.INVALID_RECORD, 1: Error.NONE}
    assert (raw.read(topic, partition=0), raw.read(topic, partition=1)) == ([], EVENTS)


def test_an_error_under_acks_0_closes_the_connection(raw, topic):
    raw.send("Produce", 9, **produce_request(topic, batch(EVENTS, count=3), acks=0))
    assert raw.is_closed_by_server()


def test_acks_0_writes_outlive_their_connection(broker, raw, topic):
    with RawClient(broker.address) as hasty:
        for event in EVENTS:
            hasty.send("Produce", 9, **produce_request(topic, batch([event]), acks=0))
    wait_until(lambda: raw.offset(topic, -1) == len(EVENTS), "every write")
    assert raw.read(topic) == EVENTS


@pytest.mark.parametrize("acks", [0, 1, -1])
def test_a_long_poll_is_woken_by_an_append(broker, raw, acks):
    topic = raw.create_topic(partitions=3)
    with RawClient(broker.address) as reader:
        request = fetch_request(topic, {0: 0, 1: 0, 2: 0}, max_wait_ms=FOREVER_MS)
        reader.send("Fetch", 12, **request)
        assert is_silent(reader)
        raw.send("Produce", 9, **produce_request(topic, batch(EVENTS), partition=1, acks=acks))
        sizes = [len(partition["records"]) for partition in fetched(reader.receive())]
    assert sizes == [0, len(batch(EVENTS)), 0]


def test_a_long_poll_waits_for_min_bytes(broker, raw, topic):
    with RawClient(broker.address) as reader:
        request = fetch_request(topic, {0: 0}, max_wait_ms=FOREVER_MS, min_bytes=20_000)
        reader.send("Fetch", 12, **request)
        raw.append(topic, EVENTS[:10])
        assert is_silent(reader)
        raw.append(topic, EVENTS[10:], per_batch=200)
        assert len(split(only(fetched(reader.receive()))["records"])) == 2


def test_a_long_poll_ends_at_its_deadline_with_what_there_is(raw, topic):
    raw.append(topic, EVENTS[:10])
    began = time.monotonic()
    answer = raw.fetch(topic, 0, max_wait_ms=300, min_bytes=1 << 20)
    assert time.monotonic() - began > 0.25
    assert len(split(answer["records"])) == 1


def test_deleting_the_topic_ends_a_long_poll(broker, raw, topic):
    with RawClient(broker.address) as reader:
        reader.send("Fetch", 12, **fetch_request(topic, {0: 0}, max_wait_ms=FOREVER_MS))
        assert is_silent(reader)
        raw.delete_topic(topic)
        assert only(fetched(reader.receive()))["error_code"] != 0


def test_only_the_first_partition_with_data_may_exceed_the_limits(raw):
    topic = raw.create_topic(partitions=3)
    for partition in (1, 2):
        raw.append(topic, EVENTS[:20], partition)
    for limits in ({"partition_max_bytes": 10}, {"max_bytes": 10}):
        answer = raw.call("Fetch", 12, **fetch_request(topic, {0: 0, 2: 0, 1: 0}, **limits))
        counts = {p["partition_index"]: len(split(p["records"])) for p in fetched(answer)}
        assert counts == {0: 0, 2: 1, 1: 0}


def test_a_fetch_past_the_end_of_its_epoch_is_told_where_it_diverged(raw, topic):
    raw.append(topic, EVENTS[:10])
    request = fetch_request(topic, {0: 15}, max_wait_ms=FOREVER_MS)
    request["topics"][0]["partitions"][0]["last_fetched_epoch"] = 0
    answer = checked(only(fetched(raw.call("Fetch", 12, **request))))
    assert (answer["diverging_epoch"], answer["records"]) == ({"epoch": 0, "end_offset": 10}, b"")


def test_metadata_creates_a_topic_only_when_asked_to(raw):
    name = unique("auto")
    assert raw.metadata(name)["error_code"] == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert raw.metadata(name)["error_code"] == Error.UNKNOWN_TOPIC_OR_PARTITION
    raw.metadata(name, create=True)
    wait_until(lambda: len(raw.metadata(name)["partitions"]) == 1, "the topic")


def test_offsets_of_an_empty_partition(raw, topic):
    answers = {target: raw.offset(topic, target) for target in (-1, -2, -3, -4, -5, 0)}
    assert answers == {-1: 0, -2: 0, -3: -1, -4: 0, -5: -1, 0: -1}
    assert raw.epoch_end(topic, 0)["end_offset"] == 0
