"""What the server asks of the kernel, seen and slowed by strace."""

import re
import select
import sys

import pytest

from harness.batches import batch
from harness.events import events
from harness.raw import RawClient, checked, produce_request, produced
from harness.wait import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="strace is Linux's")

EVENTS = list(events(200))
TOPIC = "traced"
SEGMENT = f"{TOPIC}-0/{0:020}.log"
WAL = "tierlog.wal.0"
WRITES = "write,writev,pwrite64,pwritev,pwritev2,sendto,sendmsg"

# Without a write-ahead log, small writes take the way of bulk ones.
either_file = pytest.mark.parametrize("synced", [WAL, SEGMENT], ids=["wal", "segment"])


def start_traced(new_server, calls, inject=None, synced=WAL, **options):
    """Returns the server and its trace file. `inject` applies to the `synced` file alone."""
    settings = {"disk.wal.bytes": 0} if synced == SEGMENT else {}
    server = new_server({"shutdown.flush.timeout.ms": 0} | settings, **options)
    trace = server.directory / "trace"
    server.wrapper = ["strace", "-f", "--seccomp-bpf", "-qq", "-y", "-s", "64", "-o", str(trace)]
    server.wrapper += ["-e", f"trace={calls}"]
    if inject:
        server.wrapper += ["-P", str(server.data_dirs[0] / synced), "-e", f"inject={inject}"]
    return server.start(), trace


def finished_calls(trace):
    """In order of completion, with the halves of interrupted lines joined."""
    calls, begun = [], {}
    for line in trace.read_text().splitlines():
        thread, text = line.split(maxsplit=1)
        if text.endswith("<unfinished ...>"):
            begun[thread] = text
        else:
            calls.append(begun.pop(thread) + text if text.startswith("<...") else text)
    return calls


def test_hot_fetches_go_out_by_sendfile(new_server, library):
    server, trace = start_traced(new_server, "sendfile")
    server.raw.append(server.raw.create_topic(name=TOPIC), EVENTS)
    assert library.read(server.address, TOPIC, len(EVENTS)) == list(enumerate(EVENTS))
    server.stop()
    pattern = re.compile(rf"sendfile\(\d+<socket:.*{SEGMENT}>.* = (\d+)$")
    sent = sum(int(found[1]) for call in finished_calls(trace) if (found := pattern.match(call)))
    assert sent == (server.data_dirs[0] / SEGMENT).stat().st_size


@pytest.mark.parametrize(
    ("configs", "acks", "synced", "expected"),
    [
        ({}, -1, WAL, "write copy sync reply"),
        ({}, -1, SEGMENT, "write sync reply"),
        ({"flush.policy": "always"}, 1, WAL, "write copy sync reply"),
        ({"flush.policy": "never"}, -1, WAL, "write reply"),
    ],
)
def test_the_order_of_sync_and_reply(new_server, configs, acks, synced, expected):
    server, trace = start_traced(new_server, f"fdatasync,{WRITES}", synced=synced)
    server.raw.create_topic(configs, name=TOPIC)
    server.raw.append(server.raw.create_topic(name="first"), EVENTS)  # It creates the log's file.
    for event in EVENTS[:20]:
        checked(server.raw.produce(TOPIC, batch([event]), acks=acks))
    server.stop()
    steps = []
    for call in finished_calls(trace):
        if SEGMENT in call:
            steps.append("sync" if call.startswith("fdatasync") else "write")
        elif steps and WAL in call and call.startswith("fdatasync"):
            steps.append("sync")
        elif WAL in call and f"{TOPIC}-0" in call:
            steps.append("copy")
        elif steps and "<socket:" in call and TOPIC in call:
            steps.append("reply")
    assert " ".join(steps).startswith(" ".join([expected] * 20))


@either_file
def test_writers_share_syncs(new_server, synced):
    server, trace = start_traced(new_server, "fdatasync", "fdatasync:delay_exit=100ms", synced)
    server.raw.create_topic(name=TOPIC)
    writers = [RawClient(server.address) for _ in range(10)]
    for number, event in enumerate(EVENTS[:40]):
        writers[number % 10].send("Produce", 9, **produce_request(TOPIC, batch([event])))
    offsets = [checked(produced(w.receive()))["base_offset"] for w in writers for _ in range(4)]
    assert sorted(offsets) == list(range(40))
    server.stop()
    assert 1 <= sum(call.startswith("fdatasync") for call in finished_calls(trace)) <= 10


@pytest.mark.parametrize(("synced", "dirs"), [(WAL, 2), (SEGMENT, 1)], ids=["wal", "segment"])
def test_a_slow_sync_hides_its_records_and_stalls_none_that_it_does_not_cover(
    new_server, synced, dirs
):
    delay = "fdatasync:delay_enter=3s:when=1"
    server, _ = start_traced(new_server, "fdatasync", delay, synced, data_dirs=dirs)
    server.raw.create_topic(name=TOPIC, partitions=2)
    with RawClient(server.address) as writer:
        checked(writer.produce(TOPIC, batch(EVENTS[:1]), acks=1))
        writer.send("Produce", 9, **produce_request(TOPIC, batch(EVENTS[1:])))
        assert server.raw.append(TOPIC, EVENTS[:10], 1) == server.raw.read(TOPIC, partition=1)
        assert server.raw.offset(TOPIC, -1) == 0
        assert server.raw.fetch(TOPIC, 0, max_wait_ms=0)["records"] == b""
        assert not select.select([writer.socket], [], [], 0)[0]
        assert checked(produced(writer.receive()))["base_offset"] == 1
    assert server.raw.read(TOPIC) == EVENTS


@either_file
def test_a_failed_sync_is_never_acknowledged(new_server, synced):
    failure = "fdatasync:error=EIO:when=1"
    server, _ = start_traced(new_server, "fdatasync", failure, synced, data_dirs=2)
    server.raw.create_topic(name=TOPIC, partitions=2)
    # A later sync may succeed although the kernel has dropped the pages.
    for _ in range(5):
        answer = server.raw.produce(TOPIC, batch(EVENTS))
        assert answer["error_code"] != 0 and answer["base_offset"] == -1
    assert server.partition(TOPIC)["error"]
    assert server.metric("tierlog_offline_partitions") == 1
    assert server.raw.append(TOPIC, EVENTS, 1) == server.raw.read(TOPIC, partition=1)


@pytest.mark.parametrize("trigger", [{"flush.messages": 100}, {"flush.ms": 50}])
def test_kafkas_flush_settings_add_syncs(new_server, trigger):
    server, trace = start_traced(new_server, "fdatasync")
    server.raw.create_topic({"flush.policy": "never"} | trigger, name=TOPIC)
    server.raw.append(TOPIC, EVENTS)
    wait_until(lambda: WAL in trace.read_text(), "a sync of the write-ahead log")
