"""The subcommands that talk to a running server."""

import base64
import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
import threading
import uuid

import pytest
from kafka.partitioner.default import murmur2

from harness import HOST
from harness.events import START_MS, Event, events
from harness.server import binary, environment
from harness.wait import wait_until


class Cli:
    def __init__(self, address):
        self.env = environment() | {"TIERLOG_SERVER": address}
        self.processes = []

    def run(self, *args, stdin=b""):
        command = [binary(), *map(str, args)]
        return subprocess.run(command, input=stdin, capture_output=True, env=self.env, timeout=100)

    def __call__(self, *args, stdin=b""):
        done = self.run(*args, stdin=stdin)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *args, stdin=b""):
        return json.loads(self(*args, "--json", stdin=stdin))

    def values(self, *args):
        return self("consume", *args).splitlines()

    def records(self, *args):
        return [json.loads(line) for line in self.values(*args, "--json")]

    def error(self, *args, stdin=b""):
        done = self.run(*args, stdin=stdin)
        last_line = done.stderr.decode().splitlines()[-1]
        assert (done.returncode, last_line[:7]) == (1, "error: "), done.stderr
        return last_line[7:]

    def spawn(self, *args, **streams):
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
        self.processes.append(
            subprocess.Popen([binary(), *map(str, args)], env=self.env, bufsize=0, **streams)
        )
        return self.processes[-1]


@pytest.fixture
def cli_for():
    made = []
    yield lambda address: made.append(Cli(address)) or made[-1]
    for process in (process for cli in made for process in cli.processes):
        process.kill()
        process.wait()


@pytest.fixture
def cli(cli_for, broker):
    return cli_for(broker.address)


@pytest.fixture
def name():
    return f"cli-{uuid.uuid4().hex[:8]}"


def as_lines(source):
    return b"".join(event.value + b"\n" for event in source)


def numbered(count, width=1):
    return [b"%0*d" % (width, number) for number in range(count)]


def wait_for_end(raw, topic, offset):
    wait_until(lambda: raw.offset(topic, -1) == offset, f"{topic} to end at {offset}")


def test_a_topic_is_created_altered_and_deleted(cli_for, server):
    cli = cli_for(server.address)
    assert cli.json("topic", "list") == []
    create = ["topic", "create", "t", "--partitions", 2, "--config", "retention.ms=5000000"]
    assert cli(*create) == b"Created topic t with 2 partitions.\n"
    assert "--if-not-exists" in cli.error(*create)
    assert cli.json(*create, "--if-not-exists") == {"name": "t", "created": False, "partitions": 2}
    assert cli("topic", "list").split() == b"TOPIC PARTITIONS REPLICAS t 2 1".split()

    def state():
        described = cli.json("topic", "describe", "t")
        return len(described["partitions"]), described["overrides"]

    assert "segment.ms" in cli.error("topic", "alter", "t", "-c", "segment.ms=soon", "-p", 3)
    assert "partitions" in cli.error("topic", "alter", "t", "-c", "segment.ms=9000", "-p", 1)
    assert state() == (2, {"retention.ms": "5000000"})
    cli("topic", "alter", "t", "-c", "segment.ms=9000", "--delete-config", "retention.ms", "-p", 3)
    assert state() == (3, {"segment.ms": "9000"})

    assert cli.json("topic", "delete", "t") == {"name": "t", "deleted": True}
    assert "does not exist" in cli.error("topic", "delete", "t")
    assert cli.json("topic", "delete", "t", "--if-exists")["deleted"] is False


@pytest.mark.unlike_kafka
def test_refusals_give_the_reason(cli, name):
    assert "retention.ms" in cli.error("topic", "create", name, "-c", "retension.ms=1")
    assert "replica" in cli.error("topic", "create", name, "-r", 3).lower()
    for command in ["topic", "describe"], ["consume"], ["flush"]:
        assert name in cli.error(*command, name)
    assert name not in [topic["name"] for topic in cli.json("topic", "list")]
    for command in ["topic", "create"], ["produce"], ["flush"]:
        assert "not a topic name" in cli.error(*command, "..")
        assert cli.error(*command, "a/\x1b[2J\n").startswith(r"'a/\x1b[2J\n' is not a topic name")


@pytest.mark.parametrize("listener", ["kafka", "http"])
def test_history_is_replayed_from_the_bucket_given_either_address(cli_for, server, listener):
    cli = cli_for(server.address if listener == "kafka" else f"http://{server.http_address}")
    # The Kafka listener is no proxy, so a request that went there would fail.
    cli.env |= dict.fromkeys(["http_proxy", "ALL_PROXY"], f"http://{server.address}")
    lines = as_lines(events(2000))
    cli("topic", "create", "t", "-c", "local.retention.ms=0", "-c", "segment.bytes=100000")
    cli("produce", "t", stdin=lines)
    assert cli.json("flush", "t")["partitions"] == 1
    (partition,) = cli.json("topic", "describe", "t")["partitions"]
    assert partition["local_start_offset"] == partition["tiered_end_offset"] == 2000
    assert cli("topic", "describe", "t").splitlines()[3].split()[:6] == (
        b"0 0-1999 none 0 B 0-1999".split()
    )
    cli("produce", "t", stdin=b"hot\n")
    assert cli("consume", "t") == lines + b"hot\n"
    assert cli("flush").startswith(b"Everything is in the bucket")


def test_a_wrong_address_is_explained(cli_for, server):
    assert f"http://{server.http_address}" in cli_for(server.http_address).error("topic", "list")
    assert "HTTP listener" in cli_for(f"http://{server.address}").error("flush")
    server.stop()
    assert "tierlog serve" in cli_for(server.address).error("topic", "list")


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_other_clients_read_what_produce_writes(cli, broker, topic, library, codec):
    source = list(events(300, jitter_ms=500))
    options = ["--key-field", "user", "--timestamp-field", "time", "--compression", codec]
    assert cli.json("produce", topic, *options, stdin=as_lines(source))["records"] == 300
    assert library.read(broker.address, topic, 300) == list(enumerate(source))


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_consume_reads_what_other_clients_write(cli, broker, topic, library, codec):
    source = list(events(300, jitter_ms=500))
    library.write(broker.address, topic, source, codec)
    read = [(r["key"].encode(), r["value"].encode(), r["timestamp"]) for r in cli.records(topic)]
    assert read == source


def test_keys_go_where_the_java_client_puts_them_and_stay_in_order(cli, raw):
    topic = raw.create_topic({"max.message.bytes": 5000}, partitions=5)
    source = [("é" * (number % 9) + str(number % 101), str(number)) for number in range(5000)]
    lines = "".join(f"{key}\t{value}\n" for key, value in source).encode()
    cli("produce", topic, "--key-separator", "\t", stdin=lines)
    read = sorted(cli.records(topic), key=lambda record: record["partition"])
    expected = [((murmur2(key.encode()) & 0x7FFFFFFF) % 5, key, value) for key, value in source]
    expected.sort(key=lambda record: record[0])
    assert [(r["partition"], r["key"], r["value"]) for r in read] == expected


def test_headers_tombstones_and_a_chosen_partition(cli, raw):
    topic = raw.create_topic({"cleanup.policy": "compact"}, partitions=3)
    assert cli.error("produce", topic, stdin=b"x\n").startswith("line 1 has no key")
    assert "0 to 2" in cli.error("produce", topic, "-p", 3)
    cli("produce", topic, "--tombstones", "-p", 2, "-H", "a=1=2", "-H", "a=", stdin=b"gone\n")
    (record,) = cli.records(topic, "-p", 2)
    assert (record["key"], record["value"]) == ("gone", None)
    assert record["headers"] == [{"key": "a", "value": "1=2"}, {"key": "a", "value": ""}]
    assert cli.records(topic, "-p", "0,1") == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(cli, name, tmp_path, encoding):
    path = tmp_path / "in.jsonl"
    path.write_bytes(' {"k": "é"}\t\r\n\r\n  \r\n{"k": "🌋"}'.encode(encoding))
    cli("produce", name, path, "-k", "k")
    read = [(record["key"], record["value"]) for record in cli.records(name)]
    assert read == [("é", '{"k": "é"}'), ("🌋", '{"k": "🌋"}')]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"t": 1700000000000', "is not JSON"),
        (b"{}", "has no field t"),
        (b'{"t": 1700000000}', "--timestamp-unit"),
        (b'{"t": "01/02/2024"}', "01/02/2024"),
        (b'{"t": "2024-01-02", "x": "%s"}' % (b"x" * 3000), "max.message.bytes"),
    ],
    ids=["syntax", "field", "unit", "date", "size"],
)
def test_a_bad_line_stops_a_file_before_it_starts_and_a_pipe_where_it_is(
    cli, raw, tmp_path, line, cause
):
    topic = raw.create_topic({"max.message.bytes": 2000})
    good = b'{"t": 1700000000000}\n'
    path = tmp_path / "in"
    path.write_bytes(good * 500 + b"\n" + line + b"\n" + good)
    error = cli.error("produce", topic, path, "-t", "t")
    assert error.startswith("line 502 ") and cause in error
    assert error.endswith("nothing was written")
    assert cli("consume", topic) == b""
    error = cli.error("produce", topic, "-t", "t", stdin=path.read_bytes())
    assert error.endswith("everything up to line 500 was written, and nothing after it")
    assert cli("consume", topic) == good * 500


def test_a_bad_file_creates_no_topic(cli, name, tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes(b"[\n]\n")
    assert cli.error("produce", name, path).startswith("line 1 is not JSON")
    assert "does not exist" in cli.error("consume", name)


def test_produce_respects_a_server_that_creates_no_topics(cli_for, new_server):
    cli = cli_for(new_server({"auto.create.topics.enable": False}).start().address)
    assert "tierlog topic create t" in cli.error("produce", "t", stdin=b"x\n")


def test_bytes_survive_raw_and_json_output(cli, topic):
    values = [b" \xff\x00\r", b"", "\x1b[2Jé".encode()]
    data = b"\n".join(values) + b"\n"
    cli("produce", topic, "--format", "raw", stdin=data)
    assert cli("consume", topic) == data
    binary_record, *text_records = cli.records(topic)
    assert "value" not in binary_record
    assert base64.b64decode(binary_record["value_base64"]) == values[0]
    assert [record["value"].encode() for record in text_records] == values[1:]


def test_a_terminal_gets_no_control_characters(cli, raw, topic):
    raw.append(topic, [Event(b"k", b"\x1b[2J\xff\xc2\x9b\xc3\xa9", START_MS)])
    ours, theirs = pty.openpty()
    with open(ours, "rb") as screen, open(theirs, "wb") as terminal:
        assert cli.spawn("consume", topic, stdout=terminal).wait(60) == 0
        assert screen.readline().decode() == "\\x1b[2J\\xff\\u{9b}é\r\n"


def test_ranges_are_half_open_and_include_late_records(cli, raw, topic):
    day = 86_400_000
    days = [0, 1, 3, 2, 0, 4, 1]  # Counted from 2020-01-01.
    source = [Event(b"k", b"%d" % n, 1_577_836_800_000 + d * day) for n, d in enumerate(days)]
    raw.append(topic, source, per_batch=2)
    cli("produce", topic, stdin=b"7\n")

    def offsets(*args):
        return [int(value) for value in cli.values(topic, *args)]

    assert offsets("--from", "2020-01-02", "--until", "2020-01-04") == [1, 3, 6]
    assert offsets("--from", "2020-01-02", "--until", "2020-01-04", "--follow") == [1, 3, 6]
    assert offsets("--from", "2020-01-04T01:00+01:00") == [2, 5, 7]
    assert offsets("--from", "2h") == [7]
    assert offsets("--from", 3, "--until", 5) == [3, 4]
    assert offsets("--from", 1, "--limit", 2) == [1, 2]
    assert offsets("--from", "end") == offsets("--from", "2200-01-01") == offsets("-n", 0) == []
    assert "past the end" in cli.error("consume", topic, "--from", 9)
    assert "swap" in cli.error("consume", topic, "--from", "1h", "--until", "2h")
    assert cli.run("consume", topic, "--from", "01/02/2020").returncode == 2

    raw.delete_records(topic, 5)
    done = cli.run("consume", topic, "--from", 2)
    assert done.stdout == b"5\n6\n7\n" and b"starts at offset 5" in done.stderr


def test_a_slow_pipe_reaches_a_follower_line_by_line(cli, topic):
    follower = cli.spawn("consume", topic, "--follow", "--until", 3)
    producer = cli.spawn("produce", topic)
    for line in b"a\n", b"b\n", b"c\n":
        producer.stdin.write(line)
        assert follower.stdout.readline() == line
    assert follower.wait(60) == 0
    assert producer.communicate(timeout=60) == (f"Wrote 3 records to {topic}.\n".encode(), b"")


def test_a_follower_finds_new_partitions_and_notices_deletion(cli, raw, topic):
    cli("produce", topic, stdin=b"old\n")
    follower = cli.spawn("consume", topic, "--follow")
    assert follower.stdout.readline() == b"old\n"
    cli("topic", "alter", topic, "--partitions", 2)
    wait_until(lambda: len(raw.metadata(topic)["partitions"]) == 2, "the new partition")
    cli("produce", topic, "--partition", 1, stdin=b"new\n")
    assert follower.stdout.readline() == b"new\n"
    cli("topic", "delete", topic)
    assert follower.wait(60) == 1 and b"was deleted" in follower.stderr.read()


def test_a_closed_pipe_is_a_quiet_exit(cli, topic):
    cli("produce", topic, stdin=b"\n".join(numbered(5000, 200)))
    consumer = cli.spawn("consume", topic)
    consumer.stdout.readline()
    consumer.stdout.close()
    assert (consumer.wait(60), consumer.stderr.read()) == (0, b"")


def test_an_interrupted_produce_says_what_was_written(cli, raw, topic):
    producer = cli.spawn("produce", topic)
    producer.stdin.write(b"a\nb\nunfinished")
    wait_for_end(raw, topic, 2)
    producer.send_signal(signal.SIGINT)
    assert producer.wait(60) == 1
    assert b"up to line 2 " in producer.stderr.read()
    assert cli.values(topic) == [b"a", b"b"]


@contextlib.contextmanager
def lossy_relay(address, budget):
    """Relays to `address`, and cuts each connection after `budget` bytes of replies."""
    host, port = address.split(":")
    cuts = []

    def pump(source, target, remaining):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if (remaining := remaining - len(data)) < 0:
                    cuts.append(data)
                    break
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        source.close()

    def accept(listener):
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection((host, int(port)))
                for ends in (near, far, float("inf")), (far, near, budget):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=accept, args=(listener,), daemon=True).start()
        yield f"{HOST}:{listener.getsockname()[1]}", cuts


def test_lost_acknowledgements_neither_lose_nor_repeat_lines(cli, broker, raw):
    topic = raw.create_topic({"max.message.bytes": 1000})
    lines = numbered(3000, 100)
    with lossy_relay(broker.address, 4000) as (address, cuts):
        cli("produce", topic, "--server", address, stdin=b"\n".join(lines))
    assert len(cuts) >= 3
    assert cli.values(topic) == lines


def test_produce_and_follow_outlast_a_crash(cli_for, server):
    cli = cli_for(server.address)
    cli("topic", "create", "t")
    producer, follower = cli.spawn("produce", "t"), cli.spawn("consume", "t", "-f", "-n", 2)
    producer.stdin.write(b"before\n")
    assert follower.stdout.readline() == b"before\n"
    server.kill()
    producer.stdin.write(b"during\n")
    server.start()
    assert follower.communicate(timeout=60)[0] == b"during\n"
    assert producer.communicate(timeout=60)[0] == b"Wrote 2 records to t.\n"


def test_produce_gives_up_on_a_server_that_stays_away(cli_for, server):
    cli = cli_for(server.address)
    cli("topic", "create", "t")
    producer = cli.spawn("produce", "t", "--timeout", "2s")
    producer.stdin.write(b"a\n")
    assert cli.values("t", "-f", "-n", 1) == [b"a"]
    server.kill()
    error = producer.communicate(b"b\n", timeout=60)[1].decode()
    assert producer.returncode == 1
    assert "gave up after 2s" in error and "may have been" in error


def test_consume_names_a_damaged_batch(cli_for, server):
    cli = cli_for(server.address)
    for line in b"first", b"second", b"third":
        cli("produce", "t", stdin=line)
    (segment,) = server.partition_dir("t").glob("*.log")
    with segment.open("r+b") as file:
        os.pwrite(file.fileno(), b"S", file.read().index(b"second"))
    done = cli.run("consume", "t")
    assert (done.returncode, done.stdout) == (1, b"first\n")
    assert b"partition 0 is damaged at offset 1" in done.stderr
    assert cli.values("t", "--from", 2) == [b"third"]
