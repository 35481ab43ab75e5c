"""Segments on disk: rolling, data directories and recovery."""

import random
import sys

import psutil
import pytest

from harness.batches import batch, split
from harness.events import blobs, events
from harness.raw import checked
from harness.server import HttpError
from harness.wait import holds_for, wait_until

from .logs import (
    SEGMENT_BYTES,
    SMALL_SEGMENTS,
    UNTIERED,
    base_offset,
    first_at_or_after,
    flipped,
    lookup,
    segment_keys,
)

EVENTS = list(events(420, jitter_ms=30))


def test_segments_roll_by_size_under_kafkas_names(server):
    topic = server.raw.create_topic(UNTIERED)
    server.raw.append(topic, EVENTS)
    files = server.segment_files(topic)
    assert len(files) > 5
    for path, following in zip(files, files[1:], strict=False):
        assert path.name == f"{split(path.read_bytes())[0].base_offset:020}.log"
        size, next_batch = path.stat().st_size, split(following.read_bytes())[0]
        assert size <= SEGMENT_BYTES < size + len(next_batch.data)
        assert path.with_suffix(".index").stat().st_size % 8 == 0
        assert path.with_suffix(".timeindex").stat().st_size % 12 == 0


@pytest.mark.parametrize("restart", [False, True], ids=["running", "after kill"])
def test_an_idle_partition_rolls_by_time_and_reaches_the_bucket(server, restart):
    topic = server.raw.create_topic({"segment.ms": 700})
    server.raw.append(topic, EVENTS[:10])
    if restart:
        server.restart(kill=True)
    wait_until(lambda: server.partition(topic)["tiered_end_offset"] == 10, "the idle tail")
    holds_for(1, lambda: len(server.segment_files(topic)) == 2, "an empty segment does not roll")


def test_record_timestamps_do_not_roll_segments(server):
    topic = server.raw.create_topic({"segment.ms": 600_000})
    server.raw.append(topic, events(50, step_ms=86_400_000), per_batch=1)
    assert len(server.segment_files(topic)) == 1


def test_partitions_spread_over_the_data_directories(new_server):
    server = new_server(data_dirs=3).start()
    topic = server.raw.create_topic(partitions=6)
    for partition in range(6):
        server.raw.append(topic, EVENTS[partition::6], partition)
    listed = server.raw.call("DescribeLogDirs", 4, topics=None)["results"]
    assert {entry["log_dir"] for entry in listed} == set(map(str, server.data_dirs))
    assert [len(list(path.glob(f"{topic}-*"))) for path in server.data_dirs] == [2, 2, 2]

    server.kill()
    server.data_dirs.reverse()
    server.data_dirs.append(server.directory / "added")
    server.start()
    assert [server.raw.read(topic, partition=p) for p in range(6)] == [
        EVENTS[p::6] for p in range(6)
    ]


def test_a_forgotten_data_directory_does_not_restart_its_partitions_from_zero(new_server):
    server = new_server({"shutdown.flush.timeout.ms": 0}, data_dirs=2).start()
    topic = server.raw.create_topic(partitions=2)
    for partition in range(2):
        server.raw.append(topic, EVENTS, partition)
    server.stop()
    forgotten = server.data_dirs.pop()
    server.start()
    (offline,) = (each for each in server.partitions(topic) if each["error"])
    assert "--data-dir" in offline["error"]
    assert server.raw.produce(topic, batch(EVENTS), offline["partition"])["error_code"] != 0
    assert server.raw.read(topic, partition=1 - offline["partition"]) == EVENTS
    server.data_dirs.append(forgotten)
    server.restart()
    assert [server.raw.read(topic, partition=p) for p in range(2)] == [EVENTS] * 2


@pytest.mark.parametrize("shared", [0, 1])
def test_each_data_directory_is_locked(new_server, shared):
    first = new_server(data_dirs=2).start()
    topic = first.raw.create_topic()
    first.raw.append(topic, EVENTS)
    second = new_server()
    second.data_dirs = [first.data_dirs[shared]]
    reason = second.failed_start()
    assert str(first.data_dirs[shared]) in reason and "another" in reason
    assert first.raw.read(topic) == EVENTS


NEXT_BATCH = len(EVENTS).to_bytes(8) + batch(EVENTS[:10])[8:]
TORN_TAILS = {
    "half a header": NEXT_BATCH[:20],
    "half a batch": NEXT_BATCH[:1000],
    "a hole in a batch": NEXT_BATCH[:500] + bytes(512) + NEXT_BATCH[1012:],
    "zeros": bytes(4096),
    "noise": random.Random(4).randbytes(3000),
    "a huge length": NEXT_BATCH[:8] + b"\x7f\xff\xff\xff" + NEXT_BATCH[12:],
}


@pytest.mark.parametrize("tail", TORN_TAILS)
def test_a_torn_tail_is_cut(server, tail):
    topic = server.raw.create_topic(SMALL_SEGMENTS)
    server.raw.append(topic, EVENTS)
    active = server.segment_files(topic)[-1]
    server.kill()
    intact = active.read_bytes()
    active.write_bytes(intact + TORN_TAILS[tail])
    server.start()
    assert active.read_bytes() == intact
    assert topic in server.logs()
    server.raw.append(topic, EVENTS[:10])
    server.offload(topic)
    assert server.raw.read(topic) == EVENTS + EVENTS[:10]


INDEX_DAMAGE = {
    "deleted": None,
    "emptied": lambda data: b"",
    "cut": lambda data: data[:-5],
    "zeroed": lambda data: bytes(len(data)),
    "noise": lambda data: random.Random(5).randbytes(len(data)),
    "one bit": lambda data: data and flipped(data, 7),
}


@pytest.mark.parametrize("suffix", [".index", ".timeindex"])
@pytest.mark.parametrize("damage", INDEX_DAMAGE)
def test_damaged_indexes_change_no_answer(server, suffix, damage):
    topic = server.raw.create_topic(UNTIERED)
    server.raw.append(topic, EVENTS, per_batch=3)
    indexes = server.segment_files(topic, suffix)
    server.stop()
    originals = [path.read_bytes() for path in indexes]
    for path, data in zip(indexes, originals, strict=True):
        if INDEX_DAMAGE[damage]:
            path.write_bytes(INDEX_DAMAGE[damage](data))
        else:
            path.unlink()
    server.start()
    for offset, event in enumerate(EVENTS):
        answer = checked(server.raw.fetch(topic, offset, partition_max_bytes=1))
        assert (offset, event) in split(answer["records"])[0].records()
        assert lookup(server, topic, event.timestamp) == first_at_or_after(EVENTS, event.timestamp)
    server.stop()
    assert [path.read_bytes() for path in indexes[:-1]] == originals[:-1]


def test_a_damaged_segment_is_named_and_neither_uploaded_nor_cut(server, bucket):
    topic = server.raw.create_topic(UNTIERED)
    server.raw.append(topic, EVENTS)
    victim = server.segment_files(topic)[2]
    server.stop()
    damaged = flipped(victim.read_bytes(), 5000)
    victim.write_bytes(damaged)
    server.start()
    checked(server.raw.alter(topic, {"remote.storage.enable": "true", "local.retention.ms": 0}))
    with pytest.raises(HttpError, match=victim.name):
        server.flush(topic)
    assert victim.name in wait_until(lambda: server.partition(topic)["error"], "the upload to fail")
    assert server.partition(topic)["tiered_end_offset"] <= base_offset(victim)
    listed = server.partition(topic)["tiered_segments"]
    wait_until(lambda: len(segment_keys(bucket, topic)) == listed, "unlisted uploads to be deleted")
    assert damaged not in map(bucket.read, segment_keys(bucket, topic))
    assert victim.read_bytes() == damaged
    assert server.partition(topic)["end_offset"] == len(EVENTS)


def test_a_missing_segment_is_not_skipped_in_silence(server):
    topic, healthy = server.raw.create_topic(UNTIERED), server.raw.create_topic()
    for each in (topic, healthy):
        server.raw.append(each, EVENTS)
    files = server.segment_files(topic)
    server.stop()
    lost = files.pop(2)
    lost.unlink()
    server.start()
    assert server.raw.fetch(topic, base_offset(lost))["error_code"] != 0
    assert topic in server.logs()
    assert all(path.exists() for path in files)
    assert server.raw.read(healthy) == EVENTS


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes read in /proc")
def test_recovery_rescans_only_what_was_not_known_to_be_synced(server):
    topic = server.raw.create_topic({"segment.bytes": 1 << 20, "remote.storage.enable": "false"})
    server.raw.append(topic, blobs(24))
    server.restart()
    server.raw.append(topic, EVENTS)
    server.restart(kill=True)
    assert server.raw.offset(topic, -1) == 24 * 64 + len(EVENTS)
    assert psutil.Process(server.pid).io_counters().read_chars < 4 << 20


def test_an_offline_topic_can_be_deleted_and_created_again(server):
    topic = server.raw.create_topic(UNTIERED)
    server.raw.append(topic, EVENTS)
    first = server.segment_files(topic)[0]
    server.stop()
    first.unlink()
    server.start()
    assert first.name in server.partition(topic)["error"]
    server.raw.delete_topic(topic)
    server.raw.create_topic(name=topic)
    assert server.raw.append(topic, EVENTS[:10]) == server.raw.read(topic)


def test_damaged_committed_offsets_fail_their_groups_and_nothing_else(new_server):
    # With no flush at the stop, the damaged segment is the only copy.
    server = new_server({"shutdown.flush.timeout.ms": 0}).start()
    topic = server.raw.create_topic()
    server.raw.append(topic, EVENTS)
    topics = [{"name": topic, "partitions": [{"committed_offset": 7}]}]
    server.raw.call("OffsetCommit", 8, group_id="readers", topics=topics)
    server.stop()
    logs = server.data_dirs[0].glob("__consumer_offsets-*/*.log")
    (damaged,) = (path for path in logs if path.stat().st_size)
    damaged.write_bytes(flipped(damaged.read_bytes(), 70))
    server.start()
    assert server.raw.call("OffsetFetch", 7, group_id="readers", topics=None)["error_code"] == 15
    assert server.metric("tierlog_offline_partitions") == 1
    assert server.raw.read(topic) == EVENTS
