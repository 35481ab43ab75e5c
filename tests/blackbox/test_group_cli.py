"""`tierlog group`, `tierlog consume --group`, and transactions as the command line sees them."""

import contextlib
import json
import signal
import uuid

import confluent_kafka
import pyarrow.parquet
import pytest

from harness.events import START_MS, Event, blobs, events
from harness.raw import checked
from harness.server import Tierlog
from harness.transactions import Producer
from harness.wait import wait_until

from .test_cli import Cli

EVENTS = list(events(40))
VALUES = [event.value for event in EVENTS]
QUICK_GROUPS = {
    "group.initial.rebalance.delay.ms": 0,
    "group.consumer.heartbeat.interval.ms": 100,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Tierlog(tmp_path_factory.mktemp("groups"), settings=QUICK_GROUPS) as running:
        yield running
        assert "panicked" not in running.all_logs()


@pytest.fixture
def cli(server):
    made = Cli(server.address)
    yield made
    for process in made.processes:
        process.kill()
        process.wait()


@pytest.fixture
def group():
    return f"group-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def topic(server):
    """Two partitions, with the first 30 events in one and the rest in the other."""
    name = server.raw.create_topic(partitions=2)
    server.raw.append(name, EVENTS[:30], partition=0)
    server.raw.append(name, EVENTS[30:], partition=1)
    return name


def offsets(server, group):
    return [offset for _, offset in sorted(server.raw.committed_offsets(group).items())]


@contextlib.contextmanager
def stock_member(server, group, topic, **settings):
    consumer = confluent_kafka.Consumer(
        {"bootstrap.servers": server.address, "group.id": group, "client.id": "stock"}
        | {"enable.auto.commit": False}
        | {name.replace("_", "."): value for name, value in settings.items()}
    )
    try:
        consumer.subscribe([topic])
        wait_assigned(consumer, 2)
        yield consumer
    finally:
        consumer.close()


def wait_assigned(consumer, count):
    def has_them():
        consumer.poll(0.02)
        return len(consumer.assignment()) == count

    wait_until(has_them, f"an assignment of {count} partitions")


def follow(cli, path, *args):
    with path.open("wb") as out:
        return cli.spawn("consume", "--follow", *args, stdout=out)


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_a_live_group_is_shown_and_protected(server, cli, group, topic, protocol):
    checked(server.raw.commit(group, topic, 12))
    with stock_member(server, group, topic, group_protocol=protocol):
        wait_until(lambda: cli.json("group", "describe", group)["state"] == "Stable", "the group")
        report = cli.json("group", "describe", group)
        (member,) = report["members"]
        assert (report["protocol"], report["lag"]) == (protocol, 18)
        assert (member["client_id"], member["host"]) == ("stock", "127.0.0.1")
        assert member["assignment"] == {topic: [0, 1]}
        assert [
            (row["committed_offset"], row["end_offset"], row["lag"], row["member"])
            for row in report["partitions"]
        ] == [(12, 30, 18, member["id"]), (None, 10, None, member["id"])]
        row = dict(name=group, state="Stable", protocol=protocol, members=1, lag=18, topics=[topic])
        assert row in cli.json("group", "list")
        rows = [line.split() for line in cli("group", "describe", group).decode().splitlines()]
        assert [topic, "0", "12", "30", "18", member["id"]] in rows

        assert "has members" in cli.error("group", "reset", group, "--to", "earliest")
        assert "has members" in cli.error("group", "delete", group)
        assert "has members" in cli.error("group", "delete", group, "--topic", topic)
        assert b"Would reset" in cli("group", "reset", group, "--to", "earliest", "--dry-run")
        assert offsets(server, group) == [12]
    cli("group", "reset", group, "--to", "latest")
    assert offsets(server, group) == [30, 10]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--to", "earliest"], [5, 0]),
        (["--to", "latest"], [30, 10]),
        (["--to", "20"], [20, 10]),
        (["--to", "2"], [5, 2]),
        (["--to", "1970-01-02"], [5, 0]),
        (["--to", "1h"], [30, 10]),
        (["--to", "3", "--partition", "1"], [7, 3]),
    ],
)
def test_reset_moves_offsets_unless_it_is_a_dry_run(server, cli, group, topic, options, expected):
    checked(server.raw.delete_records(topic, 5))
    checked(server.raw.commit(group, topic, 7))
    planned = cli.json("group", "reset", group, *options, "--dry-run")
    assert offsets(server, group) == [7]
    assert cli.json("group", "reset", group, *options) == planned | {"dry_run": False}
    assert offsets(server, group) == expected


def test_reset_finds_times_in_the_bucket_and_can_make_a_group(server, cli, group):
    topic, day = server.raw.create_topic(), 86_400_000
    start = 1_715_904_000_000  # 2024-05-17
    days = [Event(b"k", b"%d" % number, start + number * day) for number in range(4)]
    server.raw.append(topic, days)
    cli("produce", topic, stdin=b"today\n")
    server.offload(topic)
    assert b"the new group" in cli("group", "reset", group, "--topic", topic, "--to", "2024-05-19")
    assert cli.values(topic, "--group", group) == [b"2", b"3", b"today"]
    cli("group", "reset", group, "--to", "2h")
    assert cli.values(topic, "--group", group) == [b"today"]


def test_mistakes_get_one_sentence_and_change_nothing(server, cli, group, topic):
    for command in (["describe"], ["delete"], ["reset", "--to", "0"]):
        assert "does not exist" in cli.error("group", *command, group)
    checked(server.raw.commit(group, topic, 7))
    reset = ["group", "reset", group]
    assert "past the end" in cli.error(*reset, "--to", START_MS)
    assert "no partition 2" in cli.error(*reset, "--to", "0", "--partition", "0,2")
    assert "does not exist" in cli.error(*reset, "--to", "0", "--topic", f"{topic},missing")
    assert "no offsets" in cli.error("group", "delete", group, "--topic", "missing")
    assert cli.run(*reset, "--to", "yesterday").returncode == 2
    assert cli.run("consume", topic, "--group", "").returncode == 2
    assert cli.run("consume", topic, "--group", group, "--until", "1h").returncode == 2
    assert offsets(server, group) == [7]


def test_delete_takes_a_topic_or_the_group(server, cli, group, topic):
    other = server.raw.create_topic()
    for name in (topic, other):
        checked(server.raw.commit(group, name, 0))
    assert cli.json("group", "delete", group, "--topic", topic)["deleted"]
    assert server.raw.committed_offsets(group) == {(other, 0): 0}
    assert cli.json("group", "delete", group)["deleted"]
    assert group not in [row["name"] for row in cli.json("group", "list")]
    assert not cli.json("group", "delete", group, "--if-exists")["deleted"]


def test_a_groups_name_cannot_steer_the_terminal(server, cli, topic):
    name = "né\x1b[2J\n"
    checked(server.raw.commit(name, topic, 1))
    assert cli.json("group", "describe", name)["name"] == name
    for command in (["list"], ["describe", name], ["reset", name, "--to", "0"], ["delete", name]):
        assert r"né\x1b[2J\n" in cli("group", *command).decode()


def test_consume_resumes_after_the_last_record_that_it_printed(server, cli, group, topic):
    runs = [cli.values(topic, "--group", group, "--limit", limit) for limit in (0, 7, 1, 25, 99, 9)]
    assert [len(run) for run in runs] == [0, 7, 1, 25, 7, 0]
    assert sorted(value for run in runs for value in run) == sorted(VALUES)
    report = cli.json("group", "describe", group)
    assert (report["state"], report["lag"]) == ("Empty", 0)


def test_from_applies_only_to_a_new_group(server, cli, group, topic):
    assert cli.values(topic, "--group", group, "--from", "end") == []
    server.raw.append(topic, EVENTS[:2], partition=1)
    done = cli.run("consume", topic, "--group", group, "--from", "end")
    assert done.stdout.splitlines() == VALUES[:2] and b"group reset" in done.stderr


@pytest.mark.parametrize("ending", ["closed", "interrupted"])
def test_what_could_not_be_printed_is_not_committed(server, cli, group, ending):
    topic = server.raw.create_topic()
    server.raw.append(topic, blobs(2))
    process = cli.spawn("consume", topic, "--group", group, "--json")
    printed = b""
    while printed.count(b"\n") < 30:
        printed += process.stdout.read(4096)
    if ending == "closed":
        process.stdout.close()
    else:
        process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    # A pipe takes 64 KiB that nobody need read, which is three of these records.
    taken = printed.count(b"\n") + 4
    assert 0 < offsets(server, group)[0] <= taken
    first = json.loads(cli.values(topic, "--group", group, "--json", "--limit", 1)[0])
    assert first["offset"] == offsets(server, group)[0] - 1


def test_followers_share_a_topic_and_hand_it_over(server, cli, group, topic, tmp_path):
    paths = [tmp_path / "first", tmp_path / "second"]

    def printed():
        return sorted(line for path in paths if path.exists() for line in path.read_bytes().split())

    def write(seed, partitions):
        values = [b"%d-%d" % (seed, partition) for partition in range(partitions)]
        for partition, value in enumerate(values):
            server.raw.append(topic, [Event(b"k", value, START_MS)], partition)
        expected.extend(values)
        wait_until(lambda: printed() == sorted(expected), "the records")

    def shares():
        members = cli.json("group", "describe", group)["members"]
        return sorted(len(member["assignment"].get(topic, [])) for member in members)

    expected = []
    cli("group", "reset", group, "--topic", topic, "--to", "latest")
    first = follow(cli, paths[0], topic, "--group", group)
    write(0, 2)
    second = follow(cli, paths[1], topic, "--group", group)
    wait_until(lambda: shares() == [1, 1], "the rebalance")
    write(1, 2)
    assert len(paths[1].read_bytes().split()) == 1
    first.terminate()
    assert first.wait(60) == 0
    cli("topic", "alter", topic, "--partitions", 3)
    write(2, 3)
    server.restart(kill=True)
    cli("topic", "alter", topic, "--partitions", 4)
    write(3, 4)
    second.send_signal(signal.SIGINT)
    assert second.wait(60) == 0
    assert offsets(server, group) == [34, 14, 2, 1]


def test_consume_shares_a_group_with_a_stock_client(server, cli, group, topic, tmp_path):
    with stock_member(server, group, topic, heartbeat_interval_ms=100) as consumer:
        follow(cli, tmp_path / "out", topic, "--group", group)
        wait_assigned(consumer, 1)
        share = VALUES[:30] if consumer.assignment()[0].partition == 1 else VALUES[30:]
        wait_until(lambda: (tmp_path / "out").read_bytes().splitlines() == share, "its share")
    # Now the command leads the group, and assigns for both.
    wait_until(lambda: offsets(server, group) == [30, 10], "the rest")
    consumer = confluent_kafka.Consumer({"bootstrap.servers": server.address, "group.id": group})
    with contextlib.closing(consumer):
        consumer.subscribe([topic])
        wait_assigned(consumer, 1)


def test_consume_says_when_it_cannot_join(server, cli, group, topic):
    with stock_member(server, group, topic, partition_assignment_strategy="roundrobin"):
        assert "range assignor" in cli.error("consume", topic, "--group", group)


@pytest.mark.parametrize("cold", [False, True])
def test_only_committed_records_are_read_unless_asked(server, cli, group, tmp_path, cold):
    topic, producer = server.raw.create_topic(), Producer(server.raw, group).init()

    def write(*pairs):
        producer.write(topic, [Event(key, value, START_MS) for key, value in pairs])

    write((b"a", b"kept"), (b"b", b"replaced"))
    producer.commit()
    write((b"a", b"aborted"), (b"c", b"aborted"))
    producer.abort()
    write((b"b", b"kept too"))
    producer.commit()
    if cold:
        server.offload(topic)
    write((b"a", b"open"))

    assert server.metric("tierlog_open_transactions") == 1
    assert server.metric("tierlog_oldest_transaction_seconds") > 0
    committed = [b"kept", b"replaced", b"kept too"]
    assert cli.values(topic) == cli.values(topic, "--group", group) == committed
    assert offsets(server, group) == [8]
    assert cli.values(topic, "--from", 4) == [b"kept too"]
    everything = [b"kept", b"replaced", b"aborted", b"aborted", b"kept too", b"open"]
    assert cli.values(topic, "--uncommitted") == everything
    cli("export", "snapshot", topic, "--to", tmp_path / "table.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "table.parquet")
    assert table["value"].to_pylist() == ["kept", "kept too"]
    producer.abort()
