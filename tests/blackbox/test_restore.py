"""Rebuilding the service from its bucket alone."""

import io
import shutil

import confluent_kafka
import pyarrow.parquet
import pytest

from harness.batches import batch
from harness.errors import Error
from harness.events import events
from harness.raw import EARLIEST, LATEST, checked
from harness.transactions import Producer
from harness.wait import wait_until

from .logs import (
    SMALL_SEGMENTS,
    UNTIERED,
    first_at_or_after,
    flipped,
    lookup,
    remove_points,
    segment_keys,
)

EVENTS = list(events(300, jitter_ms=30))
LATER = list(events(40, seed=1))
RESTORE = ["--restore"]


def restore(server):
    """Loses the disk, and starts the same server, on the same address, from the bucket."""
    server.lose_disk()
    # The same flag a second time would be taken for a leftover.
    server.args = ["--restore=always"] if server.args else RESTORE
    return server.start()


def uploaded_once(server, topic):
    server.raw.append(topic, EVENTS)
    server.flush()


@pytest.mark.parametrize("ending", ["flush", "stop"])
def test_nothing_is_missing_after_a_flush_or_a_clean_stop(new_server, ending):
    old = new_server().start()
    settings = SMALL_SEGMENTS | {"retention.ms": 10**13}
    topic = old.raw.create_topic(settings, partitions=3)
    written = [old.raw.append(topic, EVENTS[p::2], p) for p in range(2)]
    checked(old.raw.delete_records(topic, 25))
    emptied, deleted = old.raw.create_topic(), old.raw.create_topic()
    for each in (emptied, deleted):
        old.raw.append(each, LATER)
    checked(old.raw.delete_records(emptied, -1))
    old.raw.delete_topic(deleted)
    checked(old.raw.commit("readers", topic, 70, partition=1))
    producer_id = old.raw.new_producer_id()
    idempotent = batch(LATER, producer_id=producer_id, epoch=0, sequence=0)
    first_answer = checked(old.raw.produce(topic, idempotent, 1))
    before = (old.raw.topic_id(topic), old.raw.configs(topic), old.get("/v1/cluster")["cluster_id"])
    if ending == "flush":
        old.flush()
        old.kill()
    else:
        old.stop()

    new = new_server(args=RESTORE, data_dirs=2).start()
    raw = new.raw
    assert (raw.topic_id(topic), raw.configs(topic), new.get("/v1/cluster")["cluster_id"]) == before
    assert raw.offset(topic, EARLIEST) == 25
    assert raw.read(topic, 25) == written[0][25:]
    assert raw.read(topic, partition=1) == written[1] + LATER
    assert raw.offset(topic, LATEST, partition=2) == 0
    moment = written[0][100].timestamp
    assert lookup(new, topic, moment) == first_at_or_after(written[0], moment)
    assert (raw.offset(emptied, EARLIEST), raw.offset(emptied, LATEST)) == (40, 40)
    assert raw.metadata(deleted)["error_code"] == Error.UNKNOWN_TOPIC_OR_PARTITION
    assert raw.committed_offsets("readers") == {(topic, 1): 70}
    assert raw.produce(topic, idempotent, 1)["base_offset"] == first_answer["base_offset"]
    assert all(list(path.glob(f"{topic}-*")) for path in new.data_dirs)

    for partition in range(3):
        raw.append(topic, LATER, partition)
    new.offload(topic)
    new.restart(kill=True)
    assert new.raw.read(topic, 25) == written[0][25:] + LATER
    assert new.raw.read(topic, partition=2) == LATER


def test_without_a_restore_point_each_partition_is_a_prefix_and_clients_can_tell(server):
    topic, untiered = server.raw.create_topic(), server.raw.create_topic(UNTIERED)
    uploaded_once(server, topic)
    server.raw.append(untiered, LATER)
    server.raw.append(topic, LATER)
    checked(server.raw.commit("ahead", topic, 330))
    checked(server.raw.commit("behind", topic, 120))
    server.flush("__consumer_offsets")
    epoch, producer_id = server.raw.leader_epoch(topic), server.raw.new_producer_id()
    remove_points(server)

    raw = restore(server).raw
    assert raw.read(topic) == EVENTS
    assert raw.offset(untiered, LATEST) == 0
    assert raw.committed_offsets("ahead") == {(topic, 0): 300}
    assert raw.committed_offsets("behind") == {(topic, 0): 120}
    assert raw.leader_epoch(topic) > epoch + 1000 and raw.new_producer_id() > producer_id + 10**9
    raw.append(topic, EVENTS[:100])
    assert raw.epoch_end(topic, epoch)["end_offset"] == 300
    wait_until(lambda: "is ready" in server.banner(), "the banner")
    for said in (server.banner(), server.logs()):
        assert "has no restore point" in said and untiered in said

    # The clamp is in the bucket already, so a second loss cannot undo it behind the new records.
    server.flush(topic)
    assert restore(server).raw.committed_offsets("ahead") == {(topic, 0): 300}


def test_a_running_consumer_notices_the_records_that_were_lost(server):
    topic = server.raw.create_topic()
    uploaded_once(server, topic)
    server.raw.append(topic, LATER)
    settings = {"bootstrap.servers": server.address, "group.id": "g", "enable.auto.commit": False}
    consumer = confluent_kafka.Consumer(settings | {"reconnect.backoff.max.ms": 100})
    try:
        consumer.assign([confluent_kafka.TopicPartition(topic, 0, 0)])
        assert len(consumer.consume(340, 30)) == 340
        restore(server).raw.append(topic, EVENTS[:100])
        message = wait_until(lambda: (m := consumer.poll(0.1)) is not None and [m], "a record")[0]
        assert (message.error(), message.offset(), message.value()) == (None, 300, EVENTS[0].value)
    finally:
        consumer.close()


def test_without_a_restore_point_open_transactions_end_as_they_did_on_the_lost_disk(server):
    topic = server.raw.create_topic(SMALL_SEGMENTS | {"remote.storage.enable": "false"})
    winner, loser, undecided = (Producer(server.raw, name).init() for name in "abc")
    won = winner.write(topic, EVENTS[:10])
    loser.write(topic, EVENTS[10:20])
    checked(winner.send_offset("readers", topic, 5))
    # The segment rolls with both open, and their markers never leave the disk.
    plain = []
    while len(server.segment_files(topic)) == 1:
        plain += server.raw.append(topic, EVENTS[20 + len(plain) :][:5])
    winner.commit()
    loser.abort()
    undecided.write(topic, LATER)
    for internal in ("__consumer_offsets", "__transaction_state"):
        server.flush(internal)
    checked(server.raw.alter(topic, {"remote.storage.enable": "true"}))
    server.wait_uploaded(topic)
    kept = won + plain[:-5]
    remove_points(server)

    for _ in range(2):
        raw = restore(server).raw
        assert raw.read_committed(topic) == kept
        assert raw.stable_offset(topic) == raw.offset(topic, LATEST)
        written = raw.read_batches(topic, start=len(kept) + 10)
        markers = {each.producer_id: each.marker for each in reversed(written)}
        assert (markers[winner.id], markers[loser.id]) == ("commit", "abort")
        assert raw.committed_offsets("readers") == {(topic, 0): 5}

    undecided.client = raw
    assert undecided.produce(topic, LATER)["error_code"] != 0
    assert undecided.end(commit=True)["error_code"] != 0
    successor = Producer(raw, "b").init()
    assert successor.id != loser.id
    kept += successor.write(topic, LATER)
    successor.commit()
    server.offload(topic)
    assert raw.read_committed(topic) == kept


def test_an_export_carries_on_with_each_record_once(server, bucket):
    topic = server.raw.create_topic({"export.enable": "true"})
    server.raw.append(topic, EVENTS[:200])
    server.post(f"/v1/topics/{topic}/export")
    server.raw.append(topic, EVENTS[200:])
    server.flush()
    restore(server).raw.append(topic, LATER)
    assert server.post(f"/v1/topics/{topic}/export")["rows"] == 340
    files = bucket.keys(f"export/{topic}/data", ".parquet")
    tables = (pyarrow.parquet.read_table(io.BytesIO(bucket.read(key))) for key in files)
    offsets = [offset for table in tables for offset in table["kafka_offset"].to_pylist()]
    assert sorted(offsets) == list(range(340))


def test_compacted_topics_and_offsets_come_back_and_then_need_no_bucket(proxied, proxy):
    server = proxied()
    topic = server.raw.create_topic(SMALL_SEGMENTS | {"cleanup.policy": "compact"})
    for offset in range(3):
        server.raw.append(topic, EVENTS)
        checked(server.raw.commit("readers", topic, offset))
        server.flush()
    for each in (topic, "__consumer_offsets"):
        assert server.post(f"/v1/topics/{each}/compact")["partitions"]
    before = [each.data for each in server.raw.read_batches(topic)]
    assert [each.data for each in restore(server).raw.read_batches(topic)] == before
    proxy.stop()
    server.restart(kill=True)
    assert server.raw.committed_offsets("readers") == {(topic, 0): 2}
    assert checked(server.raw.produce(topic, batch(LATER)))["base_offset"] == 900


def test_a_restore_makes_as_many_requests_however_much_is_stored(proxied, proxy):
    server = proxied({"log.cleaner.enable": False})
    small, large = (server.raw.create_topic({"segment.bytes": 2048}) for _ in range(2))
    server.raw.append(small, EVENTS[:1])
    server.raw.append(large, EVENTS[:220], per_batch=3)
    server.flush()
    assert server.partition(large)["tiered_segments"] > 40
    server.lose_disk()
    proxy.forget_requests()
    # The sweep for orphans follows the restore, and is not part of it.
    proxy.hang("LIST", r"^topics/[^/]+/0/$")
    server.args = RESTORE
    server.start()
    for topic in (small, large):
        methods = [each.method for each in proxy.requests(key=rf"{topic}-\w+/0/.")]
        assert methods == ["LIST", "GET", "PUT", "LIST", "GET"]
    assert not proxy.requests("GET", r"\.log$")


STEPS = {
    "taking over": ("LIST", "^meta/", 2),
    "fencing": ("PUT", "/1/manifest/", 0),
    "reading an index": ("GET", r"\.index$", 0),
    "loading offsets": ("GET", r"__consumer_offsets.*\.log$", 0),
    "fencing exports": ("LIST", "/exports", 0),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_killed_restore_is_finished_by_the_next_start(proxied, proxy, step):
    server = proxied()
    topic = server.raw.create_topic(partitions=2)
    server.raw.append(topic, EVENTS)
    checked(server.raw.commit("readers", topic, 999))
    server.flush()
    server.lose_disk()
    method, key, passes = STEPS[step]
    proxy.delay(0, method, key, times=passes)
    stuck = proxy.hang(method, key)
    server.args = RESTORE
    server.spawn()
    wait_until(lambda: stuck.hits, step)
    server.kill()
    proxy.clear()

    server.args = []
    if step == "taking over":
        assert "--restore" in server.failed_start()
        server.args = RESTORE
    server.start()
    assert "transactions are whole" in server.logs()
    assert server.raw.read(topic) == EVENTS
    assert server.raw.committed_offsets("readers") == {(topic, 0): 300}


def test_a_restore_rides_out_failed_requests(proxied, proxy):
    server = proxied()
    topic = server.raw.create_topic()
    checked(server.raw.commit("readers", topic, 7))
    uploaded_once(server, topic)
    server.kill()
    faults = [
        proxy.drop_reply("PUT", "^meta/", times=1),
        proxy.drop_reply("PUT", "/manifest/", times=1),
        proxy.fail("GET", r"\.index$", times=8),
        proxy.fail("GET", r"__consumer_offsets.*\.log$", times=4),
        proxy.fail("LIST", "/exports", times=4),
    ]
    assert restore(server).raw.read(topic) == EVENTS
    assert server.raw.committed_offsets("readers") == {(topic, 0): 7}
    assert all(fault.hits for fault in faults)


def test_the_flag_is_harmless_on_an_empty_bucket_and_a_populated_disk(new_server):
    server = new_server(args=RESTORE).start()
    assert "nothing to restore" in server.logs()
    topic = server.raw.create_topic()
    server.raw.append(topic, EVENTS)
    server.restart(kill=True)
    assert server.raw.read(topic) == EVENTS
    assert server.get("/v1/status")["restores"] == 0 and "Restored" not in server.logs()


def test_a_restore_replaces_no_files_and_needs_a_whole_bucket(server, new_server, bucket):
    topic = server.raw.create_topic()
    uploaded_once(server, topic)
    server.stop()
    other = new_server(args=RESTORE)
    shutil.copytree(server.partition_dir(topic), other.data_dirs[0] / f"{topic}-0")
    keys = bucket.keys()
    assert f"{topic}-0 away" in other.failed_start()
    assert bucket.keys() == keys

    for key in bucket.keys("meta/"):
        bucket.delete(key)
    assert "no meta/" in new_server(args=RESTORE).failed_start()


def test_a_damaged_partition_is_named_and_restored_once_it_is_mended(server, bucket):
    topic, healthy = server.raw.create_topic(), server.raw.create_topic()
    for each in (topic, healthy):
        uploaded_once(server, each)
    (index,) = segment_keys(bucket, topic, ".index")
    intact = bucket.read(index)
    bucket.write(index, flipped(intact, 80))
    restore(server)
    assert index in server.partition(topic)["error"] and f"{topic}-0." in server.logs()
    assert server.raw.produce(topic, batch(LATER))["error_code"] != 0
    server.raw.append(healthy, LATER)
    bucket.write(index, intact)
    server.restart(kill=True)
    assert server.raw.read(topic) == EVENTS
    assert server.raw.read(healthy) == EVENTS + LATER


def test_damaged_group_offsets_stop_a_restore_until_they_are_given_up(server, bucket):
    topic = server.raw.create_topic()
    checked(server.raw.commit("readers", topic, 0))
    uploaded_once(server, topic)
    (lost,) = segment_keys(bucket, "__consumer_offsets")
    bucket.delete(lost)
    server.lose_disk()
    server.args = RESTORE
    reason = server.failed_start()
    assert lost in reason and "do without" in reason
    for key in bucket.keys(lost.rpartition("/")[0] + "/"):
        bucket.delete(key)
    remove_points(server)
    assert server.start().raw.read(topic) == EVENTS
    assert server.raw.committed_offsets("readers") == {}


def test_a_deletion_is_carried_through_after_a_restore(server, bucket):
    topic = server.raw.create_topic()
    uploaded_once(server, topic)
    server.raw.delete_topic(topic)
    server.flush()
    assert segment_keys(bucket, topic)
    server.settings |= {"bucket.delete.delay.ms": 0, "bucket.undelete.ms": 0}
    restore(server)
    wait_until(lambda: not bucket.keys(f"topics/{topic}-"), "the objects to go")


def test_the_status_tells_what_a_lost_disk_would_cost(server):
    topic, untiered = server.raw.create_topic(), server.raw.create_topic(UNTIERED)
    server.raw.append(untiered, LATER)
    assert server.get("/v1/status")["oldest_pending"] is None
    server.raw.append(topic, LATER)
    wait_until(lambda: server.metric("tierlog_oldest_unuploaded_record_age_seconds"), "an age")
    status = server.get("/v1/status")
    assert status["oldest_pending"]["topic"] == topic and status["untiered_topics"] == [untiered]
    # The records' own timestamps are years old.
    assert status["oldest_pending"]["age_ms"] < 3_600_000 and status["pending_upload_bytes"]
    server.flush()
    assert server.metric("tierlog_oldest_unuploaded_record_age_seconds") == 0
