"""`tierlog export snapshot`."""

import itertools
import json
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest

from harness.events import START_MS, Event, blobs
from harness.raw import RawClient, checked
from harness.wait import wait_until

from .logs import segment_keys
from .test_cli import Cli
from .test_export import HOSTILE, send

COMPACTED = {"cleanup.policy": "compact", "delete.retention.ms": 0}
ON_REQUEST = {"log.cleaner.enable": False}


def joined(row, name):
    return row[f"{name}_bytes"] if row[name] is None else row[name].encode()


def contents(source):
    rows = pyarrow.parquet.read_table(source).to_pylist()
    table = {(row["kafka_partition"], joined(row, "key")): joined(row, "value") for row in rows}
    assert len(table) == len(rows)
    return table


def snapshot(server, topic, path, *options):
    Cli(server.address)("export", "snapshot", topic, "--to", path, "--force", *options)
    return contents(path)


@pytest.mark.unlike_kafka
def test_it_holds_the_last_value_of_each_live_key_at_any_time(broker, raw, tmp_path):
    rng, topic, path = random.Random(1), raw.create_topic(partitions=3), tmp_path / "t.parquet"
    written = []
    for partition in (0, 2):
        keys = [None, b"", b"\xff", *(b"%d" % number for number in range(40))]
        values = (rng.choice([None, b"", b"\xfe", b"%d" % number]) for number in range(400))
        source = [Event(rng.choice(keys), v, START_MS + rng.randrange(1000)) for v in values]
        written += [(partition, event) for event in raw.append(topic, source, partition, 100)]

    def model(at):
        last = {(p, e.key): e.value for p, e in written if e.key is not None and e.timestamp <= at}
        return {key: value for key, value in last.items() if value is not None}

    done = Cli(broker.address).run("export", "snapshot", topic, "--to", path, "--json")
    report, keyless = json.loads(done.stdout), sum(event.key is None for _, event in written)
    assert contents(path) == model(START_MS + 1000)
    assert (report["rows"], report["bytes"]) == (len(contents(path)), path.stat().st_size)
    assert [partition["end_offset"] for partition in report["partitions"]] == [400, 0, 400]
    assert report["keyless_records"] == keyless
    assert done.stderr == b"warning: left out %d records without a key\n" % keyless

    assert snapshot(broker, topic, path, "--at", "2023-11-14T22:13:20.300Z") == model(
        START_MS + 300
    )
    assert snapshot(broker, topic, path, "--at", "2023-11-14") == {}


def test_its_rows_are_those_of_the_export(server, bucket, tmp_path):
    topic, path = server.raw.create_topic({"export.enable": "true"}), tmp_path / "t.parquet"
    send(server, topic, [record._replace(timestamp=START_MS) for record in HOSTILE], 0, "zstd")
    server.post(f"/v1/topics/{topic}/export")
    (key,) = bucket.keys("export/", ".parquet")
    exported = pyarrow.parquet.read_table(pyarrow.BufferReader(bucket.read(key)))

    snapshot(server, topic, path)
    table = pyarrow.parquet.read_table(path)
    assert table.schema.equals(exported.schema, check_metadata=True)
    assert table.sort_by("kafka_offset").to_pylist() == exported.to_pylist()[2:]


def test_no_file_is_replaced_unasked_and_mistakes_are_named(server, bucket, tmp_path):
    cli, topic, folder = Cli(server.address), server.raw.create_topic(), tmp_path / "out"
    server.raw.append(topic, [Event(b"k", b"v", START_MS)])
    command, endpoint = ["export", "snapshot", topic, "--to"], ["--s3-endpoint", bucket.endpoint]
    folder.mkdir()
    path, url = folder / "my table.parquet", f"{bucket.url}/tables/t.parquet"
    for old in (b"", b"mine"):
        path.write_bytes(old)
        bucket.write("tables/t.parquet", old)
        assert "--force" in cli.error(*command, path)
        assert "--force" in cli.error(*command, url, *endpoint)
        assert path.read_bytes() == bucket.read("tables/t.parquet") == old

    cli(*command, path.as_uri(), "--force")
    cli(*command, url, *endpoint, "--force")
    cli(*command, f"{bucket.url}/new.parquet", *endpoint)
    assert contents(path) == {(0, b"k"): b"v"}
    assert path.read_bytes() == bucket.read("tables/t.parquet") == bucket.read("new.parquet")

    assert "not a plain file" in cli.error(*command, folder, "--force")
    assert "does not exist; create it" in cli.error(*command, folder / "missing/t.parquet")
    assert "correct --to" in cli.error(*command, "s3://no-such-bucket/t.parquet", *endpoint)
    assert "s3://BUCKET/NAME" in cli.error(*command, bucket.url, *endpoint)
    assert "does not exist" in cli.error("export", "snapshot", "nowhere", "--to", folder / "n")
    assert cli.run(*command, folder / "n", "--at", "1200").returncode == 2
    assert list(folder.iterdir()) == [path]


def test_lost_history_is_refused_or_warned_of(new_server, tmp_path):
    server, path = new_server(ON_REQUEST).start(), tmp_path / "t.parquet"
    cli, topic = Cli(server.address), server.raw.create_topic({"cleanup.policy": "compact,delete"})
    pairs = [(b"early", b"0"), (b"k", b"1"), (b"k", b"2")]
    server.raw.append(topic, [Event(*pair, START_MS + n) for n, pair in enumerate(pairs)])
    before = ["--at", "2023-11-14T22:13:20.001Z"]
    assert snapshot(server, topic, path, *before)[0, b"k"] == b"1"

    cli("compact", topic)
    server.raw.append(topic, [Event(b"k", b"3", START_MS + 3)])
    refusal = cli.error("export", "snapshot", topic, "--to", tmp_path / "no.parquet", *before)
    earliest = refusal.partition("the earliest time that works is ")[2]
    assert earliest == "2023-11-14T22:13:20.002Z" and not (tmp_path / "no.parquet").exists()
    assert snapshot(server, topic, path, "--at", earliest) == {(0, b"early"): b"0", (0, b"k"): b"2"}

    checked(server.raw.delete_records(topic, 1))
    done = cli.run("export", "snapshot", topic, "--to", path, "--force")
    assert b"has removed history (partition 0 starts at offset 1)" in done.stderr
    assert contents(path) == {(0, b"k"): b"3"}


@pytest.fixture
def stuck(proxied, proxy, bucket, tmp_path):
    """A snapshot that has read the first segment, and waits for the second."""
    server = proxied(ON_REQUEST)
    topic = server.raw.create_topic(COMPACTED | {"segment.bytes": 1 << 20})
    for segment in (
        [Event(b"deleted", b"old", START_MS)],
        [Event(b"second", b"v", START_MS)],
        [Event(b"deleted", None, START_MS), Event(b"changed", b"old", START_MS)],
    ):
        server.raw.append(topic, segment)
        server.flush(topic)
    server.offload(topic)
    hold = proxy.hold("GET", segment_keys(bucket, topic)[1], times=1)
    (folder := tmp_path / "out").mkdir()
    process = Cli(server.address).spawn("export", "snapshot", topic, "--to", folder / "t.parquet")
    wait_until(
        lambda: hold.hits and server.metric("tierlog_fetched_bytes_total", tier="cold"),
        "the snapshot to get stuck",
    )
    yield server, topic, process, hold, folder / "t.parquet"
    process.kill()
    process.wait()


def test_compaction_that_overtakes_it_neither_hides_nor_revives_a_key(stuck):
    server, topic, process, hold, path = stuck
    process.send_signal(signal.SIGSTOP)
    server.raw.append(topic, [Event(b"changed", b"new", START_MS)])
    removed = []

    def is_tombstone_gone():
        removed.append(server.post(f"/v1/topics/{topic}/compact")["records_removed"])
        return sum(removed) == 3

    wait_until(is_tombstone_gone, "the tombstone to go")
    hold.lift()
    process.send_signal(signal.SIGCONT)
    assert process.wait(60) == 0, process.stderr.read()
    assert contents(path) == {(0, b"second"): b"v", (0, b"changed"): b"new"}


def test_an_interrupted_snapshot_leaves_nothing(stuck):
    _, _, process, _, path = stuck
    process.terminate()
    assert process.wait(60) == 1 and b"interrupted" in process.stderr.read()
    assert not list(path.parent.iterdir())


def test_no_key_vanishes_while_writes_and_compaction_go_on(new_server, tmp_path):
    server, stop = new_server({"log.cleaner.backoff.ms": 10}).start(), threading.Event()
    eager = {"segment.bytes": 4096, "min.cleanable.dirty.ratio": 0, "local.retention.bytes": 0}
    topic, keys = server.raw.create_topic(COMPACTED | eager), [b"%d" % n for n in range(200)]
    finished = []

    def write():
        with RawClient(server.address) as raw:
            for number in itertools.takewhile(lambda _: not stop.wait(0.02), itertools.count()):
                raw.append(topic, [Event(k, b"%d" % number, START_MS) for k in keys], per_batch=50)
                finished.append(number)

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        try:
            rounds = wait_until(lambda: server.partition(topic)["clean_rounds"], "compaction")
            while server.partition(topic)["clean_rounds"] < rounds + 3 and not writer.done():
                least = finished[-1]
                table = snapshot(server, topic, tmp_path / "t.parquet")
                assert len(table) == len(keys) and min(map(int, table.values())) >= least
        finally:
            stop.set()
    writer.result()


def test_more_than_fits_in_memory_is_spilled_and_uploaded_in_parts(new_server, bucket, tmp_path):
    server = new_server({"log.flush.policy": "never"}, bucket=None).start()
    cli, topic = Cli(server.address), server.raw.create_topic()
    source = (event._replace(key=b"%d" % (int(event.key) % 1000)) for event in blobs(70))
    written = server.raw.append(topic, source, per_batch=50)
    command = ["export", "snapshot", topic, "--to", f"{bucket.url}/t.parquet"]
    command += ["--s3-endpoint", bucket.endpoint]

    cli.env["TMPDIR"] = str(spill := tmp_path / "spill")
    assert "set TMPDIR" in cli.error(*command)
    assert not bucket.keys()
    spill.mkdir()
    cli(*command)
    table = contents(pyarrow.BufferReader(bucket.read("t.parquet")))
    assert table == {(0, event.key): event.value for event in written}
    assert not list(spill.iterdir())
