"""Nodes that fail without dying: cut off from their peers, or on a disk that hangs or rots."""

import os
import signal
import socket
import sys
from contextlib import ExitStack

import pytest

from harness import HOST, tools
from harness.batches import batch
from harness.disks import PretendDisk
from harness.errors import Error
from harness.events import events
from harness.raw import checked, fetch_request, produce_request
from harness.registry import Registry, avro
from harness.routed import Routed
from harness.server import HttpError
from harness.wait import wait_until

from .logs import flipped
from .test_cli import Cli
from .test_cluster_replication import LONG_LEASE, STAY, on_disk, wait_identical

EVENTS = list(events(60))
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD and /proc")


def unreadiness(node):
    try:
        node.http("GET", "/ready")
    except HttpError as error:
        return str(error)
    return None


def test_a_node_that_is_cut_off_sends_its_clients_away_until_it_is_back(new_cluster):
    cluster = new_cluster(STAY, cuttable=True).start().wait_whole()
    topic, node = cluster.create_topic("t", [[1, 2, 3]], {"export.enable": "true"}), cluster[1]
    cluster.raw.append(topic, EVENTS[:20])
    cluster.isolate(1)
    assert "cut off" in wait_until(lambda: unreadiness(node), "the node to notice")

    refused = Error.NOT_LEADER_OR_FOLLOWER
    assert node.raw.produce(topic, batch(EVENTS), acks=1)["error_code"] == refused
    assert node.raw.fetch(topic, 0)["error_code"] == refused
    with node.connect() as client, pytest.raises(ConnectionError):
        wait_until(lambda: client.metadata(topic)["partitions"][0]["leader_id"] != -1, "a hang-up")
    with pytest.raises(HttpError):
        node.flush(topic)
    assert b"may be out of date" in Cli(node.address).run("export", "status", topic).stderr

    cluster.wait_for(topic, seen_by=2, leader_id=2)
    with Routed([cluster[2].address, cluster[3].address]) as others:
        others.append(topic, EVENTS[20:])
    cluster.heal()
    cluster.wait_whole()
    wait_until(lambda: not unreadiness(node), "the node to be ready")
    assert cluster.raw.read(topic) == EVENTS


def test_the_last_node_to_stop_uploads_although_it_is_cut_off(new_cluster, new_server):
    cluster = new_cluster(STAY).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3]])
    Registry(cluster[1]).register("t-value", avro(a="long"))
    cluster[1].post("/v1/flush")
    cluster.raw.append(topic, EVENTS)
    for number in (2, 3):
        cluster[number].stop()
    wait_until(lambda: unreadiness(cluster[1]), "the node to notice")
    cluster[1].stop()
    assert new_server(args=["--restore=always"]).start().raw.read(topic) == EVENTS


@linux
def test_hanging_writes_stall_nothing_else_and_end_in_a_failover(new_cluster):
    cluster = new_cluster(STAY | LONG_LEASE)
    disk, node = PretendDisk(cluster[1]), cluster[1]
    cluster.start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3]] * 12)
    cluster.raw.append(topic, EVENTS[:20])
    node.post("/v1/flush")
    with disk.hanging("write"), ExitStack() as stack:
        # More than there are threads for the network.
        writers = [stack.enter_context(node.connect()) for _ in range(12)]
        for index, writer in enumerate(writers):
            writer.send("Produce", 9, **produce_request(topic, batch(EVENTS[:1]), index))
        with node.connect() as client:
            assert client.read(topic)[:20] == EVENTS[:20]
        wait_until(lambda: cluster.placement(topic, seen_by=2)["leader_id"] == 2, "a failover", 90)
        wait_until(lambda: "has not returned" in node.logs(), "the directory to go offline")
        for writer in writers:
            with pytest.raises(ConnectionError):
                writer.receive()
        cluster.raw.append(topic, EVENTS[20:])
        assert cluster.raw.read(topic) == EVENTS
        os.kill(node.pid, signal.SIGTERM)
        wait_until(lambda: not node.running, "the node to stop", 60)


@linux
def test_a_second_signal_ends_a_stop_that_waits_for_the_disk(new_server):
    server = new_server()
    disk = PretendDisk(server)
    topic = server.start().raw.create_topic()
    server.raw.append(topic, EVENTS)
    with disk.hanging("write"), server.connect() as writer:
        writer.send("Produce", 9, **produce_request(topic, batch(EVENTS)))
        wait_until(lambda: server.metric("tierlog_requests_total", api="Produce") > 6, "the write")
        os.kill(server.pid, signal.SIGTERM)
        wait_until(lambda: unreadiness(server), "the stop to begin")
        os.kill(server.pid, signal.SIGTERM)
        wait_until(lambda: not server.running, "the server to end")
    assert server.status == 75


def with_two_disks(cluster):
    """Node 1 leads a partition on its first disk, and one on its second, which is in trouble."""
    cluster[1].data_dirs.append(cluster[1].directory / "second")
    cluster[1].data_dirs[1].mkdir()
    disk = PretendDisk(cluster[1], index=1)
    cluster.start().wait_whole().create_topic("t", [[1, 2, 3]] * 2)
    indexes = sorted(range(2), key=lambda it: "second" in str(cluster[1].partition_dir("t", it)))
    for index in indexes:
        cluster.raw.append("t", EVENTS[:20], index)
    return disk, *indexes


@linux
def test_fetches_that_hang_stall_no_other_disk_and_end_in_a_failover(new_cluster):
    cluster = new_cluster(STAY)
    (disk, sound, stuck), node = with_two_disks(cluster), cluster[1]
    with disk.hanging("send"), ExitStack() as stack:
        # More than there are threads for the network.
        for _ in range(os.cpu_count() + 2):
            stack.enter_context(node.connect()).send("Fetch", 12, **fetch_request("t", {stuck: 0}))

        def is_offline():
            node.raw.append("t", EVENTS[:1], sound)
            return "has not returned" in node.logs()

        wait_until(is_offline, "the directory to go offline", 90, 0.2)
        wait_until(lambda: cluster.placement("t", stuck, seen_by=2)["leader_id"] == 2, "a failover")
        assert cluster.placement("t", sound)["leader_id"] == 1


@linux
def test_a_change_that_waits_for_one_disk_holds_up_no_copying_from_another(new_cluster):
    cluster = new_cluster(STAY)
    (disk, sound, _), node = with_two_disks(cluster), cluster[1]
    with disk.hanging("sync"), cluster[2].connect() as admin:
        wanted = {"name": "new", "num_partitions": 8, "replication_factor": 3}
        admin.send("CreateTopics", 5, topics=[wanted], timeout_ms=60_000)
        wait_until(lambda: any(node.data_dirs[1].glob("new-*")), "the change to reach the disk")
        wait_until(
            lambda: not cluster[3].raw.metadata("new")["error_code"], "the others to have it"
        )
        node.raw.append("t", EVENTS, sound)
        assert "has not returned" not in node.logs()


@linux
def test_a_hanging_sync_ends_in_a_failover(new_cluster):
    cluster = new_cluster(STAY)
    disk = PretendDisk(cluster[1])
    cluster.start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3]], {"segment.ms": 100})
    with disk.hanging("sync"):
        checked(cluster.raw.produce(topic, batch(EVENTS[:20], producer_id=7, epoch=0, sequence=0)))
        wait_until(lambda: cluster.placement(topic, seen_by=2)["leader_id"] == 2, "a failover", 90)
        cluster.raw.append(topic, EVENTS[20:])
        cluster[2].flush(topic)
        assert cluster.raw.read(topic) == EVENTS


def test_a_leader_with_a_rotten_byte_copies_the_partition_from_a_follower(new_cluster):
    cluster = new_cluster(STAY).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3]])
    cluster.raw.append(topic, EVENTS)
    wait_identical(cluster, topic)
    (segment,), sound = cluster[1].segment_files(topic), on_disk(cluster[2], topic)
    with segment.open("r+b") as file:
        file.write(flipped(sound, len(sound) - 5))

    checked(cluster.raw.alter(topic, {"segment.ms": 100}))
    cluster.wait_for(topic, leader_id=2, isr_nodes=[1, 2, 3])
    assert cluster.raw.read(topic) == EVENTS
    cluster[2].stop()
    cluster.wait_for(topic, leader_id=1)
    assert cluster[1].raw.read(topic) == EVENTS


def test_a_node_of_another_release_is_turned_away_by_name(new_cluster):
    cluster = new_cluster().start().wait_whole()
    with socket.create_connection((HOST, cluster.peer_ports[1])) as stranger:
        stranger.sendall(b"tierlog peer 1\r\n")
        assert stranger.recv(32) == b""
    wait_until(lambda: "runs another release" in cluster[1].logs(), "the reason")


def test_a_flush_fails_once_the_followers_are_gone(new_cluster):
    cluster = new_cluster(STAY).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3]])
    cluster.raw.append(topic, EVENTS)
    for number in (2, 3):
        cluster[number].kill()
    # Until its lease ends, no other node can have led, and it may rightly vouch for the partition.
    wait_until(lambda: unreadiness(cluster[1]), "the end of the lease")
    with pytest.raises(HttpError, match=r"no controller|does not answer|cut off"):
        cluster[1].flush(topic)


def test_nodes_that_stop_together_leave_every_record_in_the_bucket(new_cluster, bucket, proxy):
    cluster = new_cluster(bucket=bucket.via(proxy.endpoint))
    proxy.delay(0.03)
    topic = cluster.start().wait_whole().create_topic("t", [[1, 2, 3], [2, 3, 1], [3, 1, 2]])
    for stops in range(1, 4):
        for partition in range(3):
            cluster.raw.append(topic, EVENTS, partition=partition)
        for number in cluster.nodes:
            cluster.signal(number, signal.SIGTERM)
        wait_until(lambda: not cluster.running(), "the stop", timeout=90)
        stored = [it for it in tools.verify(cluster[1])["partitions"] if it["topic"] == topic]
        assert [it["end_offset"] for it in stored] == [stops * len(EVENTS)] * 3
        cluster.start().wait_whole()


@pytest.mark.parametrize("is_controller", [True, False])
def test_a_stop_hands_nothing_to_a_node_that_has_just_died(new_cluster, is_controller):
    cluster = new_cluster(STAY).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3], [2, 3, 1], [3, 1, 2]])
    for partition in range(3):
        cluster.raw.append(topic, EVENTS, partition=partition)
        # Followers hear that a batch is committed with the next one.
        cluster.raw.append(topic, EVENTS[:1], partition=partition)
    controller = cluster.controller()
    dead = controller if is_controller else controller % 3 + 1
    cluster[dead].kill()
    for number in set(cluster.nodes) - {dead}:
        cluster.signal(number, signal.SIGTERM)
    wait_until(lambda: not cluster.running(), "the stop", timeout=90)
    stored = [it for it in tools.verify(cluster[1])["partitions"] if it["topic"] == topic]
    assert [it["end_offset"] >= len(EVENTS) for it in stored] == [True] * 3


@pytest.mark.parametrize("is_flushed", [True, False])
def test_a_follower_without_a_leader_says_whether_its_disk_is_needed(new_cluster, is_flushed):
    cluster = new_cluster(STAY | LONG_LEASE).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3]])
    cluster.raw.append(topic, EVENTS)
    if is_flushed:
        cluster[1].flush(topic)
    for number in (1, 2):
        cluster[number].kill()
    cluster[3].stop(uploads=is_flushed)
    assert ("no leader answers for t-0" in cluster[3].logs()) != is_flushed
