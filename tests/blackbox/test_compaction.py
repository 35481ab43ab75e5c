"""Key compaction and merging, on history in MinIO."""

import random
import threading
from contextlib import suppress

import pytest

from harness.batches import batch, split
from harness.events import START_MS, Event
from harness.raw import checked
from harness.server import HttpError
from harness.wait import holds_for, wait_until

COMPACT = {"cleanup.policy": "compact", "segment.bytes": 16384, "local.retention.bytes": 0}
BY_HAND = {"log.cleaner.enable": "false"}
EAGER = {"log.cleaner.backoff.ms": 50, "remote.log.manager.task.interval.ms": 50}


def updates(count, keys, seed=0, deletes=0.1):
    rng = random.Random(seed)
    return [
        Event(
            b"key-%d" % rng.randrange(keys),
            None
            if rng.random() < deletes
            else b"%d-%s" % (number, rng.randbytes(20).hex().encode()),
            START_MS + number,
        )
        for number in range(count)
    ]


def newest(written, tombstones=True):
    """The (offset, event) pairs that a full compaction keeps."""
    latest = {event.key: (offset, event) for offset, event in enumerate(written)}
    return sorted(pair for pair in latest.values() if tombstones or pair[1].value is not None)


def replay(server, topic, start=0):
    return [pair for each in server.raw.read_batches(topic, start) for pair in each.records()]


def table(pairs):
    return {key: value for key, value in {e.key: e.value for _, e in pairs}.items() if value}


def compact(server, topic):
    return server.post(f"/v1/topics/{topic}/compact")


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_history_that_is_only_in_the_bucket_keeps_each_keys_newest_record(
    new_server, library, codec
):
    server = new_server(BY_HAND).start()
    topic = server.raw.create_topic(COMPACT)
    written = updates(1200, keys=150)
    for start in range(0, len(written), 40):
        checked(server.raw.produce(topic, batch(written[start : start + 40], codec)))
    server.flush(topic)
    assert server.partition(topic)["local_bytes"] == 0

    expected = newest(written)
    report = compact(server, topic)
    assert report["records_removed"] == len(written) - len(expected)
    assert report["bytes_after"] == server.partition(topic)["tiered_bytes"] < report["bytes_before"]
    assert library.read(server.address, topic, len(expected)) == expected
    assert server.metric("tierlog_compaction_removed_records_total") == report["records_removed"]


def test_a_fetch_reads_on_past_the_emptied_end_of_a_segment(new_server):
    server = new_server(BY_HAND).start()
    topic, written = server.raw.create_topic(COMPACT), []
    for number in range(3):
        # No two of the large ones fit into one segment, so none are merged.
        for event in (Event(b"%d" % number, b"." * 10_000, 0), Event(b"updated", b"value", 0)):
            written += server.raw.append(topic, [event])
        server.flush(topic)
    compact(server, topic)
    assert server.partition(topic)["tiered_segments"] == 3

    for offset in (1, 3):
        answer = checked(server.raw.fetch(topic, offset, max_wait_ms=10_000))
        first = next(iter(split(answer["records"])))
        assert list(first.records()) == [(offset + 1, written[offset + 1])]


def test_a_deleted_key_leaves_disk_and_bucket_of_an_idle_topic(new_server, bucket):
    server = new_server({**EAGER, "bucket.delete.delay.ms": 200}).start()
    lags = {"max.compaction.lag.ms": 500, "delete.retention.ms": 300}
    topic = server.raw.create_topic({"cleanup.policy": "compact", **lags})
    written = [Event(b"forget-me", b"secret", START_MS), *updates(2000, keys=10**9, deletes=0)]
    server.raw.append(topic, written, per_batch=200)
    server.offload(topic)
    assert replay(server, topic)[0][1].value == b"secret"
    server.raw.append(topic, [Event(b"forget-me", None, START_MS)])

    def is_gone():
        with suppress(FileNotFoundError, bucket.s3.exceptions.NoSuchKey):  # Deleted meanwhile.
            stored = [bucket.read(key) for key in bucket.sizes()]
            stored += [path.read_bytes() for path in server.partition_dir(topic).iterdir()]
            return not any(b"forget-me" in data or b"secret" in data for data in stored)

    wait_until(is_gone, "the key to be erased", interval=0.2)
    assert replay(server, topic) == list(enumerate(written))[1:]
    assert server.raw.read_batches(topic)[-1].end_offset == len(written) + 1


def test_a_hot_tombstone_outlasts_its_retention_while_the_value_is_cold(proxied, proxy):
    server = proxied(EAGER)
    eager = {"delete.retention.ms": 0, "min.cleanable.dirty.ratio": 0, "segment.ms": 100}
    topic = server.raw.create_topic({**COMPACT, **eager})
    written = server.raw.append(topic, [Event(b"k", b"v", START_MS), Event(b"j", b"w", START_MS)])
    server.flush(topic)
    refusal = proxy.fail("PUT", r"\.log$")
    written += server.raw.append(topic, [Event(b"k", None, START_MS)])
    wait_until(lambda: len(refusal.hits) > 6, "uploads to fail repeatedly")
    server.restart(kill=True)
    assert replay(server, topic) == list(enumerate(written))

    refusal.lift()
    wait_until(lambda: replay(server, topic) == [(1, written[1])], "the key to go, whole")


STEPS = [("GET", r"\.log$"), ("PUT", r"\.log$"), ("PUT", r"\.index$"), ("PUT", "/manifest/")]


@pytest.mark.parametrize(("method", "key"), STEPS)
@pytest.mark.parametrize("lands", [False, True], ids=["lost", "lands-late"])
def test_a_kill_at_each_step_converges(proxied, proxy, bucket, method, key, lands):
    server = proxied({**BY_HAND, "bucket.delete.delay.ms": 0})
    topic = server.raw.create_topic({**COMPACT, "delete.retention.ms": 0})
    written = server.raw.append(topic, updates(900, keys=120), per_batch=30)
    server.flush(topic)

    def attempt():
        with suppress(OSError, HttpError):
            compact(server, topic)

    stall = (proxy.hold if lands else proxy.hang)(method, key, times=1)
    caller = threading.Thread(target=attempt)
    caller.start()
    wait_until(lambda: stall.hits, "compaction to reach the step")
    server.kill()
    caller.join()
    stall.lift()
    server.start()
    assert table(replay(server, topic)) == table(enumerate(written))

    compact(server, topic)
    assert replay(server, topic) == newest(written, tombstones=False)
    wait_until(
        lambda: len(bucket.keys(suffix=".log")) == server.partition(topic)["tiered_segments"],
        "replaced and orphaned segments to be deleted",
    )


def test_lost_replies_change_nothing(proxied, proxy):
    server = proxied({**EAGER, "bucket.delete.delay.ms": 0, "bucket.undelete.ms": 0})
    topic = server.raw.create_topic({**COMPACT, "cleanup.policy": "delete"})
    written = server.raw.append(topic, updates(900, keys=120), per_batch=30)
    server.flush(topic)
    lost = [proxy.drop_reply("PUT", key, times=3) for key in (r"\.log$", r"\.index$", "/manifest/")]
    checked(server.raw.alter(topic, {"cleanup.policy": "compact"}))
    wait_until(lambda: server.partition(topic)["clean_offset"] == len(written), "a whole round")
    assert all(rule.hits for rule in lost)
    compact(server, topic)
    assert replay(server, topic) == newest(written)


def test_a_reader_in_mid_replay_is_undisturbed_by_a_swap(new_server):
    server = new_server({**BY_HAND, "bucket.delete.delay.ms": 0}).start()
    topic = server.raw.create_topic(COMPACT)
    written = server.raw.append(topic, updates(1500, keys=200), per_batch=20)
    server.flush(topic)
    first = wait_until(lambda: split(checked(server.raw.fetch(topic, 0))["records"]), "records")
    position = first[-1].end_offset
    assert position < len(written)

    compact(server, topic)
    seen = [pair for each in first for pair in each.records()] + replay(server, topic, position)
    assert seen == list(enumerate(written))[:position] + [
        pair for pair in newest(written) if pair[0] >= position
    ]


def test_too_many_keys_converge_and_let_other_topics_have_their_turn(new_server):
    small_map = {"log.cleaner.dedupe.buffer.size": 65536, "bucket.undelete.ms": 0}
    server = new_server(EAGER | small_map).start()
    settings = {"cleanup.policy": "delete", "min.cleanable.dirty.ratio": 0}
    large, small = (server.raw.create_topic(settings) for _ in range(2))
    many = [Event(b"%d" % (n % 30_000), b"%d" % n, START_MS) for n in range(36_000)]
    server.raw.append(large, many, per_batch=3000)
    few = server.raw.append(small, updates(100, keys=5))
    server.flush()
    for topic in (large, small):
        checked(server.raw.alter(topic, {"cleanup.policy": "compact"}))

    wait_until(lambda: server.partition(large)["clean_offset"] == len(many), "every round", 90)
    assert server.metric("tierlog_compaction_rounds_total") > 10
    assert replay(server, small) == newest(few)
    compact(server, large)
    assert replay(server, large) == newest(many)


def test_several_threads_compact_every_partition_beside_the_routine_cleaner(new_server):
    server = new_server({**EAGER, "log.cleaner.threads": 3}).start()
    topic = server.raw.create_topic(COMPACT, partitions=5)
    written = [updates(600, keys=50, seed=partition) for partition in range(5)]
    for start in range(0, 600, 100):
        for partition, events in enumerate(written):
            checked(server.raw.produce(topic, batch(events[start:][:100]), partition=partition))
    assert compact(server, topic)["partitions"] == 5
    for partition, events in enumerate(written):
        batches = server.raw.read_batches(topic, 0, partition=partition)
        assert [pair for each in batches for pair in each.records()] == newest(events)


def test_an_unchanged_topic_costs_no_request(proxied, proxy):
    server = proxied(EAGER)
    topic = server.raw.create_topic(COMPACT)
    server.raw.append(topic, updates(600, keys=50))
    compact(server, topic)
    counts = [-1]

    def has_settled():
        counts.append(len(proxy.requests(key="topics/")))
        return counts[-1] == counts[-2]

    wait_until(has_settled, "the background work to end", interval=0.3)
    proxy.forget_requests()
    assert compact(server, topic)["records_removed"] == 0
    holds_for(0.5, lambda: not proxy.requests(key="topics/"), "the bucket to be left alone")


def test_gaps_survive_switching_the_policy_back_and_forth(new_server):
    server = new_server({**BY_HAND, "log.retention.check.interval.ms": 50}).start()
    topic = server.raw.create_topic(COMPACT)
    written = server.raw.append(topic, updates(900, keys=100))
    compact(server, topic)
    kept = newest(written)

    checked(server.raw.alter(topic, {"cleanup.policy": "delete"}))
    with pytest.raises(HttpError, match=r"409.*cleanup\.policy"):
        compact(server, topic)
    written += server.raw.append(topic, updates(600, keys=100, seed=1))
    server.flush(topic)
    assert replay(server, topic) == kept + list(enumerate(written))[900:]
    assert server.raw.offset(topic, START_MS) == kept[0][0]

    checked(server.raw.alter(topic, {"cleanup.policy": "compact,delete"}))
    compact(server, topic)
    assert replay(server, topic) == newest(written)
    checked(server.raw.alter(topic, {"retention.ms": 1}))
    wait_until(lambda: server.partition(topic)["start_offset"] == len(written), "retention")


def test_a_retry_is_recognised_after_its_batch_was_compacted_away(new_server):
    server = new_server(BY_HAND).start()
    topic = server.raw.create_topic(COMPACT)
    producer = {"producer_id": server.raw.new_producer_id(), "epoch": 0, "sequence": 0}
    original = batch([Event(b"k", b"old", START_MS)], **producer)
    checked(server.raw.produce(topic, original))
    server.raw.append(topic, [Event(b"k", b"new", START_MS)])
    compact(server, topic)
    server.restart(kill=True)
    assert checked(server.raw.produce(topic, original))["base_offset"] == 0
    assert table(replay(server, topic)) == {b"k": b"new"}


def test_a_quiet_topics_segments_are_merged_and_stay_on_disk(new_server, bucket):
    server = new_server({**EAGER, "bucket.delete.delay.ms": 0}).start()
    topic = server.raw.create_topic()
    written = updates(40, keys=3)
    for event in written:
        server.raw.append(topic, [event])
        server.flush(topic)
    wait_until(lambda: len(bucket.keys(suffix=".log")) < 12, "the objects to be merged")
    assert server.partition(topic)["local_start_offset"] == 0
    server.offload(topic)
    assert server.raw.read(topic) == written


def test_what_the_shortest_lag_holds_back_is_reported(server):
    topic = server.raw.create_topic({**COMPACT, "min.compaction.lag.ms": 10**13})
    written = server.raw.append(topic, updates(20, keys=2))
    report = compact(server, topic)
    assert (report["records_removed"], report["offsets_too_young"]) == (0, len(written))
