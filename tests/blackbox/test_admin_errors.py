"""Refusals of the admin and offset APIs, in every version and down to every field."""

import pytest

from harness.codec import NO_ID
from harness.errors import Error
from harness.events import events
from harness.expect import assert_reply, mentions, one_of, optional_text
from harness.raw import APPEND, BROKER, TOPIC, config_entries

from .protocol import NOT_ASKED, SERVED, UNKNOWN_ID, new_group, reply, unique

BAD_NAMES = ["", ".", "..", "a/b", "../../etc", "a b", "caffè", "line\nbreak", "nul\0", "x" * 250]
ASSIGNED = {"num_partitions": -1, "replication_factor": -1}


def assert_creation_refused(raw, changes, error, reason=bool, copies=1):
    asked = {"name": unique("refused"), "num_partitions": 1, "replication_factor": 1} | changes
    row = {
        "name": asked["name"],
        "topic_id": NO_ID,
        "error_code": error,
        "error_message": reason,
        "num_partitions": -1,
        "replication_factor": -1,
        "configs": one_of([], None),
    }
    for version in SERVED["CreateTopics"]:
        answer = raw.call("CreateTopics", version, topics=[asked] * copies)
        assert_reply(answer, reply(topics=[row]), f"v{version}")
    if error != Error.TOPIC_ALREADY_EXISTS:
        assert raw.metadata(asked["name"])["error_code"] != 0


@pytest.mark.parametrize("name", BAD_NAMES, ids=lambda name: ascii(name[:12]))
def test_bad_topic_names(raw, name):
    assert_creation_refused(raw, {"name": name}, Error.INVALID_TOPIC_EXCEPTION)
    assert raw.metadata(name, create=True)["error_code"] == Error.INVALID_TOPIC_EXCEPTION


def test_topic_names_that_are_taken(raw):
    name = raw.create_topic(name=unique("a.b"))
    assert_creation_refused(raw, {"name": name}, Error.TOPIC_ALREADY_EXISTS, mentions(name))
    twin = {"name": name.replace(".", "_")}
    assert_creation_refused(raw, twin, Error.INVALID_TOPIC_EXCEPTION, mentions(name))
    assert_creation_refused(raw, {}, Error.INVALID_REQUEST, copies=2)


@pytest.mark.parametrize(
    ("changes", "error", "word"),
    [
        ({"num_partitions": 0}, Error.INVALID_PARTITIONS, "partition"),
        (
            {"num_partitions": 2**31 - 1},
            one_of(Error.INVALID_PARTITIONS, Error.POLICY_VIOLATION),
            "partition",
        ),
        ({"replication_factor": 0}, Error.INVALID_REPLICATION_FACTOR, "replica"),
        ({"replication_factor": 3}, Error.INVALID_REPLICATION_FACTOR, "3"),
        ({"assignments": [{"broker_ids": [1]}]}, Error.INVALID_REQUEST, "assign"),
        (ASSIGNED | {"assignments": [{"broker_ids": [9]}]}, Error.INVALID_REPLICA_ASSIGNMENT, ""),
        (
            ASSIGNED | {"assignments": [{"partition_index": 1, "broker_ids": [1]}]},
            Error.INVALID_REPLICA_ASSIGNMENT,
            "",
        ),
    ],
)
def test_bad_topic_shapes(raw, changes, error, word):
    assert_creation_refused(raw, changes, error, mentions(word))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("retention.ms", "soon"),
        ("retention.ms", "-2"),
        ("retention.bytes", "9" * 30),
        ("segment.bytes", "1"),
        ("cleanup.policy", "shred"),
        ("no.such.setting", "1"),
    ],
)
def test_bad_configs_are_refused_with_the_reason(raw, topic, name, value):
    configs = config_entries({"segment.ms": 777_777, name: value})
    assert_creation_refused(raw, {"configs": configs}, Error.INVALID_CONFIG, mentions(name))
    for api in ("AlterConfigs", "IncrementalAlterConfigs"):
        assert_alter_refused(raw, api, topic, configs, Error.INVALID_CONFIG, mentions(name))
    assert raw.configs(topic)["segment.ms"]["value"] != "777777"


@pytest.mark.unlike_kafka
def test_a_misspelt_config_gets_the_nearest_name(raw, topic):
    assert "retention.ms" in raw.alter(topic, {"retension.ms": 1})["error_message"]


def assert_alter_refused(raw, api, topic, configs, error, reason=bool):
    resource = {"resource_type": TOPIC, "resource_name": topic}
    row = resource | {"error_code": error, "error_message": reason}
    for version in SERVED[api]:
        answer = raw.call(api, version, resources=[resource | {"configs": configs}])
        assert_reply(answer, reply(responses=[row]), f"{api} v{version}")


@pytest.mark.parametrize("api", ["AlterConfigs", "IncrementalAlterConfigs"])
def test_malformed_config_changes(raw, topic, api):
    entry = {"name": "retention.ms", "value": "1"}
    assert_alter_refused(raw, api, "missing", [entry], Error.UNKNOWN_TOPIC_OR_PARTITION)
    assert_alter_refused(raw, api, topic, [entry, entry], Error.INVALID_REQUEST)
    assert_alter_refused(raw, api, topic, [entry | {"value": None}], Error.INVALID_REQUEST)


def test_only_lists_can_be_appended_to(raw, topic):
    entry = {"name": "retention.ms", "value": "1", "config_operation": APPEND}
    assert_alter_refused(raw, "IncrementalAlterConfigs", topic, [entry], Error.INVALID_CONFIG)


@pytest.mark.parametrize(
    ("kind", "name", "error"),
    [
        (TOPIC, "missing", Error.UNKNOWN_TOPIC_OR_PARTITION),
        (TOPIC, "a b", Error.INVALID_TOPIC_EXCEPTION),
        (BROKER, "9", Error.INVALID_REQUEST),
        (BROKER, "x", Error.INVALID_REQUEST),
        (99, "x", Error.INVALID_REQUEST),
    ],
)
def test_describe_configs_errors(raw, kind, name, error):
    resource = {"resource_type": kind, "resource_name": name}
    row = resource | {"error_code": error, "error_message": optional_text, "configs": []}
    for version in SERVED["DescribeConfigs"]:
        answer = raw.call("DescribeConfigs", version, resources=[resource])
        assert_reply(answer, reply(results=[row]), f"v{version}")


@pytest.mark.parametrize(
    ("name", "topic_id", "since", "error"),
    [
        ("missing", NO_ID, 1, Error.UNKNOWN_TOPIC_OR_PARTITION),
        (None, UNKNOWN_ID, 6, Error.UNKNOWN_TOPIC_ID),
        ("both", UNKNOWN_ID, 6, Error.INVALID_REQUEST),
        (None, NO_ID, 6, Error.INVALID_REQUEST),
    ],
)
def test_delete_topics_errors(raw, name, topic_id, since, error):
    asked = {"name": name, "topic_id": topic_id}
    row = asked | {"error_code": error, "error_message": optional_text}
    for version in range(since, SERVED["DeleteTopics"].stop):
        answer = raw.call(
            "DeleteTopics", version, topic_names=[name], topics=[asked], timeout_ms=20_000
        )
        assert_reply(answer, reply(responses=[row]), f"v{version}")


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"name": "missing"}, Error.UNKNOWN_TOPIC_OR_PARTITION),
        ({"count": 1}, Error.INVALID_PARTITIONS),
        ({"count": -1}, Error.INVALID_PARTITIONS),
        ({"assignments": [{"broker_ids": [9]}]}, Error.INVALID_REPLICA_ASSIGNMENT),
        ({"count": 3, "assignments": [{"broker_ids": [1]}]}, Error.INVALID_REPLICA_ASSIGNMENT),
        pytest.param(
            {"count": 2**31 - 1},
            one_of(Error.INVALID_PARTITIONS, Error.POLICY_VIOLATION),
            marks=pytest.mark.unlike_kafka,
        ),
    ],
)
def test_create_partitions_errors(raw, topic, changes, error):
    asked = {"name": topic, "count": 2, "assignments": None} | changes
    row = {"name": asked["name"], "error_code": error, "error_message": optional_text}
    for version in SERVED["CreatePartitions"]:
        answer = raw.call("CreatePartitions", version, topics=[asked], timeout_ms=20_000)
        assert_reply(answer, reply(results=[row]), f"v{version}")
    assert len(raw.metadata(topic)["partitions"]) == 1


def test_delete_records_errors(raw, topic):
    raw.append(topic, events(10))
    for name, before, error in [
        (topic, 11, Error.OFFSET_OUT_OF_RANGE),
        (topic, -2, Error.OFFSET_OUT_OF_RANGE),
        ("missing", 0, Error.UNKNOWN_TOPIC_OR_PARTITION),
        (raw.create_topic({"cleanup.policy": "compact"}), 0, Error.POLICY_VIOLATION),
    ]:
        topics = [{"name": name, "partitions": [{"offset": before}]}]
        partition = {"partition_index": 0, "low_watermark": -1, "error_code": error}
        for version in SERVED["DeleteRecords"]:
            answer = raw.call("DeleteRecords", version, topics=topics, timeout_ms=20_000)
            assert_reply(answer, reply(topics=[{"name": name, "partitions": [partition]}]))
    assert raw.offset(topic, -2) == 0


@pytest.mark.parametrize(
    ("endpoint_type", "error"),
    [(2, Error.MISMATCHED_ENDPOINT_TYPE), (9, Error.UNSUPPORTED_ENDPOINT_TYPE)],
)
def test_describe_cluster_errors(raw, endpoint_type, error):
    expected = reply(
        error_code=error,
        error_message=bool,
        endpoint_type=1,
        cluster_id="",
        controller_id=-1,
        brokers=[],
        cluster_authorized_operations=NOT_ASKED,
    )
    for version in (1, 2):
        assert_reply(raw.call("DescribeCluster", version, endpoint_type=endpoint_type), expected)


def test_find_coordinator_of_an_unknown_kind(raw):
    nobody = {"node_id": -1, "host": "", "port": -1, "error_message": optional_text}
    row = nobody | {"key": "k", "error_code": Error.INVALID_REQUEST}
    for version in range(1, SERVED["FindCoordinator"].stop):
        answer = raw.call("FindCoordinator", version, key_type=9, key="k", coordinator_keys=["k"])
        assert_reply(answer, reply(**row, coordinators=[row]), f"v{version}")


def test_offset_commit_errors(raw, topic):
    group = new_group(raw)
    good = [{"name": topic, "partitions": [{"committed_offset": 1}]}]
    raw.call("OffsetCommit", 8, group_id=group, topics=good)
    member = {"generation_id_or_member_epoch": 3, "member_id": "stranger"}
    for name, changes, sender, error in [
        ("missing", {}, {}, Error.UNKNOWN_TOPIC_OR_PARTITION),
        (topic, {"partition_index": 9}, {}, Error.UNKNOWN_TOPIC_OR_PARTITION),
        (topic, {"committed_metadata": "x" * 4097}, {}, Error.OFFSET_METADATA_TOO_LARGE),
        (topic, {}, member, Error.UNKNOWN_MEMBER_ID),
    ]:
        topics = [{"name": name, "partitions": [{"committed_offset": 5} | changes]}]
        row = {"partition_index": changes.get("partition_index", 0), "error_code": error}
        for version in SERVED["OffsetCommit"]:
            answer = raw.call("OffsetCommit", version, group_id=group, topics=topics, **sender)
            assert_reply(answer, reply(topics=[{"name": name, "partitions": [row]}]), f"v{version}")
    (stored,) = raw.call("OffsetFetch", 7, group_id=group, topics=None)["topics"]
    assert [partition["committed_offset"] for partition in stored["partitions"]] == [1]
