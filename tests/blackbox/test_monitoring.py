"""What monitoring tools, web consoles and `tierlog status` ask."""

import pytest

from harness.errors import Error
from harness.events import events
from harness.raw import checked
from harness.wait import wait_until

from .test_cli import Cli

EVENTS = list(events(30))
AGE = "tierlog_oldest_unuploaded_record_age_seconds"


def describe_page(raw, names, limit, cursor=None):
    topics = [{"name": name} for name in names]
    return raw.call(
        "DescribeTopicPartitions", 0, topics=topics, response_partition_limit=limit, cursor=cursor
    )


@pytest.mark.parametrize("limit", [1, 2, 3, 100])
def test_pages_of_partitions_cover_each_once(raw, limit):
    sizes = {raw.create_topic(partitions=count): count for count in (3, 1, 4)}
    found, cursor = [], None
    while cursor or not found:
        page = describe_page(raw, sizes, limit, cursor)
        rows = [(t["name"], p["partition_index"]) for t in page["topics"] for p in t["partitions"]]
        assert 1 <= len(rows) <= limit
        found, cursor = found + rows, page["next_cursor"]
    assert found == [(name, index) for name in sorted(sizes) for index in range(sizes[name])]


def test_unknown_topics_and_stray_cursors_are_named(raw, topic):
    def codes(names, cursor=None):
        return [row["error_code"] for row in describe_page(raw, names, 10, cursor)["topics"]]

    expected = [Error.INVALID_TOPIC_EXCEPTION, Error.UNKNOWN_TOPIC_OR_PARTITION, Error.NONE]
    assert codes([topic, "missing", "a b"]) == expected
    assert codes([topic], {"topic_name": "other", "partition_index": 0}) == [Error.INVALID_REQUEST]
    assert codes([topic], {"topic_name": topic, "partition_index": -1}) == [Error.INVALID_REQUEST]


def test_the_server_bounds_a_page_of_all_topics(new_server):
    server = new_server({"max.request.partition.size.limit": 3}).start()
    for name in ("b", "a"):
        server.raw.create_topic(partitions=2, name=name)
    page = describe_page(server.raw, [], 100)
    assert [(row["name"], len(row["partitions"])) for row in page["topics"]] == [("a", 2), ("b", 1)]
    assert page["next_cursor"] == {"topic_name": "b", "partition_index": 1}


def test_security_is_off_and_nothing_is_reassigned(raw):
    everything = dict.fromkeys(
        ["resource_type_filter", "pattern_type_filter", "operation", "permission_type"], 1
    )
    reply = raw.call("DescribeAcls", 3, **everything)
    assert (reply["error_code"], reply["resources"]) == (Error.SECURITY_DISABLED, [])
    assert checked(raw.call("ListPartitionReassignments", 0, topics=None))["topics"] == []


def test_the_only_reassignment_is_to_where_a_partition_is(raw, topic):
    def reassign(index, replicas):
        topics = [{"name": topic, "partitions": [{"partition_index": index, "replicas": replicas}]}]
        reply = checked(raw.call("AlterPartitionReassignments", 0, timeout_ms=5000, topics=topics))
        return reply["responses"][0]["partitions"][0]["error_code"]

    assert reassign(0, [1]) == Error.NONE
    assert reassign(0, None) == Error.NO_REASSIGNMENT_IN_PROGRESS
    assert reassign(1, [1]) == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert {reassign(0, it) for it in ([], [2], [1, 1])} == {Error.INVALID_REPLICA_ASSIGNMENT}


def test_lag_is_a_metric_whatever_the_group_is_called(server):
    topic = server.raw.create_topic()
    server.raw.append(topic, EVENTS)
    checked(server.raw.commit("plain", topic, 30))
    checked(server.raw.commit('a"} 1\nb\\\x1b[2J\r', topic, 12))
    lags = {name: value for name, value in server.metrics().items() if "group_lag" in name}
    sample = f'tierlog_group_lag_records{{{{group="{{}}",topic="{topic}",partition="0"}}}}'.format
    assert lags == {sample("plain"): 0, sample(r"a\"} 1\nb\\\\u{1b}[2J\\u{d}"): 18}


def test_status_shows_what_a_lost_disk_would_cost(proxied, proxy):
    server = proxied()
    cli = Cli(server.address)
    topic = server.raw.create_topic({"segment.bytes": 4096})
    local = server.raw.create_topic({"remote.storage.enable": "false"})
    server.flush()
    assert cli.json("status")["oldest_pending"] is None and server.metric(AGE) == 0
    assert b"Not yet uploaded  nothing" in cli("status")

    outage = proxy.fail()
    server.raw.append(topic, EVENTS, per_batch=5)
    wait_until(lambda: server.get("/v1/status")["troubles"], "an upload to fail")
    status = cli.json("status")
    assert (status["role"], status["bucket_is_up"]) == ("owner", False)
    assert status["untiered_topics"] == [local]
    assert status["pending_upload_bytes"] == server.partition(topic)["local_bytes"]
    assert 0 < status["upload_backlog_bytes"] < status["pending_upload_bytes"]
    assert status["oldest_pending"]["topic"] == topic
    # The records' own timestamps are years old.
    assert 0 < status["oldest_pending"]["age_ms"] / 1000 <= server.metric(AGE) < 3600
    text = cli("status").decode()
    assert "NOT ANSWERING" in text and f"old, in {topic}-0" in text and local in text

    outage.lift()
    server.flush()
    status = cli.json("status")
    assert (status["bucket_is_up"], status["oldest_pending"]) == (True, None)
