"""One sync covers a disk's partitions, and a start puts back what their segments have lost."""

import pytest

from harness import tools
from harness.batches import batch
from harness.events import blobs, events
from harness.raw import RawClient, checked, produce_request

EVENTS = list(events(60))
NO_UPLOADS = {"shutdown.flush.timeout.ms": 0}
PARTITIONS = 20


def fill(raw, topic, records=EVENTS):
    for partition in range(PARTITIONS):
        for start in range(0, len(records), 20):
            checked(raw.produce(topic, batch(records[start : start + 20]), partition))


def lose_segments(server, topic, keep=lambda data: b""):
    """The worst that a power cut can do: no segment has ever been synced."""
    for partition in range(PARTITIONS):
        for path in server.segment_files(topic, index=partition):
            path.write_bytes(keep(path.read_bytes()))


def read_all(raw, topic):
    return [raw.read(topic, partition=partition) for partition in range(PARTITIONS)]


@pytest.fixture
def server(new_server):
    return new_server(NO_UPLOADS).start()


@pytest.mark.parametrize(
    "keep",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:100] + bytes(512) + data[612:] + bytes(300),
    ],
    ids=["nothing", "half", "a hole and zeros"],
)
def test_acknowledged_records_outlive_their_segments_bytes(server, keep):
    topic = server.raw.create_topic(partitions=PARTITIONS)
    fill(server.raw, topic)
    server.kill()
    lose_segments(server, topic, keep)
    server.start()
    assert read_all(server.raw, topic) == [EVENTS] * PARTITIONS
    assert "restored records from the write-ahead log" in server.logs()


def test_partitions_share_syncs(server):
    topic = server.raw.create_topic(partitions=200)
    request = produce_request(topic, batch(EVENTS[:1]))
    (row,) = request["topic_data"][0]["partition_data"]
    request["topic_data"][0]["partition_data"] = [row | {"index": index} for index in range(200)]
    before = server.metric("tierlog_syncs_total")
    with RawClient(server.address) as writer:
        for _ in range(5):
            answers = writer.call("Produce", 9, **request)["responses"][0]["partition_responses"]
            assert [answer["error_code"] for answer in answers] == [0] * 200
    assert server.metric("tierlog_syncs_total") - before < 500


def test_bulk_writes_are_written_once(server):
    topic = server.raw.create_topic()
    server.raw.append(topic, blobs(2), per_batch=16)
    assert not server.wal_files()


def test_a_deleted_topics_records_do_not_turn_up_in_its_namesake(new_server):
    server = new_server(NO_UPLOADS | {"bucket.undelete.ms": 0}).start()
    topic = server.raw.create_topic(partitions=PARTITIONS)
    fill(server.raw, topic)
    server.raw.delete_topic(topic)
    server.raw.create_topic({"flush.policy": "never"}, partitions=PARTITIONS, name=topic)
    fill(server.raw, topic, EVENTS[40:])
    server.restart(kill=True)
    assert read_all(server.raw, topic) == [EVENTS[40:]] * PARTITIONS


def test_it_stays_within_its_bytes(new_server):
    server = new_server(NO_UPLOADS | {"disk.wal.bytes": 100_000}).start()
    topic = server.raw.create_topic(partitions=PARTITIONS)
    for _ in range(3):
        fill(server.raw, topic)
    assert server.partition(topic)["local_bytes"] * PARTITIONS > 300_000
    assert 50_000 < sum(path.stat().st_size for path in server.wal_files()) <= 100_000


def test_damage_ends_the_start_and_names_the_way_on(server):
    topic = server.raw.create_topic(partitions=PARTITIONS)
    fill(server.raw, topic)
    server.kill()
    (path,) = server.wal_files()
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)
    assert f"{path} is damaged" in server.failed_start()
    assert f"{path} is damaged" in tools.error_message("dump", path)
    assert path.read_bytes() == data
    path.unlink()
    assert read_all(server.start().raw, topic) == [EVENTS] * PARTITIONS


def test_two_of_three_nodes_have_everything_after_a_power_cut_on_all(new_cluster):
    cluster = new_cluster().start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2, 3], [2, 3, 1]] * (PARTITIONS // 2))
    fill(cluster.raw, topic)
    cluster.kill()
    for node in cluster.nodes.values():
        lose_segments(node, topic)
    cluster.start([2, 3])
    for partition in range(PARTITIONS):
        cluster.raw.append(topic, EVENTS[:1], partition)
    assert read_all(cluster.raw, topic) == [EVENTS + EVENTS[:1]] * PARTITIONS
