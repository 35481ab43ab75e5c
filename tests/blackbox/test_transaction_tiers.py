"""Transactions whose records and markers lie in different tiers."""

import io
import random

import pyarrow.parquet
from confluent_kafka import Consumer, KafkaError, TopicPartition

from harness.events import START_MS, Event
from harness.raw import checked
from harness.transactions import Producer
from harness.wait import wait_until

from .test_snapshot import snapshot

SMALL = {"segment.bytes": 16384}


def mixed_history(server, topic, steps=150):
    """Three producers whose transactions overlap and cross segments. Returns what is committed."""
    rng = random.Random(1)
    producers = [Producer(server.raw, f"writer-{n}", v2=n == 0).init() for n in range(3)]
    written, committed = [[], [], []], []

    def end(number, commit):
        if written[number]:
            (producers[number].commit if commit else producers[number].abort)()
            committed.extend(written[number] if commit else [])
            written[number] = []

    for step in range(steps):
        number, key = rng.randrange(3), b"key-%d" % rng.randrange(20)
        value = None if rng.random() < 0.1 else b"%d " % step * 300
        written[number] += producers[number].write(topic, [Event(key, value, START_MS + step)])
        if rng.random() < 0.3:
            end(number, rng.random() < 0.6)
    for number in range(3):
        end(number, number == 0)
    return sorted(committed, key=lambda event: event.timestamp)


def table(events):
    latest = {event.key: event.value for event in events}
    return {key: value for key, value in latest.items() if value is not None}


def read_with_librdkafka(server, topic):
    consumer = Consumer(
        {
            "bootstrap.servers": server.address,
            "group.id": "reader",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": "read_committed",
            "max.partition.fetch.bytes": 5000,
        }
    )
    consumer.assign([TopicPartition(topic, 0, 0)])
    read = []
    while not (message := wait_until(lambda: consumer.consume(1, 0.1), "a record")[0]).error():
        read.append(Event(message.key(), message.value(), message.timestamp()[1]))
    assert message.error().code() == KafkaError._PARTITION_EOF
    consumer.close()
    return read


def test_committed_readers_get_the_same_hot_cold_and_after_a_kill(server):
    topic = server.raw.create_topic(SMALL)
    committed = mixed_history(server, topic)
    for change in (lambda: None, lambda: server.restart(kill=True), lambda: server.offload(topic)):
        change()
        assert server.raw.read_committed(topic) == committed
        assert read_with_librdkafka(server, topic) == committed


def test_compaction_export_and_snapshots_hold_committed_records_only(server, bucket, tmp_path):
    topic = server.raw.create_topic(SMALL | {"cleanup.policy": "compact", "export.enable": "true"})
    committed = mixed_history(server, topic)
    live = {(0, key): value for key, value in table(committed).items()}
    assert snapshot(server, topic, tmp_path / "before.parquet") == live

    server.post(f"/v1/topics/{topic}/compact")
    newest = [event for event in committed if event == {e.key: e for e in committed}[event.key]]
    assert read_with_librdkafka(server, topic) == newest
    batches = [batch for batch in server.raw.read_batches(topic) if batch.marker is None]
    assert sum(len(batch.records()) for batch in batches) == len(newest)
    assert snapshot(server, topic, tmp_path / "after.parquet") == live

    files = [bucket.read(key) for key in bucket.keys(f"export/{topic}/data/")]
    rows = [
        row for file in files for row in pyarrow.parquet.read_table(io.BytesIO(file)).to_pylist()
    ]
    exported = [row["value"] for row in sorted(rows, key=lambda row: row["kafka_offset"])]
    assert exported == [event.value and event.value.decode() for event in committed]


def test_an_open_transaction_stays_out_of_the_manifest(server):
    topic = server.raw.create_topic(SMALL)
    before = server.raw.append(topic, [Event(b"k", b"before", START_MS)])
    producer = Producer(server.raw, "slow one").init()
    written = [producer.write(topic, [Event(b"k", b"v" * 9000, START_MS)])[0] for _ in range(4)]
    server.flush(topic)
    assert server.get("/v1/status")["restore_point_age_ms"] == 0
    assert server.partition(topic)["tiered_end_offset"] == 1

    producer.commit()
    server.offload(topic)
    assert server.raw.read_committed(topic) == before + written


def test_deleting_past_an_open_transaction_keeps_the_stable_offset_in_range(server):
    topic = server.raw.create_topic()
    producer = Producer(server.raw, "writer").init()
    producer.write(topic, [Event(b"k", b"1", START_MS)])
    producer.write(topic, [Event(b"k", b"2", START_MS)])
    checked(server.raw.delete_records(topic, 1))
    assert server.raw.stable_offset(topic) == 1
    producer.abort()
    server.offload(topic)
    assert server.raw.read_committed(topic, 1) == []


def test_internal_topics_are_compacted_and_still_load_without_the_bucket(proxied, proxy):
    server = proxied({"log.cleaner.backoff.ms": 50})
    topic = server.raw.create_topic()
    for offset in range(20):
        checked(server.raw.commit("group", topic, offset))
    pending = Producer(server.raw, "writer").init()
    server.flush()

    def is_compacted():
        return any(p["local_start_offset"] > 0 for p in server.partitions("__consumer_offsets"))

    wait_until(is_compacted, "the local copy of the offsets to give way")
    checked(pending.send_offset("group", topic, 99))
    proxy.fail()
    server.restart(kill=True)
    assert server.raw.committed_offsets("group") == {(topic, 0): 19}
    pending.client = server.raw
    pending.commit()
    assert server.raw.committed_offsets("group") == {(topic, 0): 99}


def test_a_stop_amid_a_transaction_uploads_all_that_came_before_and_after_it(new_server):
    server = new_server().start()
    topic = server.raw.create_topic()
    committed = mixed_history(server, topic, steps=20)
    aborted, unfinished = (Producer(server.raw, name).init() for name in ("aborted", "unfinished"))
    for producer in (aborted, unfinished):
        producer.write(topic, [Event(b"k", b"never", START_MS)])
    aborted.abort()
    committed += server.raw.append(topic, [Event(b"k", b"after", START_MS)])
    server.stop()
    restored = new_server(args=["--restore"]).start()
    assert restored.raw.read_committed(topic) == committed
    assert restored.raw.stable_offset(topic) == restored.partition(topic)["end_offset"]
