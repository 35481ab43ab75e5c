"""Every version of the APIs of group members and transactions, with every field checked."""

import pytest

from harness.errors import Error
from harness.events import events
from harness.expect import assert_reply, blank
from harness.raw import checked, only
from harness.transactions import Producer

from .protocol import NOT_ASKED, each_version, new_group, reply, unique

EVENTS = list(events(3))
CLIENT = {"client_id": "raw", "client_host": "/127.0.0.1"}


def join(raw, version, group):
    request = {
        "group_id": group,
        "session_timeout_ms": 60_000,
        "rebalance_timeout_ms": 60_000,
        "protocol_type": "connect",
        "protocols": [{"name": "default", "metadata": b"wish"}],
    }
    answer = raw.call("JoinGroup", version, **request)
    if version >= 4:
        assert answer["error_code"] == Error.MEMBER_ID_REQUIRED
        answer = raw.call("JoinGroup", version, member_id=answer["member_id"], **request)
    return answer


def sync(raw, version, member):
    shares = [{"member_id": member["member_id"], "assignment": b"share"}]
    protocol = {"protocol_type": "connect", "protocol_name": "default"}
    return raw.call("SyncGroup", version, assignments=shares, **protocol, **member)


@pytest.fixture
def member(raw):
    """Who the only member of a new classic group is. It has yet to sync."""
    group = new_group(raw)
    joined = checked(join(raw, 9, group))
    return {"group_id": group, "member_id": joined["member_id"], "generation_id": 1}


@each_version("JoinGroup")
def test_join_group(raw, version):
    answer = join(raw, version, new_group(raw))
    me = answer["member_id"]
    expected = reply(
        generation_id=1,
        protocol_type="connect",
        protocol_name="default",
        leader=me,
        skip_assignment=False,
        member_id=bool,
        members=[{"member_id": me, "group_instance_id": None, "metadata": b"wish"}],
    )
    assert_reply(answer, expected)


@each_version("SyncGroup")
def test_sync_group(raw, member, version):
    expected = reply(protocol_type="connect", protocol_name="default", assignment=b"share")
    assert_reply(sync(raw, version, member), expected)


@each_version("Heartbeat")
def test_heartbeat(raw, member, version):
    assert_reply(raw.call("Heartbeat", version, **member), reply())
    stale = raw.call("Heartbeat", version, **member | {"generation_id": 0})
    assert_reply(stale, reply(error_code=Error.ILLEGAL_GENERATION))


@each_version("LeaveGroup")
def test_leave_group(raw, member, version):
    me = {"member_id": member["member_id"]}
    answer = raw.call("LeaveGroup", version, group_id=member["group_id"], members=[me], **me)
    assert_reply(answer, reply(members=[me | {"group_instance_id": None, "error_code": 0}]))
    assert raw.call("Heartbeat", 4, **member)["error_code"] == Error.UNKNOWN_MEMBER_ID


@each_version("DescribeGroups")
def test_describe_groups(raw, member, version):
    checked(sync(raw, 5, member))
    described = CLIENT | {
        "member_id": member["member_id"],
        "group_instance_id": None,
        "member_metadata": b"wish",
        "member_assignment": b"share",
    }
    group = {
        "error_code": 0,
        "error_message": None,
        "group_id": member["group_id"],
        "group_state": "Stable",
        "protocol_type": "connect",
        "protocol_data": "default",
        "members": [described],
        "authorized_operations": NOT_ASKED,
    }
    answer = raw.call("DescribeGroups", version, groups=[member["group_id"]])
    assert_reply(answer, reply(groups=[group]))


@each_version("ListGroups")
def test_list_groups(raw, member, version):
    answer = raw.settled("ListGroups", version)
    answer["groups"] = [each for each in answer["groups"] if each["group_id"] == member["group_id"]]
    listed = {
        "group_id": member["group_id"],
        "protocol_type": "connect",
        "group_state": "CompletingRebalance",
        "group_type": "classic",
    }
    assert_reply(answer, reply(groups=[listed]))


@each_version("DeleteGroups")
def test_delete_groups(raw, topic, version):
    checked(raw.commit(group := unique("group"), topic, 1))
    for error in (Error.NONE, Error.GROUP_ID_NOT_FOUND):
        answer = raw.call("DeleteGroups", version, groups_names=[group])
        assert_reply(answer, reply(results=[{"group_id": group, "error_code": error}]))
    assert raw.committed_offsets(group) == {}


@each_version("OffsetDelete")
def test_offset_delete(raw, topic, version):
    checked(raw.commit(group := unique("group"), topic, 1))
    topics = [{"name": topic, "partitions": [{"partition_index": 0}]}]
    answer = raw.call("OffsetDelete", version, group_id=group, topics=topics)
    assert_reply(answer, reply(topics=accepted(topic)))
    assert raw.committed_offsets(group) == {}


def accepted(topic):
    return [{"name": topic, "partitions": [{"partition_index": 0, "error_code": 0}]}]


def subscribe(raw, version, group, topic):
    return raw.call(
        "ConsumerGroupHeartbeat",
        version,
        group_id=group,
        member_id="me",
        rebalance_timeout_ms=60_000,
        subscribed_topic_names=[topic],
        topic_partitions=[],
    )


# Kafka computes the first assignment in the background.
@pytest.mark.unlike_kafka
@each_version("ConsumerGroupHeartbeat")
def test_consumer_group_heartbeat(raw, topic, version):
    expected = reply(
        error_message=None,
        member_id="me",
        member_epoch=2,
        heartbeat_interval_ms=5000,
        assignment={"topic_partitions": [{"topic_id": raw.topic_id(topic), "partitions": [0]}]},
    )
    assert_reply(subscribe(raw, version, new_group(raw), topic), expected)


@pytest.mark.unlike_kafka
@each_version("ConsumerGroupDescribe")
def test_consumer_group_describe(raw, topic, version):
    checked(subscribe(raw, 1, group := new_group(raw), topic))
    owned = {"topic_id": raw.topic_id(topic), "topic_name": topic, "partitions": [0]}
    member = CLIENT | {
        "member_id": "me",
        "instance_id": None,
        "rack_id": None,
        "member_epoch": 2,
        "subscribed_topic_names": [topic],
        "subscribed_topic_regex": "",
        "assignment": {"topic_partitions": [owned]},
        "target_assignment": {"topic_partitions": [owned]},
        "member_type": 1,
    }
    described = {
        "error_code": 0,
        "error_message": None,
        "group_id": group,
        "group_state": "Stable",
        "group_epoch": 2,
        "assignment_epoch": 2,
        "assignor_name": "uniform",
        "members": [member],
        "authorized_operations": NOT_ASKED,
    }
    answer = raw.call("ConsumerGroupDescribe", version, group_ids=[group])
    assert_reply(answer, reply(groups=[described]))


@pytest.fixture
def producer(raw):
    return Producer(raw, unique("writer")).init()


@each_version("AddPartitionsToTxn")
def test_add_partitions_to_txn(raw, topic, producer, version):
    asked = producer.identity() | {"topics": [{"name": topic, "partitions": [0]}]}
    flat = {f"v3_and_below_{name}": value for name, value in asked.items()}
    answer = raw.call("AddPartitionsToTxn", version, transactions=[asked], **flat)
    added = {"partition_index": 0, "partition_error_code": 0}
    results = [{"name": topic, "results_by_partition": [added]}]
    batched = {"transactional_id": producer.transactional_id, "topic_results": results}
    expected = reply(results_by_topic_v3_and_below=results, results_by_transaction=[batched])
    assert_reply(answer, expected)
    assert producer.describe()["topics"] == [{"topic": topic, "partitions": [0]}]


@each_version("AddOffsetsToTxn")
def test_add_offsets_to_txn(raw, producer, version):
    answer = raw.call("AddOffsetsToTxn", version, group_id=new_group(raw), **producer.identity())
    assert_reply(answer, reply())
    assert only(producer.describe()["topics"])["topic"] == "__consumer_offsets"


@each_version("TxnOffsetCommit")
def test_txn_offset_commit(raw, topic, producer, version):
    sender = producer.identity() | {"group_id": new_group(raw)}
    if version < 5:
        checked(raw.call("AddOffsetsToTxn", 4, **sender))
    topics = [{"name": topic, "partitions": [{"committed_offset": 7}]}]
    answer = raw.call("TxnOffsetCommit", version, topics=topics, **sender)
    assert_reply(answer, reply(topics=accepted(topic)))
    assert raw.committed_offsets(sender["group_id"]) == {}
    producer.commit()
    assert raw.committed_offsets(sender["group_id"]) == {(topic, 0): 7}


@each_version("EndTxn")
@pytest.mark.parametrize("committed", [True, False])
def test_end_txn(raw, topic, producer, version, committed):
    producer.write(topic, EVENTS)
    answer = raw.call("EndTxn", version, committed=committed, **producer.identity())
    assert_reply(answer, reply(producer_id=producer.id, producer_epoch=1))
    producer.wait_for("CompleteCommit" if committed else "CompleteAbort")
    assert raw.read_committed(topic) == (EVENTS if committed else [])


@each_version("WriteTxnMarkers")
def test_write_txn_markers(raw, topic, producer, version):
    producer.write(topic, EVENTS)
    marker = {"producer_id": producer.id, "topics": [{"name": topic, "partition_indexes": [0]}]}
    answer = raw.call("WriteTxnMarkers", version, markers=[marker])
    assert_reply(answer, {"markers": [{"producer_id": producer.id, "topics": accepted(topic)}]})
    assert [batch.marker for batch in raw.read_batches(topic)] == [None, "abort"]
    assert raw.stable_offset(topic) == 4


@each_version("DescribeProducers")
def test_describe_producers(raw, topic, producer, version):
    producer.write(topic, EVENTS)
    active = {
        "producer_id": producer.id,
        "producer_epoch": 0,
        "last_sequence": 2,
        "last_timestamp": EVENTS[-1].timestamp,
        "coordinator_epoch": -1,
        "current_txn_start_offset": 0,
    }
    partition = {
        "partition_index": 0,
        "error_code": 0,
        "error_message": blank,
        "active_producers": [active],
    }
    answer = raw.call(
        "DescribeProducers", version, topics=[{"name": topic, "partition_indexes": [0]}]
    )
    assert_reply(answer, reply(topics=[{"name": topic, "partitions": [partition]}]))


@each_version("DescribeTransactions")
def test_describe_transactions(raw, topic, producer, version):
    producer.write(topic, EVENTS)
    state = producer.identity() | {
        "error_code": 0,
        "transaction_state": "Ongoing",
        "transaction_timeout_ms": producer.timeout_ms,
        "transaction_start_time_ms": lambda start: start > EVENTS[-1].timestamp,
        "topics": [{"topic": topic, "partitions": [0]}],
    }
    answer = raw.call(
        "DescribeTransactions", version, transactional_ids=[producer.transactional_id]
    )
    assert_reply(answer, reply(transaction_states=[state]))


@each_version("ListTransactions")
def test_list_transactions(raw, producer, version):
    filters = {"producer_id_filters": [producer.id], "state_filters": ["Empty", "Odd"]}
    state = producer.identity() | {"transaction_state": "Empty"}
    expected = reply(unknown_state_filters=["Odd"], transaction_states=[state])
    assert_reply(raw.settled("ListTransactions", version, **filters), expected)
