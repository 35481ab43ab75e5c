"""Restore points: what a lost disk costs without a flush, and what they cost the bucket."""

import os
import shutil
import time
from contextlib import ExitStack

import pytest

from harness import tools
from harness.batches import batch
from harness.errors import Error
from harness.events import Event, events
from harness.proxy import FaultProxy
from harness.raw import EARLIEST, checked, produce_request, produced
from harness.registry import Registry, avro
from harness.server import HttpError
from harness.transactions import Producer
from harness.wait import wait_until

from .logs import ROUTINE_POINTS

EVENTS = list(events(120))
BUCKET = {"flush.policy": "bucket"}


def restored(new_server, old, **options):
    old.kill()
    return new_server(args=["--restore"], **options).start()


def test_a_lost_disk_costs_nothing_that_the_last_point_has(new_server, bucket):
    old = new_server(ROUTINE_POINTS).start()
    topic = old.raw.create_topic(partitions=3)
    written = [old.raw.append(topic, EVENTS[p::3], p) for p in range(3)]
    checked(old.raw.delete_records(topic, 15))
    checked(old.raw.commit("readers", topic, 30, partition=1))
    schema_id = Registry(old).register("t-value", avro(a="int"))
    idempotent = batch(EVENTS[:5], producer_id=old.raw.new_producer_id(), epoch=0, sequence=0)
    offset = checked(old.raw.produce(topic, idempotent, 2))["base_offset"]
    old.wait_restorable()
    assert not bucket.keys(f"topics/{topic}", ".log")
    assert old.metric("tierlog_restore_point_age_seconds") == 0
    assert "Restore point     current" in tools.output("status", "--server", old.address)

    new = restored(new_server, old)
    assert "The last restore point is of 20" in new.logs()
    assert new.raw.offset(topic, EARLIEST) == 15
    assert new.raw.read(topic, 15) == written[0][15:]
    assert new.raw.read(topic, partition=1) == written[1]
    assert new.raw.committed_offsets("readers") == {(topic, 1): 30}
    assert Registry(new).get("/subjects/t-value/versions/1")["id"] == schema_id
    assert checked(new.raw.produce(topic, idempotent, 2))["base_offset"] == offset
    assert new.raw.read(topic, partition=2) == written[2] + EVENTS[:5]


def test_an_open_transaction_holds_nothing_back_and_is_whole_either_way(new_server):
    old = new_server(ROUTINE_POINTS).start()
    first, second = old.raw.create_topic(), old.raw.create_topic()
    lasting, unfinished = Producer(old.raw, "lasting").init(), Producer(old.raw, "open").init()
    unfinished.write(first, EVENTS[:10])
    checked(unfinished.send_offset("never", first, 10))
    kept = lasting.write(first, EVENTS[10:20]) + old.raw.append(first, EVENTS[20:30])
    old.flush()
    lasting.write(second, EVENTS[30:40])
    checked(lasting.send_offset("stage", first, 7))
    lasting.commit()
    old.wait_restorable()

    new = restored(new_server, old)
    assert new.raw.read_committed(first) == kept
    assert new.raw.read_committed(second) == EVENTS[30:40]
    assert new.raw.committed_offsets("stage") == {(first, 0): 7}
    assert new.raw.committed_offsets("never") == {}


def test_a_transaction_that_was_committed_after_the_point_is_aborted_everywhere(
    new_server, bucket, proxy
):
    old = new_server(ROUTINE_POINTS, bucket=bucket.via(proxy.endpoint)).start()
    debits, credits = old.raw.create_topic(), old.raw.create_topic()
    producer = Producer(old.raw, "transfer").init()
    producer.write(debits, EVENTS[:10])
    old.wait_restorable()
    proxy.fail("PUT", "points/")
    producer.write(credits, EVENTS[:10])
    producer.commit()
    with pytest.raises(HttpError, match="Injected fault"):
        old.flush(debits)
    assert old.get("/v1/status")["restore_point_age_ms"] > 0

    new = restored(new_server, old)
    assert new.raw.read_committed(debits) == new.raw.read_committed(credits) == []
    assert new.raw.stable_offset(debits) == 11


def test_requests_follow_points_and_an_idle_service_makes_none(new_server, bucket, proxy):
    server = new_server(bucket=bucket.via(proxy.endpoint)).start()
    topic, urgent = server.raw.create_topic(partitions=200), server.raw.create_topic(BUCKET)
    server.raw.append(urgent, EVENTS[:1])
    proxy.forget_requests()
    for partition in range(200):
        server.raw.append(topic, EVENTS[:1], partition)
    server.raw.append(urgent, EVENTS[:1])
    assert [len(proxy.requests("PUT", key)) for key in ("", "tails/", "points/")] == [2, 1, 1]

    proxy.forget_requests()
    wait_until(lambda: len(proxy.requests("HEAD", "meta/")) >= 4, "two looks at the bucket")
    assert not proxy.requests("PUT") and not proxy.requests(key="points")


def test_tails_are_deleted_once_segments_have_their_records(new_server, bucket):
    server = new_server(ROUTINE_POINTS | {"bucket.delete.delay.ms": 0}).start()
    topic = server.raw.create_topic()
    server.raw.append(topic, EVENTS)
    server.wait_restorable()
    listed = tools.verify(server, "--deep")["restore_point"]
    assert listed["tails"] == len(bucket.keys("tails/")) > 0
    server.flush()
    wait_until(lambda: not bucket.keys("tails/"), "the tails to go")
    assert restored(new_server, server).raw.read(topic) == EVENTS


def test_a_backlog_is_uploaded_once(new_server, bucket, proxy):
    server = new_server(ROUTINE_POINTS, bucket=bucket.via(proxy.endpoint)).start()
    topic = server.raw.create_topic({"segment.bytes": 8 << 20})
    outage, now = proxy.fail("PUT"), int(time.time() * 1000)
    bulk = [Event(None, os.urandom(100_000), now) for _ in range(400)]
    server.raw.append(topic, bulk, per_batch=5)
    outage.lift()
    server.wait_restorable()
    server.wait_uploaded(topic)
    # A point may catch the last segment half written.
    assert sum(bucket.sizes().values()) < 100_000 * len(bulk) + (8 << 20)
    assert restored(new_server, server).raw.read(topic) == bulk


def test_a_damaged_tail_is_named_and_costs_only_its_partitions(new_server, bucket):
    old = new_server(ROUTINE_POINTS).start()
    hurt, sound = old.raw.create_topic(), old.raw.create_topic()
    old.raw.append(hurt, EVENTS, per_batch=len(EVENTS))
    old.wait_restorable()
    (key,) = bucket.keys("tails/")
    (run,) = tools.dump(key, *tools.bucket_flags(old))[0]["body"]["runs"]
    assert (run["base_offset"], run["end_offset"]) == (0, len(EVENTS))
    old.raw.append(sound, EVENTS)
    old.wait_restorable()
    old.kill()
    data = bucket.read(key)
    bucket.write(key, data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    assert tools.findings(old, "--deep") == [("damaged", key)]

    new = restored(new_server, old)
    assert new.raw.read(sound) == EVENTS
    assert key in new.partition(hurt)["error"]
    new.raw.append(sound, EVENTS)
    new.flush(sound)
    bucket.write(key, data)
    new.restart(kill=True)
    assert new.raw.read(hurt) == EVENTS


def test_with_the_bucket_policy_a_throw_away_disk_loses_nothing(new_server):
    server = new_server({"log.flush.policy": "bucket"}, args=["--restore=always"]).start()
    topic, trimmed = server.raw.create_topic(), server.raw.create_topic()
    for number in range(3):
        server.raw.append(topic, EVENTS[number::3])
        checked(server.raw.commit("readers", topic, number))
        producer = Producer(server.raw, "writer").init()
        producer.write(topic, EVENTS[:1])
        checked(producer.end(True))
        written = server.raw.read_committed(topic)
        server.raw.append(trimmed, EVENTS[:10])
        server.flush(trimmed)
        checked(server.raw.delete_records(trimmed, 10 * number + 5))
        server.lose_disk()
        assert server.start().raw.read_committed(topic) == written
        assert server.raw.committed_offsets("readers") == {(topic, 0): number}
        assert server.raw.offset(trimmed, EARLIEST) == 10 * number + 5
    assert len(written) == len(EVENTS) + 3


@pytest.mark.parametrize("acks", [1, -1])
def test_with_the_bucket_policy_nothing_is_acknowledged_without_it(new_server, bucket, proxy, acks):
    old = new_server({"bucket.poll.interval.ms": 3_600_000}, bucket=bucket.via(proxy.endpoint))
    topic = old.start().raw.create_topic(BUCKET)
    old.raw.append(topic, EVENTS)
    request = produce_request(topic, batch(EVENTS[:1]), acks=acks) | {"timeout_ms": 300}
    outage = proxy.fail()
    assert produced(old.raw.call("Produce", 9, **request))["error_code"] == Error.REQUEST_TIMED_OUT

    new = new_server(args=["--restore"]).start()
    with old.connect() as client:
        client.send("Produce", 9, **request | {"timeout_ms": 30_000})
        outage.lift()
        assert "taken over" in old.failure()
        assert client.is_closed_by_server() or produced(client.receive())["error_code"]
    assert new.raw.read(topic) == EVENTS


def test_a_cluster_is_restored_from_its_last_point(new_cluster, new_server):
    cluster = new_cluster(ROUTINE_POINTS).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3], [2, 3, 1], [3, 1, 2]])
    producer = Producer(cluster.raw, "writer").init()
    for partition in range(3):
        producer.write(topic, EVENTS, partition)
    checked(producer.end(True))
    for node in cluster.running():
        node.wait_restorable()

    new = restored(new_server, cluster)
    assert [new.raw.read_committed(topic, partition=index) for index in range(3)] == [EVENTS] * 3
    assert "took no part" not in new.logs()


def test_a_partition_without_a_leader_holds_nobody_up_and_is_named(new_cluster, new_server):
    cluster = new_cluster(ROUTINE_POINTS).start().wait_whole()
    topic = cluster.create_topic("t", [[1], [3]])
    cluster.raw.append(topic, EVENTS, partition=1)
    cluster[3].wait_restorable()
    cluster[3].kill()
    cluster.raw.append(topic, EVENTS)
    cluster.wait_for(topic, 1, leader_id=-1)
    checked(cluster.raw.alter(topic, BUCKET))
    cluster.raw.append(topic, EVENTS[:1])

    new = restored(new_server, cluster)
    assert "took no part in that point" in new.logs() and ": t-1." in new.logs()
    assert new.raw.read(topic) == EVENTS + EVENTS[:1]
    assert new.raw.read(topic, partition=1) == EVENTS


def test_an_unclean_election_starts_from_the_last_point(new_cluster):
    cluster = new_cluster(ROUTINE_POINTS).start().wait_whole()
    topic = cluster.create_topic("t", [[3]] * 4, {"unclean.leader.election.enable": "true"})
    for partition in range(4):
        cluster.raw.append(topic, EVENTS[:50], partition)
    cluster[3].flush(topic)
    for partition in range(4):
        cluster.raw.append(topic, EVENTS[50:], partition)
    cluster[3].wait_restorable()
    cluster[3].lose_disk()
    cluster.start([3])
    assert [cluster.raw.read(topic, partition=index) for index in range(4)] == [EVENTS] * 4


@pytest.mark.parametrize("is_away", [False, True])
def test_an_older_copy_of_the_disk_does_not_take_the_point_back(
    new_server, bucket, proxy, tmp_path, is_away
):
    server = new_server(ROUTINE_POINTS, bucket=bucket.via(proxy.endpoint)).start()
    topic, (disk,) = server.raw.create_topic(), server.data_dirs
    server.raw.append(topic, EVENTS[:50])
    server.wait_restorable()
    shutil.copytree(disk, tmp_path / "snapshot")
    server.raw.append(topic, EVENTS[50:])
    server.wait_restorable()
    server.lose_disk()
    shutil.copytree(tmp_path / "snapshot", disk)
    if is_away:
        outage = proxy.fail()
        server.start()
        outage.lift()
    assert "is an older copy" in (server.failure() if is_away else server.failed_start())
    assert restored(new_server, server).raw.read(topic) == EVENTS


def test_points_that_are_waited_for_list_few_tails(new_server):
    server = new_server(bucket=None).start()
    topic = server.raw.create_topic(BUCKET)
    server.raw.append(topic, events(540), per_batch=1)
    wait_until(lambda: server.partition(topic)["tiered_segments"], "an upload")
    server.raw.append(topic, EVENTS[:1])
    assert tools.verify(server)["restore_point"]["tails"] < 100


@pytest.mark.parametrize("is_controller", [False, True])
def test_a_node_whose_requests_hang_keeps_no_other_from_its_points(
    new_cluster, bucket, minio, is_controller
):
    with ExitStack() as stack:
        cluster, proxies = new_cluster(ROUTINE_POINTS), {}
        for number, node in cluster.nodes.items():
            proxies[number] = stack.enter_context(FaultProxy(minio.endpoint))
            node.bucket = bucket.via(proxies[number].endpoint)
        controller = cluster.start().wait_whole().controller()
        victim = controller if is_controller else controller % 3 + 1
        sound = victim % 3 + 1
        topic = cluster.create_topic("t", [[sound], [victim]])
        cluster[sound].flush()
        proxies[victim].hang()
        for partition in (1, 0):
            cluster.raw.append(topic, EVENTS, partition)
        cluster[sound].wait_restorable(timeout=60)
        assert cluster[victim].get("/v1/status")["restore_point_age_ms"] > 0
        assert tools.verify(cluster[sound])["restore_point"]["partitions_behind"] == 1
        proxies[victim].clear()
        cluster[victim].wait_restorable(timeout=60)
