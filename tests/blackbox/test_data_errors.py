"""Refusals on the data path, in every version and down to every field.

A client takes an offset of 0 in an error reply for an answer, so each must be -1.
"""

import time

import pytest

from harness.batches import CODECS, CONTROL, TRANSACTIONAL, batch, varint
from harness.codec import NO_ID
from harness.errors import Error
from harness.events import Event, events
from harness.expect import assert_reply, blank, one_of, optional_text
from harness.raw import fetch_request, produce_request

from .protocol import NOT_ASKED, SERVED, UNKNOWN_ID, new_group, node, reply

EVENTS = list(events(10))
GOOD = batch(EVENTS)

BAD_BATCHES = {
    "bad CRC": (GOOD[:-2] + b"?" + GOOD[-1:], Error.CORRUPT_MESSAGE),
    "unknown magic": (batch(EVENTS, magic=3), Error.CORRUPT_MESSAGE),
    "old magic": (batch(EVENTS, magic=1), Error.INVALID_RECORD),
    "empty": (b"", Error.INVALID_RECORD),
    "cut header": (GOOD[:30], Error.INVALID_RECORD),
    "cut records": (GOOD[:-5], Error.INVALID_RECORD),
    "two batches": (GOOD * 2, Error.INVALID_RECORD),
    "base offset": (GOOD[:7] + b"\1" + GOOD[8:], Error.INVALID_RECORD),
    "count too high": (batch(EVENTS, count=11), Error.INVALID_RECORD),
    "count too low": (batch(EVENTS, count=9), Error.INVALID_RECORD),
    "count zero": (batch(EVENTS, count=0), Error.INVALID_RECORD),
    "count huge": (batch(EVENTS, count=2**31 - 1), Error.INVALID_RECORD),
    "last offset delta": (batch(EVENTS, last_offset_delta=3), Error.INVALID_RECORD),
    "record length": (batch(EVENTS[:1], payload=varint(2**20) + b"abc"), Error.INVALID_RECORD),
    "control flag": (batch(EVENTS, flags=CONTROL), Error.INVALID_RECORD),
    "no sequence": (batch(EVENTS, producer_id=5, epoch=0), Error.INVALID_RECORD),
    "too large": (batch([Event(b"", bytes(1 << 20), 1)]), Error.MESSAGE_TOO_LARGE),
}


def named(raw, topic, key):
    metadata = raw.metadata(topic)
    return {key: topic, "topic_id": UNKNOWN_ID if metadata["error_code"] else metadata["topic_id"]}


def assert_produce_refused(raw, topic, data, error, *, versions=None, index=0, acks=-1, bad=()):
    name = named(raw, topic, "name")
    asked = name | {"partition_data": [{"index": index, "records": data}]}
    partition = {
        "index": index,
        "error_code": error,
        "base_offset": -1,
        "log_append_time_ms": -1,
        "log_start_offset": one_of(-1, 0),
        "record_errors": [{"batch_index": i, "batch_index_error_message": bool} for i in bad],
        "error_message": optional_text,
    }
    for version in versions or SERVED["Produce"]:
        answer = raw.call("Produce", version, acks=acks, timeout_ms=20_000, topic_data=[asked])
        expected = reply(responses=[name | {"partition_responses": [partition]}])
        assert_reply(answer, expected, f"v{version}")


@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_a_bad_batch_is_refused_whole(raw, topic, fault):
    assert_produce_refused(raw, topic, *BAD_BATCHES[fault])
    assert raw.produce(topic, GOOD)["base_offset"] == 0


@pytest.mark.unlike_kafka
@pytest.mark.parametrize(
    "data",
    [pytest.param(batch(EVENTS, c, payload=b"junk" * 9), id=c) for c in CODECS if c != "none"]
    + [
        pytest.param(batch(EVENTS, flags=7), id="unknown codec"),
        pytest.param(None, id="null"),
        pytest.param(GOOD + b"xx", id="trailing bytes"),
    ],
)
def test_an_unreadable_batch_is_blamed_on_the_batch(raw, topic, data):
    blame = one_of(Error.CORRUPT_MESSAGE, Error.INVALID_RECORD, Error.UNSUPPORTED_COMPRESSION_TYPE)
    assert_produce_refused(raw, topic, data, blame)
    assert raw.offset(topic, -1) == 0


def test_a_transactional_batch_outside_a_transaction_is_refused(raw, topic):
    data = batch(
        EVENTS, flags=TRANSACTIONAL, producer_id=raw.new_producer_id(), epoch=0, sequence=0
    )
    assert_produce_refused(raw, topic, data, Error.TRANSACTIONAL_ID_AUTHORIZATION_FAILED)
    assert raw.offset(topic, -1) == 0


def test_produce_to_the_wrong_place(raw, topic):
    unknown = Error.UNKNOWN_TOPIC_OR_PARTITION
    assert_produce_refused(raw, topic, GOOD, unknown, index=4)
    assert_produce_refused(raw, topic, GOOD, unknown, index=-1)
    assert_produce_refused(raw, "missing", GOOD, unknown, versions=range(3, 13))
    assert_produce_refused(raw, "missing", GOOD, Error.UNKNOWN_TOPIC_ID, versions=[13])


def test_produce_to_an_internal_topic(raw, topic):
    topics = [{"name": topic, "partitions": [{"committed_offset": 0}]}]
    raw.call("OffsetCommit", 8, group_id=new_group(raw), topics=topics)
    assert raw.metadata("__consumer_offsets")["is_internal"]
    assert_produce_refused(raw, "__consumer_offsets", GOOD, Error.INVALID_TOPIC_EXCEPTION)


def test_produce_with_unknown_acks(raw, topic):
    assert_produce_refused(raw, topic, GOOD, Error.INVALID_REQUIRED_ACKS, acks=2)


def test_zstd_needs_produce_7(raw, topic):
    error = Error.UNSUPPORTED_COMPRESSION_TYPE
    assert_produce_refused(raw, topic, batch(EVENTS, "zstd"), error, versions=range(3, 7))


def test_a_batch_larger_than_a_segment(raw):
    topic = raw.create_topic({"segment.bytes": 1 << 20, "max.message.bytes": 2 << 20})
    data = batch([Event(b"", bytes(1 << 20), 1)])
    assert_produce_refused(raw, topic, data, Error.RECORD_LIST_TOO_LARGE)


def test_the_records_at_fault_are_named(raw):
    topic = raw.create_topic({"cleanup.policy": "compact"})
    keyless = [EVENTS[0], EVENTS[1]._replace(key=None), EVENTS[2]]
    assert_produce_refused(raw, topic, batch(keyless), Error.INVALID_RECORD, bad=[1])
    tomorrow = EVENTS[2]._replace(timestamp=int(time.time() + 86_400) * 1000)
    early = batch([*EVENTS[:2], tomorrow])
    assert_produce_refused(raw, topic, early, Error.INVALID_TIMESTAMP, bad=[2])


def test_sequence_errors(raw, topic):
    producer = raw.new_producer_id()

    def numbered(epoch, sequence):
        return batch(EVENTS, producer_id=producer, epoch=epoch, sequence=sequence)

    assert raw.produce(topic, numbered(1, 0))["error_code"] == 0
    assert_produce_refused(raw, topic, numbered(1, 11), Error.OUT_OF_ORDER_SEQUENCE_NUMBER)
    assert_produce_refused(raw, topic, numbered(1, 5), Error.OUT_OF_ORDER_SEQUENCE_NUMBER)
    assert_produce_refused(raw, topic, numbered(2, 10), Error.OUT_OF_ORDER_SEQUENCE_NUMBER)
    assert_produce_refused(raw, topic, numbered(0, 10), Error.INVALID_PRODUCER_EPOCH)
    assert raw.produce(topic, numbered(2, 0))["base_offset"] == 10


@pytest.mark.parametrize("version", range(3))
def test_produce_before_version_3_closes_the_connection(raw, topic, version):
    raw.send("Produce", version, **produce_request(topic, GOOD))
    assert raw.is_closed_by_server()


@pytest.mark.parametrize(
    ("exists", "asked", "versions", "error"),
    [
        (True, {"fetch_offset": 11}, range(4, 19), Error.OFFSET_OUT_OF_RANGE),
        (True, {"fetch_offset": 2}, range(4, 19), Error.OFFSET_OUT_OF_RANGE),
        (True, {"fetch_offset": -1}, range(4, 19), Error.OFFSET_OUT_OF_RANGE),
        (True, {"partition": 3}, range(4, 19), Error.UNKNOWN_TOPIC_OR_PARTITION),
        (True, {"current_leader_epoch": 3}, range(9, 19), Error.UNKNOWN_LEADER_EPOCH),
        (False, {}, range(4, 13), Error.UNKNOWN_TOPIC_OR_PARTITION),
        (False, {}, range(13, 19), Error.UNKNOWN_TOPIC_ID),
    ],
)
def test_fetch_errors_end_the_wait(raw, topic, exists, asked, versions, error):
    raw.append(topic, EVENTS)
    raw.delete_records(topic, 3)
    name = named(raw, topic if exists else "missing", "topic")
    topics = [name | {"partitions": [{"fetch_offset": 5, "partition_max_bytes": 1000} | asked]}]
    partition = {
        "partition_index": asked.get("partition", 0),
        "error_code": error,
        "high_watermark": -1,
        "last_stable_offset": -1,
        "log_start_offset": -1,
        "aborted_transactions": blank,
        "preferred_read_replica": -1,
        "records": b"",
    }
    for version in versions:
        answer = raw.call("Fetch", version, topics=topics, min_bytes=1, max_wait_ms=600_000)
        expected = reply(session_id=0, responses=[name | {"partitions": [partition]}])
        assert_reply(answer, expected, f"v{version}")


def test_fetch_in_an_unknown_session(raw, topic):
    for version in range(7, 19):
        request = fetch_request(topic, {0: 0}, session_id=5, session_epoch=2)
        expected = reply(error_code=Error.FETCH_SESSION_ID_NOT_FOUND, session_id=0, responses=[])
        assert_reply(raw.call("Fetch", version, **request), expected, f"v{version}")


@pytest.mark.parametrize(
    ("exists", "asked", "since", "error"),
    [
        (False, [{}], 1, Error.UNKNOWN_TOPIC_OR_PARTITION),
        (True, [{"partition_index": 3}], 1, Error.UNKNOWN_TOPIC_OR_PARTITION),
        (True, [{"current_leader_epoch": 3}], 4, Error.UNKNOWN_LEADER_EPOCH),
        (True, [{"timestamp": -9}], 1, Error.UNSUPPORTED_VERSION),
        (True, [{}, {}], 1, Error.INVALID_REQUEST),
    ],
)
def test_list_offsets_errors(raw, topic, exists, asked, since, error):
    name = topic if exists else "missing"
    raw.append(topic, EVENTS)
    partition = {
        "partition_index": asked[0].get("partition_index", 0),
        "error_code": error,
        "timestamp": -1,
        "offset": -1,
        "leader_epoch": -1,
    }
    for version in range(since, SERVED["ListOffsets"].stop):
        topics = [{"name": name, "partitions": asked}]
        answer = raw.call("ListOffsets", version, replica_id=-1, topics=topics)
        rows = answer["topics"][0]["partitions"]
        expected = reply(topics=[{"name": name, "partitions": [partition] * max(1, len(rows))}])
        assert_reply(answer, expected, f"v{version}")


def test_offset_for_leader_epoch_errors(raw, topic):
    for name, current, error in [
        ("missing", -1, Error.UNKNOWN_TOPIC_OR_PARTITION),
        (topic, 3, Error.UNKNOWN_LEADER_EPOCH),
    ]:
        topics = [{"topic": name, "partitions": [{"current_leader_epoch": current}]}]
        partition = {"error_code": error, "partition": 0, "leader_epoch": -1, "end_offset": -1}
        for version in SERVED["OffsetForLeaderEpoch"]:
            answer = raw.call("OffsetForLeaderEpoch", version, replica_id=-1, topics=topics)
            assert_reply(answer, reply(topics=[{"topic": name, "partitions": [partition]}]))


@pytest.mark.parametrize(
    ("asked", "since", "error"),
    [
        ({"transactional_id": ""}, 0, Error.INVALID_REQUEST),
        ({"transactional_id": None, "producer_id": 4}, 3, Error.INVALID_REQUEST),
        (
            {"transactional_id": "t", "transaction_timeout_ms": 900_001},
            0,
            Error.INVALID_TRANSACTION_TIMEOUT,
        ),
    ],
)
def test_init_producer_id_errors(raw, asked, since, error):
    for version in range(since, SERVED["InitProducerId"].stop):
        expected = reply(error_code=error, producer_id=-1, producer_epoch=-1)
        assert_reply(raw.call("InitProducerId", version, **asked), expected, f"v{version}")


@pytest.mark.parametrize(
    ("asked", "since", "error"),
    [
        ({"name": "missing", "topic_id": NO_ID}, 4, Error.UNKNOWN_TOPIC_OR_PARTITION),
        ({"name": "../up", "topic_id": NO_ID}, 0, Error.INVALID_TOPIC_EXCEPTION),
        ({"name": None, "topic_id": UNKNOWN_ID}, 12, Error.UNKNOWN_TOPIC_ID),
    ],
)
def test_metadata_errors(raw, asked, since, error):
    row = asked | {
        "error_code": error,
        "is_internal": False,
        "partitions": [],
        "topic_authorized_operations": NOT_ASKED,
    }
    expected = reply(
        brokers=[node(raw)],
        cluster_id=bool,
        controller_id=node(raw)["node_id"],
        topics=[row],
        cluster_authorized_operations=NOT_ASKED,
    )
    for version in range(since, SERVED["Metadata"].stop):
        answer = raw.call("Metadata", version, topics=[asked], allow_auto_topic_creation=False)
        assert_reply(answer, expected, f"v{version}")
