"""The Parquet export, read as analysts read it, and under faults."""

import random
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import duckdb
import polars
import pyarrow.dataset
import pyarrow.fs
import pyarrow.parquet
import pytest

from harness.batches import CODECS, batch, varint
from harness.events import START_MS, events
from harness.minio import ACCESS_KEY, REGION, SECRET_KEY
from harness.raw import checked
from harness.server import HttpError
from harness.wait import holds_for, wait_until

from .logs import segment_keys

DAY_MS = 86_400_000
EXPORTED = {"export.enable": "true"}
PROMPT_DELETES = {"bucket.delete.delay.ms": 0, "bucket.undelete.ms": 0}
# Four days, out of order.
EVENTS = list(events(300, step_ms=DAY_MS // 120, jitter_ms=DAY_MS // 10))
LATER = list(events(100, seed=1))


class Record(NamedTuple):
    key: bytes | None
    value: bytes | None
    timestamp: int
    headers: tuple = ()


HOSTILE = [
    Record(b"tombstone", None, START_MS),
    Record(None, None, START_MS),
    Record(b"", b"", START_MS),
    Record(b"\xff\xfe", b"\xc3", START_MS),
    Record(b"\xa9", b"\xed\xa0\x80", START_MS),
    Record("ключ".encode() * 40, b"nul\0\x1b[2J\n", START_MS),
    Record(b"json", b'{"a": 1, "a": ', START_MS),
    Record(b"avro", b"\0\0\0\0\x07\x96\x01", START_MS),
    Record(b"large", random.Random(0).randbytes(500_000), START_MS),
    Record(
        b"headers", b"v", START_MS, ((b"h", b"1"), (b"h", None), (b"", b""), (b"\xff", b"\xff"))
    ),
    Record(b"epoch", b"v", 0),
    Record(b"seconds", b"v", START_MS // 1000),
    Record(b"last day", b"v", 7_258_118_399_999),
]
TIMELESS = [Record(b"absurd", b"v", time) for time in (-1, -DAY_MS, START_MS * 1000, 2**63 - 1)]


def send(server, topic, records, partition=0, compression="none"):
    def sized(data):
        return varint(-1) if data is None else varint(len(data)) + data

    payload = b"".join(
        sized(
            b"\0"
            + varint(record.timestamp - records[0].timestamp)
            + varint(delta)
            + sized(record.key)
            + sized(record.value)
            + varint(len(record.headers))
            + b"".join(sized(key) + sized(value) for key, value in record.headers)
        )
        for delta, record in enumerate(records)
    )
    data = batch(records, compression, payload=CODECS[compression][1](payload))
    checked(server.raw.produce(topic, data, partition))


def expected_rows(*partitions):
    def row(record):
        headers = tuple((key.decode(errors="replace"), value) for key, value in record.headers)
        return record._replace(headers=headers)

    return [
        (partition, offset, row(Record(*record)))
        for partition, records in enumerate(partitions)
        for offset, record in enumerate(records)
    ]


def rows_of(table):
    """Every row in order, its columns checked against each other and joined."""

    def joined(row, name):
        text, binary = row[name], row[f"{name}_bytes"]
        if binary is None:
            return None if text is None else text.encode()
        assert text is None and binary.decode(errors="ignore").encode() != binary
        return binary

    rows = []
    for row in table.to_pylist():
        time = row["kafka_timestamp"].astimezone(UTC)
        assert str(row["kafka_date"]) == time.date().isoformat()
        headers = tuple((header["key"], header["value"]) for header in row["headers"])
        time_ms = round(time.timestamp() * 1000)
        record = Record(joined(row, "key"), joined(row, "value"), time_ms, headers)
        rows.append((row["kafka_partition"], row["kafka_offset"], record))
    return sorted(rows, key=lambda row: row[:2])


def data_url(server, name):
    if server.bucket:
        return f"{server.bucket.url}/export/{name}/data"
    return str(server.directory / "tierlog-bucket/export" / name / "data")


def with_duckdb(server, name):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        if server.bucket:
            package = Path(str(files("duckdb_extension_httpfs")))
            db.load_extension(str(next(package.rglob("*.duckdb_extension"))))
            db.execute(
                f"""CREATE SECRET (TYPE s3, KEY_ID '{ACCESS_KEY}', SECRET '{SECRET_KEY}',
                REGION '{REGION}', URL_STYLE 'path', USE_SSL false,
                ENDPOINT '{server.bucket.direct_endpoint.removeprefix("http://")}')"""
            )
        return db.sql(f"FROM '{data_url(server, name)}/**/*.parquet'").to_arrow_table()


def with_polars(server, name):
    options = server.bucket and {
        "aws_endpoint_url": server.bucket.direct_endpoint,
        "aws_allow_http": "true",
        "aws_access_key_id": ACCESS_KEY,
        "aws_secret_access_key": SECRET_KEY,
        "aws_region": REGION,
    }
    frame = polars.scan_parquet(f"{data_url(server, name)}/", storage_options=options)
    return frame.collect().to_arrow()


def with_pyarrow(server, name):
    store = server.bucket and pyarrow.fs.S3FileSystem(
        access_key=ACCESS_KEY,
        secret_key=SECRET_KEY,
        region=REGION,
        endpoint_override=server.bucket.direct_endpoint,
    )
    path = data_url(server, name).removeprefix("s3://")
    return pyarrow.dataset.dataset(path, filesystem=store, partitioning="hive").to_table()


def exported(server, name):
    return rows_of(with_pyarrow(server, name))


def export(server, topic):
    return server.post(f"/v1/topics/{topic}/export")


def status(server, topic):
    return server.get(f"/v1/topics/{topic}/export")


def wait_rows(server, topic, count):
    wait_until(lambda: status(server, topic)["rows"] >= count, f"the export of {count} rows")


def alter(server, topic, settings):
    checked(server.raw.alter(topic, settings))


def tiered_topic(server, settings=None):
    topic = server.raw.create_topic(settings)
    server.raw.append(topic, EVENTS, per_batch=100)
    server.offload(topic)
    return topic


@pytest.fixture(autouse=True)
def no_instance_metadata(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.mark.parametrize("options", [{}, {"bucket": None}], ids=["s3", "folder"])
def test_three_readers_find_every_record_once(new_server, options):
    server = new_server(**options).start()
    anytime = {"message.timestamp.after.max.ms": 2**63 - 1, "export.enable": "true"}
    topic = server.raw.create_topic(anytime, partitions=4)
    server.raw.append(topic, EVENTS)
    for compression in CODECS:
        send(server, topic, HOSTILE, 1, compression)
    export(server, topic)
    server.raw.append(topic, LATER)
    # The server's steady clock counts whole milliseconds from a start of its own.
    began_ms = datetime.now(UTC).timestamp() * 1000 - 1
    for record in TIMELESS:
        send(server, topic, [record], 2)
    ended_ms = datetime.now(UTC).timestamp() * 1000 + 1
    export(server, topic)

    arrived_ms = exported(server, topic)[-1][2].timestamp
    assert began_ms <= arrived_ms <= ended_ms
    dated = [record._replace(timestamp=arrived_ms) for record in TIMELESS]
    expected = expected_rows(EVENTS + LATER, HOSTILE * len(CODECS), dated)
    for read in (with_duckdb, with_polars, with_pyarrow):
        assert rows_of(read(server, topic)) == expected, read.__name__


def test_a_file_of_several_row_groups_and_parts_has_statistics(server, bucket):
    topic = server.raw.create_topic({"export.enable": "true"})
    rng = random.Random(1)
    records = [Record(b"%03d" % n, rng.randbytes(100_000), START_MS + n) for n in range(200)]
    for start in range(0, len(records), 10):
        send(server, topic, records[start : start + 10])
    export(server, topic)
    assert exported(server, topic) == expected_rows(records)

    (key,) = bucket.keys(f"export/{topic}/data/")
    metadata = pyarrow.parquet.read_metadata(pyarrow.BufferReader(bucket.read(key)))
    assert metadata.num_row_groups == 2
    _, offset, time, record_key, value = (metadata.row_group(1).column(n) for n in range(5))
    assert (offset.statistics.max, record_key.statistics.max) == (199, "199")
    assert time.statistics.max_raw == (START_MS + 199) * 1000
    assert value.compression == "ZSTD"


def test_turning_it_on_backfills_and_the_status_follows(proxied, proxy, bucket):
    server = proxied()
    topic = tiered_topic(server)
    with pytest.raises(HttpError, match="export.enable") as refusal:
        export(server, topic)
    assert refusal.value.status == 409
    with pytest.raises(HttpError, match="404"):
        status(server, "absent")
    assert status(server, topic)["enabled"] is False and not bucket.keys("export/")

    alter(server, topic, {"export.enable": "true"})
    wait_rows(server, topic, len(EVENTS))
    assert exported(server, topic) == expected_rows(EVENTS)
    server.raw.append(topic, LATER[:10])
    sizes = bucket.sizes(f"export/{topic}/data/")
    assert len(sizes) == len({event.timestamp // DAY_MS for event in EVENTS})
    found = status(server, topic)
    assert abs(found.pop("last_export_ms") / 1000 - datetime.now(UTC).timestamp()) < 60
    assert f"export/{topic}/data" in found.pop("queries")["duckdb"]
    assert found == {
        "topic": topic,
        "enabled": True,
        "name": topic,
        "url": f"{bucket.url}/export/{topic}",
        "endpoint": proxy.endpoint,
        "region": REGION,
        "is_path_style": True,
        "compacted": False,
        "rows": 300,
        "files": len(sizes),
        "bytes": sum(sizes.values()),
        "lag_records": 10,
        "last_error": None,
        "partitions": [{"partition": 0, "exported_offset": 300, "end_offset": 310}],
        "format": "raw",
        "columns": [],
        "error_rows": 0,
        "last_row_error": None,
        "newest_file": None,
    }
    for total in ("rows", "files", "bytes"):
        assert server.metric(f"tierlog_export_{total}_total") == found[total]
    assert server.metric("tierlog_export_lag_records", topic=topic) == 10
    assert server.metric("tierlog_export_failures_total") == 0

    assert export(server, topic)["lag_records"] == 0
    proxy.forget_requests()
    export(server, topic)
    assert proxy.requests(key="^(topics|export)/") == []

    alter(server, topic, {"export.enable": "false"})
    server.restart()
    assert status(server, topic)["rows"] == 310


# The journal's entries 1 and 2 are the first intent and its completion.
STEPS = {
    "bookmark": "/exports/",
    "claim": "/progress/0+$",
    "intent": "/progress/0+1$",
    "file": r"-15/\d+\.parquet$",
    "completion": "/progress/0+2$",
}


@pytest.mark.parametrize("lands", ["never", "before the start", "late"])
def test_a_kill_at_each_step_doubles_and_loses_nothing(proxied, proxy, lands):
    server = proxied()
    for key in STEPS.values():
        topic = tiered_topic(server)
        rule = (proxy.hang if lands == "never" else proxy.hold)("PUT", key, times=1)
        alter(server, topic, {"export.enable": "true"})
        (request,) = wait_until(lambda rule=rule: rule.hits, f"a write of {key}")
        server.kill()
        if lands == "before the start":
            rule.lift()
            wait_until(lambda request=request: request.status, "the write to land")
        server.start()
        server.raw.append(topic, LATER, per_batch=100)
        export(server, topic)
        rule.lift()
        wait_until(lambda request=request: request.finished, "the write to end")
        assert exported(server, topic) == expected_rows(EVENTS + LATER), key
        assert status(server, topic)["rows"] == len(EVENTS + LATER)


@pytest.mark.parametrize("reply", [None, 500], ids=["reset", "500"])
def test_a_lost_reply_at_each_step_doubles_nothing(proxied, proxy, reply):
    server = proxied()
    for key in STEPS.values():
        topic = tiered_topic(server)
        rule = proxy.drop_reply("PUT", key, times=1, status=reply)
        alter(server, topic, {"export.enable": "true"})
        wait_rows(server, topic, len(EVENTS))
        assert rule.hits[0].status == 200
        assert exported(server, topic) == expected_rows(EVENTS), key
        assert status(server, topic)["rows"] == len(EVENTS)


def test_retention_waits_for_a_failing_export_across_a_restart(proxied, proxy):
    server = proxied(PROMPT_DELETES)
    topic = tiered_topic(server)
    rule = proxy.fail("PUT", r"\.parquet$", status=403)
    alter(server, topic, {"export.enable": "true", "retention.ms": 1})
    wait_until(lambda: status(server, topic)["last_error"], "the failure to show")
    assert server.metric("tierlog_export_failures_total") > 0
    with pytest.raises(HttpError, match="503"):
        export(server, topic)
    unreadable = proxy.hold(key="^export/")
    server.restart(kill=True)
    holds_for(0.5, lambda: server.partition(topic)["start_offset"] == 0, "the records stay")

    unreadable.lift()
    rule.lift()
    wait_until(lambda: not segment_keys(server.bucket, topic), "the records to expire")
    assert exported(server, topic) == expected_rows(EVENTS)
    wait_until(lambda: status(server, topic)["last_error"] is None, "the failure to clear")


def test_the_interval_counts_across_restarts(server):
    topic = tiered_topic(server, EXPORTED | {"export.interval.ms": 3_600_000})
    first_ms = export(server, topic)["last_export_ms"]
    server.raw.append(topic, LATER)
    server.restart()
    holds_for(0.5, lambda: status(server, topic)["rows"] == len(EVENTS), "the export waits")
    alter(server, topic, {"export.interval.ms": 2000})

    def exported_before_a_restart():
        server.restart(kill=True)
        return status(server, topic)["rows"] > len(EVENTS)

    wait_until(exported_before_a_restart, "the next run", interval=0.7)
    assert status(server, topic)["last_export_ms"] >= first_ms + 2000


@pytest.mark.parametrize("deleted", ["records", "topic"])
def test_a_begun_export_is_completed_whatever_is_deleted(proxied, proxy, bucket, deleted):
    server = proxied(PROMPT_DELETES)
    topic = tiered_topic(server)
    sources = segment_keys(bucket, topic)
    rule = proxy.fail("PUT", STEPS["file"], status=403)
    alter(server, topic, {"export.enable": "true"})
    wait_until(lambda: rule.hits, "a file")
    if deleted == "topic":
        server.raw.delete_topic(topic)
    else:
        alter(server, topic, {"export.enable": "false", "export.name": "other"})
        checked(server.raw.delete_records(topic, len(EVENTS)))
    server.restart(kill=True)
    tries = len(rule.hits)
    wait_until(lambda: len(rule.hits) > tries + 1, "more attempts")
    assert segment_keys(bucket, topic) == sources

    rule.lift()
    wait_until(lambda: not segment_keys(bucket, topic), "the segments to go")
    assert exported(server, topic) == expected_rows(EVENTS)


def test_an_export_outlives_its_topic_and_admits_no_other(new_server, bucket):
    server = new_server(PROMPT_DELETES).start()
    server.raw.append(server.raw.create_topic(EXPORTED, name="orders"), EVENTS)
    export(server, "orders")
    server.raw.delete_topic("orders")
    wait_until(lambda: not bucket.keys("topics/"), "the topic's objects to go")
    kept = bucket.sizes("export/orders/")

    for topic in ("orders", "rival"):
        server.raw.create_topic(EXPORTED | {"export.name": "orders"}, name=topic)
        server.raw.append(topic, LATER)
        with pytest.raises(HttpError, match="earlier topic|the topic orders"):
            export(server, topic)
        found = status(server, topic)
        assert "set export.name" in found["last_error"]
        assert (found["rows"], found["lag_records"]) == (0, len(LATER))

        alter(server, topic, {"export.name": f"{topic}-2"})
        wait_rows(server, topic, len(LATER))
        assert status(server, topic)["last_error"] is None
        assert exported(server, f"{topic}-2") == expected_rows(LATER)
    assert bucket.sizes("export/orders/") == kept
    assert exported(server, "orders") == expected_rows(EVENTS)
