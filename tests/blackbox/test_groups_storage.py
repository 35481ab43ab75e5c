"""What the group coordinator promises, against a slow or failing disk and the passing of time."""

import os
import signal
import socket
import sys

import psutil
import pytest

from harness.connection import Connection
from harness.errors import Error
from harness.groups import subscription
from harness.raw import RawClient, checked, error_codes, only
from harness.wait import wait_until

needs_strace = pytest.mark.skipif(sys.platform != "linux", reason="strace is Linux's")

GROUP, TOPIC = "d", "t"  # The group's name hashes to partition 0.
SEGMENT = f"__consumer_offsets-0/{0:020}.log"
SETTINGS = {
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1,
    "offsets.retention.check.interval.ms": 50,
    "shutdown.flush.timeout.ms": 0,
}


@pytest.fixture
def server(new_server):
    server = new_server(SETTINGS).start()
    server.raw.create_topic(partitions=2, name=TOPIC)
    checked(server.raw.commit(GROUP, TOPIC, 1))
    return server


def restart_traced(server, *options, file=SEGMENT):
    server.stop()
    server.wrapper = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", str(server.directory / "trace")]
    server.wrapper += ["-P", str(server.data_dirs[0] / file), *options]
    server.start()


def join_request(session_timeout_ms=60_000):
    return {
        "group_id": GROUP,
        "session_timeout_ms": session_timeout_ms,
        "rebalance_timeout_ms": 60_000,
        "protocol_type": "consumer",
        "protocols": [{"name": "range", "metadata": subscription([TOPIC])}],
    }


def settle_alone(raw, **options):
    joined = checked(raw.call("JoinGroup", 3, **join_request(**options)))
    member = {"group_id": GROUP} | {name: joined[name] for name in ("member_id", "generation_id")}
    checked(raw.call("SyncGroup", 3, **member))
    return member


def commit_request(offset, member=None, partition=0):
    row = {"partition_index": partition, "committed_offset": offset}
    request = {"group_id": GROUP, "topics": [{"name": TOPIC, "partitions": [row]}]}
    if member:
        request["member_id"] = member["member_id"]
        request["generation_id_or_member_epoch"] = member["generation_id"]
    return request


def state(raw):
    return only(raw.settled("DescribeGroups", 5, groups=[GROUP])["groups"])["group_state"]


@needs_strace
def test_only_heartbeats_are_answered_before_a_commit_is_synced(server):
    member = settle_alone(server.raw)
    server.settings["offsets.retention.check.interval.ms"] = 600_000
    delay = ["-e", "trace=fdatasync", "-e", "inject=fdatasync:delay_enter=2s"]
    restart_traced(server, *delay, file="tierlog.wal.0")
    segment = server.data_dirs[0] / SEGMENT
    size = segment.stat().st_size
    with RawClient(server.address) as writer, RawClient(server.address) as reader:
        writer.send("OffsetCommit", 8, **commit_request(2, member))
        wait_until(lambda: segment.stat().st_size > size, "the commit to be written")
        reader.send("OffsetFetch", 7, group_id=GROUP, topics=None)
        for _ in range(10):
            checked(server.raw.call("Heartbeat", 4, **member))
        assert not writer.has_reply() and not reader.has_reply()
        assert not error_codes(writer.receive())
        assert only(only(reader.receive()["topics"])["partitions"])["committed_offset"] == 2


@needs_strace
def test_a_failed_write_is_refused_retriably_and_forgotten(server):
    member = settle_alone(server.raw)
    writes = "write,writev,pwrite64,pwritev"
    restart_traced(server, "-e", f"trace={writes}", "-e", f"inject={writes}:error=ENOSPC")
    with RawClient(server.address) as newcomer:
        newcomer.send("JoinGroup", 3, **join_request())
        wait_until(lambda: state(server.raw) == "PreparingRebalance", "the newcomer to be parked")
        reply = server.raw.call("OffsetCommit", 8, **commit_request(2, member))
        assert error_codes(reply) == {Error.COORDINATOR_NOT_AVAILABLE}
        assert newcomer.receive()["error_code"] == Error.COORDINATOR_NOT_AVAILABLE
    assert server.raw.committed_offsets(GROUP) == {(TOPIC, 0): 1}
    checked(server.raw.settled("Heartbeat", 4, **member))


def test_an_offset_expires_only_once_its_topic_has_no_subscriber(server):
    member = settle_alone(server.raw)
    other = server.raw.create_topic()
    request = commit_request(2, member, partition=1)
    request["topics"].append({"name": other, "partitions": [{"committed_offset": 3}]})
    assert not error_codes(server.raw.call("OffsetCommit", 4, retention_time_ms=1, **request))
    server.restart(kill=True)
    kept = {(TOPIC, 0): 1, (TOPIC, 1): 2}
    wait_until(lambda: server.raw.committed_offsets(GROUP) == kept, "the other topic's to expire")

    checked(server.raw.call("LeaveGroup", 2, group_id=GROUP, member_id=member["member_id"]))
    wait_until(lambda: server.raw.committed_offsets(GROUP) == {(TOPIC, 0): 1}, "one more to expire")
    assert not error_codes(
        server.raw.call("OffsetCommit", 4, retention_time_ms=1, **commit_request(4))
    )
    wait_until(lambda: state(server.raw) == "Dead", "the group to go with its last offset")
    server.restart(kill=True)
    assert server.raw.call("ListGroups", 5)["groups"] == []


def test_a_member_that_died_with_the_server_times_out(server):
    settle_alone(server.raw, session_timeout_ms=1000)
    server.restart(kill=True)
    wait_until(lambda: state(server.raw) == "Empty", "its session to end")
    assert server.raw.committed_offsets(GROUP) == {(TOPIC, 0): 1}


def test_a_parked_join_does_not_hold_up_a_stop(server):
    member = settle_alone(server.raw)
    with RawClient(server.address) as newcomer:
        newcomer.send("JoinGroup", 3, **join_request())
        wait_until(lambda: state(server.raw) == "PreparingRebalance", "the newcomer to be parked")
        server.stop(timeout=30)
    server.start()
    checked(server.raw.call("Heartbeat", 4, **member))


def test_a_commit_that_its_client_gave_up_on_moves_no_offset_back(server):
    def abandoned_commit(offset):
        topics = [
            {"name": TOPIC, "partitions": [{"partition_index": 0, "committed_offset": offset}]}
        ]
        os.kill(server.pid, signal.SIGSTOP)
        wait_until(
            lambda: psutil.Process(server.pid).status() == psutil.STATUS_STOPPED, "the pause"
        )
        with Connection(server.address) as connection:
            connection.send("OffsetCommit", 9, group_id=GROUP, topics=topics)
            connection.socket.shutdown(socket.SHUT_WR)
            os.kill(server.pid, signal.SIGCONT)
            return error_codes(connection.receive())

    checked(server.raw.commit(GROUP, TOPIC, 10))
    assert abandoned_commit(5) == {Error.REQUEST_TIMED_OUT}
    assert server.raw.committed_offsets(GROUP) == {(TOPIC, 0): 10}
    # A client may commit and exit.
    assert not abandoned_commit(20)
    assert server.raw.committed_offsets(GROUP) == {(TOPIC, 0): 20}
    checked(server.raw.commit(GROUP, TOPIC, 5))
    assert server.raw.committed_offsets(GROUP) == {(TOPIC, 0): 5}
