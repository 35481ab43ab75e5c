"""Transactions across kills, power cuts and failing disks."""

import re
import shutil
import sys

import pytest

from harness.batches import TRANSACTIONAL, batch, split
from harness.errors import Error
from harness.events import events
from harness.raw import LATEST, checked, produce_request, produced
from harness.transactions import Producer
from harness.wait import wait_until

A, B = list(events(3)), list(events(3, seed=1))
# Java's hash of the id and of the group is 0 modulo 4, which picks these partitions.
ID, GROUP, TOPIC = "d", "h", "orders"
STATE, OFFSETS = "__transaction_state-0", "__consumer_offsets-0"
WRITES, SYNCS = "write,writev,pwrite64,pwritev,pwritev2", "fdatasync,fsync"

both_protocols = pytest.mark.parametrize("v2", [False, True], ids=["v1", "v2"])
needs_strace = pytest.mark.skipif(sys.platform != "linux", reason="strace is Linux's")


@pytest.fixture
def server(new_server):
    server = new_server({"shutdown.flush.timeout.ms": 0}).start()
    server.raw.create_topic({"flush.policy": "never"}, partitions=2, name=TOPIC)
    return server


def open_transaction(server, v2=False, **options):
    producer = Producer(server.raw, ID, v2, **options).init()
    producer.write(TOPIC, A, 0)
    producer.write(TOPIC, A, 1)
    checked(producer.send_offset(GROUP, TOPIC, 7))
    return producer


def segment(server, partition):
    return server.data_dirs[0] / partition / f"{0:020}.log"


def restart(server, producer, *strace):
    server.kill()
    # With --seccomp-bpf, strace would not deliver an injected signal.
    command = ["strace", "-f", "-qq", "-y", "-o", str(server.directory / "trace")]
    server.wrapper = [*command, *strace] if strace else []
    producer.client = server.start().raw


def injecting(server, partition, fault):
    path = str(segment(server, partition))
    return ["-e", f"trace={WRITES}", "-P", path, "-e", f"inject={WRITES}:{fault}"]


def lose_last_batches(server, partition, count):
    """What a power cut does to writes that were not synced."""
    path = segment(server, partition)
    data, starts = path.read_bytes(), [0]
    for _ in split(data):
        starts.append(starts[-1] + 12 + int.from_bytes(data[starts[-1] + 8 :][:4], "big"))
    path.write_bytes(data[: starts[-1 - count]])
    for wal in server.wal_files():
        wal.unlink()


def visible(server):
    records = [server.raw.read_committed(TOPIC, partition=index) for index in (0, 1)]
    return records, server.raw.committed_offsets(GROUP)


def is_settled(server):
    raw = server.raw
    return all(raw.stable_offset(TOPIC, i) == raw.offset(TOPIC, LATEST, i) for i in (0, 1))


NOTHING, EVERYTHING = ([[], []], {}), ([A, A], {(TOPIC, 0): 7})


@both_protocols
def test_a_transaction_goes_on_through_a_kill_after_every_request(server, v2):
    producer = Producer(server.raw, ID, v2).init()
    steps = [
        lambda: v2 or checked(producer.add(TOPIC, 0)),
        lambda: checked(producer.produce(TOPIC, A, 0)),
        lambda: producer.write(TOPIC, A, 1),
        lambda: checked(producer.send_offset(GROUP, TOPIC, 7)),
        lambda: checked(producer.end(True)),
    ]
    for step in steps:
        restart(server, producer)
        assert visible(server) == NOTHING
        step()
    restart(server, producer)
    assert visible(server) == EVERYTHING


@needs_strace
@both_protocols
@pytest.mark.parametrize("partition", [STATE, OFFSETS, f"{TOPIC}-0", f"{TOPIC}-1"])
def test_a_kill_at_each_write_of_a_commit_leaves_all_or_nothing(server, v2, partition):
    producer = open_transaction(server, v2)
    restart(server, producer, *injecting(server, partition, "error=EIO:signal=KILL"))
    with pytest.raises(ConnectionError):
        producer.end(True)
    wait_until(lambda: not server.running, "the server to die")
    restart(server, producer)
    assert visible(server) == (NOTHING if partition == STATE else EVERYTHING)
    producer.commit()
    assert visible(server) == EVERYTHING and is_settled(server)


@both_protocols
@pytest.mark.parametrize("unmarked", [[], [f"{TOPIC}-1"], [OFFSETS, f"{TOPIC}-0", f"{TOPIC}-1"]])
def test_a_power_cut_after_the_decision_does_not_undo_it(server, v2, unmarked):
    producer = open_transaction(server, v2)
    producer.commit()
    server.kill()
    for partition in [STATE, *unmarked]:
        lose_last_batches(server, partition, 1)
    restart(server, producer)
    assert visible(server) == EVERYTHING and is_settled(server)
    producer.write(TOPIC, B)
    producer.abort()
    assert visible(server) == EVERYTHING


@needs_strace
@both_protocols
def test_each_step_is_synced_before_the_next_is_written(server, v2):
    producer = Producer(server.raw, ID, v2).init()
    server.settings["disk.wal.bytes"] = 0  # So that a sync names its partition.
    restart(server, producer, "-e", f"trace={WRITES},{SYNCS}", "-z")
    producer.write(TOPIC, A)
    producer.commit()
    server.kill()
    pattern = rf"(write|sync)\w*\(\d+<\S*/({STATE}|{TOPIC}-0)/\d+\.log>"
    calls = re.findall(pattern, (server.directory / "trace").read_text())
    calls = calls[calls.index(("write", STATE)) :]
    membership = decision = [("write", STATE), ("sync", STATE)]
    data = marker = [("write", f"{TOPIC}-0"), ("sync", f"{TOPIC}-0")]
    assert calls[:9] == membership + data + decision + marker + [("write", STATE)]


@needs_strace
def test_a_marker_that_cannot_be_written_holds_up_only_its_own_id(server):
    producer = open_transaction(server, v2=True)
    restart(server, producer, *injecting(server, f"{TOPIC}-1", "error=ENOSPC"))
    checked(producer.end(True))
    assert producer.describe()["transaction_state"] == "PrepareCommit"
    asked = {"transactional_id": ID, "transaction_timeout_ms": 1000}
    for _ in range(3):
        reply = server.raw.call("InitProducerId", 5, **asked)
        assert reply["error_code"] == Error.CONCURRENT_TRANSACTIONS
    assert server.raw.offset(TOPIC, LATEST) == len(A) + 1
    assert server.logs().count("cannot finish a transaction") == 1
    restart(server, producer)
    assert visible(server) == EVERYTHING


def test_a_commit_waits_for_an_offline_partition_and_others_go_on(server):
    producer = open_transaction(server)
    server.kill()
    home, away = server.partition_dir(TOPIC, 1), server.directory / "away"
    shutil.move(home, away)
    restart(server, producer)
    checked(producer.end(True))
    other = Producer(server.raw, "p").init()
    other.write(TOPIC, B)
    other.commit()
    assert server.raw.read_committed(TOPIC) == A + B
    server.kill()
    shutil.move(away, home)
    restart(server, producer)
    assert server.raw.read_committed(TOPIC, partition=1) == A
    assert producer.describe()["transaction_state"] == "CompleteCommit"


def test_deleting_the_offline_topic_frees_the_transaction(server):
    producer = open_transaction(server)
    server.kill()
    shutil.rmtree(server.partition_dir(TOPIC, 1))
    restart(server, producer)
    checked(producer.end(True))
    server.raw.delete_topic(TOPIC)
    producer.wait_for("CompleteCommit")


def test_no_batch_overtakes_one_that_was_told_to_retry(server):
    other, producer = server.raw.create_topic(), open_transaction(server)
    server.kill()
    shutil.rmtree(server.partition_dir(TOPIC, 1))
    restart(server, producer)
    checked(producer.end(True))

    def send(written, sequence):
        data = batch(
            written, producer_id=producer.id, epoch=0, sequence=sequence, flags=TRANSACTIONAL
        )
        request = produce_request(other, data) | {"transactional_id": ID}
        return produced(server.raw.call("Produce", 9, **request))["error_code"]

    assert send(A, 0) == Error.NOT_ENOUGH_REPLICAS
    server.raw.delete_topic(TOPIC)
    checked(producer.add(other))
    assert send(B, len(A)) == Error.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert (send(A, 0), send(B, len(A))) == (0, 0)


def test_a_transaction_that_the_coordinator_does_not_know_is_aborted_at_the_start(server):
    producer = open_transaction(server)
    server.kill()
    lose_last_batches(server, STATE, 3)
    restart(server, producer)
    assert visible(server) == NOTHING and is_settled(server)
    assert producer.end(True)["error_code"] == Error.INVALID_TXN_STATE


def test_nothing_is_aborted_while_part_of_the_coordinators_state_is_offline(server):
    producer = open_transaction(server)
    server.kill()
    home, away = server.data_dirs[0] / STATE, server.directory / "away"
    shutil.move(home, away)
    restart(server, producer)
    reply = server.raw.call("EndTxn", 4, committed=True, **producer.identity())
    assert reply["error_code"] == Error.COORDINATOR_NOT_AVAILABLE
    assert Producer(server.raw, "e").init().epoch == 0
    server.kill()
    shutil.move(away, home)
    restart(server, producer)
    producer.commit()
    assert visible(server) == EVERYTHING


def test_the_time_out_survives_a_restart(server):
    producer = open_transaction(server, timeout_ms=2000)
    restart(server, producer)
    producer.wait_for("CompleteAbort")
    assert visible(server) == NOTHING and is_settled(server)


def test_a_restore_goes_past_an_open_transactions_damaged_partition(server, bucket):
    producer = open_transaction(server)
    producer.commit()
    checked(producer.add(TOPIC, 1))
    server.flush()
    (index,) = (key for key in bucket.keys(f"topics/{TOPIC}-", ".index") if "/1/" in key)
    intact = bucket.read(index)
    bucket.write(index, bytes(len(intact)))
    server.lose_disk()
    server.args = ["--restore"]
    restart(server, producer)
    assert producer.end(True)["error_code"] == Error.INVALID_PRODUCER_ID_MAPPING
    bucket.write(index, intact)
    restart(server, producer)
    # The restore moves the group's offset back to the partition's end.
    assert visible(server) == ([A, A], {(TOPIC, 0): len(A) + 1}) and is_settled(server)
