"""AlterReplicaLogDirs moves a live partition between data directories."""

import itertools
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.disks import PretendDisk
from harness.errors import Error
from harness.events import blobs, events
from harness.raw import RawClient, checked, only
from harness.transactions import Producer
from harness.wait import wait_until

EVENTS = list(events(300))
SMALL_SEGMENTS = {"segment.bytes": 16384}
needs_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="strace and LD_PRELOAD are Linux's"
)


def ask_to_move(server, topic, target, partition=0):
    dirs = [{"path": str(target), "topics": [{"name": topic, "partitions": [partition]}]}]
    reply = server.raw.call("AlterReplicaLogDirs", 2, dirs=dirs)
    return only(only(reply["results"])["partitions"])["error_code"]


def replicas(server, topic, partition=0):
    """Each directory that DescribeLogDirs finds the partition in, and if it is on its way there."""
    asked = [{"topic": topic, "partitions": [partition]}]
    return {
        result["log_dir"]: row["is_future_key"]
        for result in server.raw.call("DescribeLogDirs", 4, topics=asked)["results"]
        for rows in result["topics"]
        for row in rows["partitions"]
    }


def spare_copies(server):
    paths = (path for directory in server.data_dirs for path in directory.iterdir())
    return sorted(path.suffix for path in paths if path.suffix in (".incoming", ".outgoing"))


def wait_settled(server, topic, home, partition=0):
    wait_until(lambda: replicas(server, topic, partition) == {str(home): False}, "the move")
    wait_until(lambda: not spare_copies(server), "the spare copy to go")
    assert server.partition_dir(topic, partition).parent == home


def other_dir(server, topic, partition=0):
    home = server.partition_dir(topic, partition).parent
    return next(path for path in server.data_dirs if path != home)


def move(server, topic, partition=0):
    target = other_dir(server, topic, partition)
    assert ask_to_move(server, topic, target, partition) == Error.NONE
    wait_settled(server, topic, target, partition)


def test_writers_and_readers_notice_nothing_of_moves(new_server):
    server = new_server(data_dirs=2).start()
    topic = server.raw.create_topic(SMALL_SEGMENTS | {"local.retention.bytes": 65536})
    written, done = server.raw.append(topic, EVENTS), threading.Event()

    def write():
        with RawClient(server.address) as client:
            source = itertools.takewhile(lambda _: not done.is_set(), events(10**6, seed=1))
            return client.append(topic, source)

    def read():
        found = []
        with RawClient(server.address) as client:
            while not done.is_set():
                found += client.read(topic, len(found))
        return found

    with ThreadPoolExecutor() as pool:
        writing, reading = pool.submit(write), pool.submit(read)
        try:
            for _ in range(7):
                end = server.partition(topic)["end_offset"]
                move(server, topic)
                wait_until(lambda end=end: server.partition(topic)["end_offset"] > end, "a write")
        finally:
            done.set()
    written += writing.result()
    assert reading.result() == written[: len(reading.result())]
    assert server.partition(topic)["error"] is None
    server.restart(kill=True)
    assert server.raw.read(topic) == written
    server.offload(topic)
    assert server.raw.read(topic) == written


def test_transactions_and_group_offsets_move_with_their_partitions(new_server):
    server = new_server(data_dirs=2).start()
    topic, producer = server.raw.create_topic(), Producer(server.raw, "mover").init()
    producer.write(topic, EVENTS[:5])
    producer.abort()
    committed = producer.write(topic, EVENTS[5:10])
    checked(server.raw.commit("group", topic, 3))
    move(server, topic)
    for shard in range(len(server.partitions("__consumer_offsets"))):
        move(server, "__consumer_offsets", shard)
    assert server.raw.stable_offset(topic) == 6
    committed += producer.write(topic, EVENTS[10:15])
    producer.commit()
    server.restart(kill=True)
    assert server.raw.read_committed(topic) == committed
    assert server.raw.committed_offsets("group") == {(topic, 0): 3}


def test_a_move_shows_until_it_ends_and_can_be_taken_back(new_server, bucket, proxy):
    server = new_server(bucket=bucket.via(proxy.endpoint), data_dirs=2).start()
    topic = server.raw.create_topic({"segment.bytes": 4 << 20})
    # A move does not switch during an upload.
    hold = proxy.hold("PUT", r"\.log$")
    written = server.raw.append(topic, blobs(10))
    wait_until(lambda: proxy.requests("PUT", r"\.log$"), "an upload")
    home, target = server.partition_dir(topic).parent, other_dir(server, topic)
    assert ask_to_move(server, topic, target) == Error.NONE
    assert replicas(server, topic) == {str(home): False, str(target): True}
    written += server.raw.append(topic, EVENTS)
    assert ask_to_move(server, topic, home) == Error.NONE
    hold.lift()
    server.flush(topic)
    wait_settled(server, topic, home)
    assert server.raw.read(topic) == written


def test_a_topic_that_is_deleted_on_its_way_leaves_nothing(new_server, bucket, proxy):
    server = new_server(bucket=bucket.via(proxy.endpoint), data_dirs=2).start()
    topic, hold = server.raw.create_topic(SMALL_SEGMENTS), proxy.hold("PUT", r"\.log$")
    server.raw.append(topic, EVENTS)
    wait_until(lambda: proxy.requests("PUT", r"\.log$"), "an upload")
    assert ask_to_move(server, topic, other_dir(server, topic)) == Error.NONE
    wait_until(lambda: spare_copies(server), "the copy")
    server.raw.delete_topic(topic)
    server.raw.create_topic(name=topic)
    hold.lift()
    wait_until(lambda: not spare_copies(server), "the copy to go")
    assert server.raw.read(topic) == [] and len(replicas(server, topic)) == 1


def test_impossible_moves_are_refused_and_change_nothing(new_server):
    server = new_server(data_dirs=2).start()
    topic = server.raw.create_topic()
    written = server.raw.append(topic, EVENTS[:10])
    home, target = server.partition_dir(topic).parent, other_dir(server, topic)
    assert ask_to_move(server, topic, server.directory / "elsewhere") == Error.LOG_DIR_NOT_FOUND
    assert ask_to_move(server, topic, target, partition=1) == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert ask_to_move(server, "missing", target) == Error.UNKNOWN_TOPIC_OR_PARTITION
    (target / f"{topic}-0").mkdir()
    (target / f"{topic}-0" / "notes").write_text("mine")
    assert ask_to_move(server, topic, target) == Error.KAFKA_STORAGE_ERROR
    assert ask_to_move(server, topic, home) == Error.NONE
    assert replicas(server, topic) == {str(home): False}
    assert (target / f"{topic}-0" / "notes").read_text() == "mine"
    assert server.raw.read(topic) == written


def stopped_before_move(new_server):
    """A stopped server with a partition in its second directory."""
    server = new_server({"shutdown.flush.timeout.ms": 0}, data_dirs=2).start()
    topic = server.raw.create_topic(SMALL_SEGMENTS | {"remote.storage.enable": "false"})
    written = server.raw.append(topic, EVENTS)
    if server.partition_dir(topic).parent != server.data_dirs[1]:
        move(server, topic)
    server.stop()
    return server, topic, written


@contextmanager
def between_the_renames(new_server):
    """Holds a move to the first directory just after the original has been retired."""
    server, topic, written = stopped_before_move(new_server)
    disk = PretendDisk(server, 1)
    server.start()
    with disk.hanging("rename"):
        assert ask_to_move(server, topic, server.data_dirs[0]) == Error.NONE
        wait_until(lambda: spare_copies(server) == [".incoming", ".outgoing"], "the switch")
        yield server, topic, written, disk


def check_next_start(server, topic, written, home):
    server.kill()
    server.wrapper = []
    server.start()
    wait_settled(server, topic, server.data_dirs[home])
    written += server.raw.append(topic, EVENTS[:10])
    assert server.raw.read(topic) == written


@needs_linux
@pytest.mark.parametrize(
    ("calls", "path", "left", "home"),
    [("/^rename", "{topic}-0", [".incoming"], 1), ("unlinkat", None, [".outgoing"], 0)],
    ids=["before the switch", "after the switch"],
)
def test_a_crash_leaves_one_whole_copy(new_server, calls, path, left, home):
    server, topic, written = stopped_before_move(new_server)
    server.wrapper = ["strace", "-f", "-qq", "-o", str(server.directory / "trace")]
    server.wrapper += ["-e", f"trace={calls}", "-e", f"inject={calls}:signal=KILL"]
    if path is not None:
        server.wrapper += ["-P", str(server.data_dirs[1] / path.format(topic=topic))]
    server.start()
    assert ask_to_move(server, topic, server.data_dirs[0]) == Error.NONE
    wait_until(lambda: not server.running, "the crash")
    assert spare_copies(server) == left
    check_next_start(server, topic, written, home)


@needs_linux
def test_a_crash_between_the_renames_leaves_one_whole_copy(new_server):
    with between_the_renames(new_server) as (server, topic, written, _):
        server.kill()
    assert spare_copies(server) == [".incoming", ".outgoing"]
    check_next_start(server, topic, written, 0)


@needs_linux
def test_a_failed_switch_is_completed_by_the_next_start(new_server):
    with between_the_renames(new_server) as (server, topic, written, disk):
        disk.fail_syncs()
    wait_until(lambda: "gave up moving" in server.logs(), "the failure")
    assert server.raw.metadata(topic)["partitions"][0]["leader_id"] == -1
    assert spare_copies(server) == [".incoming", ".outgoing"]
    disk.repair()
    check_next_start(server, topic, written, 0)


@needs_linux
def test_a_switch_that_stalls_holds_up_only_reads_of_its_files(new_server):
    with between_the_renames(new_server) as (server, topic, written, _):
        assert server.raw.offset(topic, -1) == server.partition(topic)["end_offset"] == len(written)
        assert spare_copies(server) == [".incoming", ".outgoing"]
    assert server.raw.read(topic) == written


def test_an_empty_copy_in_another_directory_is_removed(new_server):
    server = new_server(data_dirs=2).start()
    topic = server.raw.create_topic()
    home, spare = server.partition_dir(topic), other_dir(server, topic) / f"{topic}-0"
    shutil.copytree(home, spare)
    written = server.raw.append(topic, EVENTS)
    server.stop()
    server.start()
    assert server.raw.read(topic) == written
    assert not spare.exists()
