"""Transactions as a partition sees them: the last stable offset, aborted lists and markers."""

from typing import Any

from harness.batches import TRANSACTIONAL, batch
from harness.codec import Message
from harness.raw import fetch_request, produce_request

from ..producers import Writer
from ..records import EVENTS, fetch, inspect, producers
from ..side import Side


def _marker(writer: Writer, topic: str, partition: int = 0, **changes: Any) -> Message:
    topics = [{"name": topic, "partition_indexes": [partition]}]
    return {"producer_id": writer.id, "producer_epoch": writer.epoch, "topics": topics} | changes


def the_earliest_open_transaction_holds_back_the_rest(s: Side) -> None:
    topic, first, second = s.topic(), Writer(s).init(), Writer(s).init()
    s.append(topic, EVENTS[:2])
    first.add(topic)
    inspect(s, topic)
    first.put(topic)
    second.put(topic)
    s.append(topic, EVENTS[10:12])
    for end in (second.commit, first.abort):
        inspect(s, topic)
        for offset in (2, 4, 8, 20):
            fetch(s, topic, {0: offset}, isolation_level=1)
        for target in (-2, -3, EVENTS[1].timestamp, EVENTS[10].timestamp):
            s.list_offset(topic, target, isolation_level=1)
        end()
    inspect(s, topic)


def aborted_lists_from_every_offset(s: Side) -> None:
    topic, long, short = s.topic(), Writer(s).init(), Writer(s, v2=True).init()
    long.put(topic)
    for end in (short.abort, short.commit, short.abort):
        short.put(topic)
        end()
    long.put(topic)
    long.abort()
    long.add(topic)
    long.abort()
    long.put(topic)
    long.commit()
    for offset in range(s.offset(topic, -1) + 1):
        fetch(s, topic, {0: offset}, isolation_level=1)
    named = {"topic": topic, "topic_id": s.id_of(topic)}
    asked = named | {"partitions": [{"partition_max_bytes": 1 << 20}]}
    for level in (0, 1):
        s.every("Fetch", topics=[asked], isolation_level=level)


def a_short_answer_lists_aborts_whose_markers_lie_beyond_it(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    for _ in range(3):
        writer.put(topic)
    writer.abort()
    for offset in range(7):
        fetch(s, topic, {0: offset}, isolation_level=1, partition_max_bytes=1)


def a_commit_wakes_a_committed_reader(s: Side) -> None:
    topic, writer, reader = s.topic(), Writer(s).init(), s.connect()
    request = fetch_request(topic, {0: 0}, isolation_level=1, max_wait_ms=60_000)
    reader.send("Fetch", 12, **request)
    writer.put(topic)
    writer.commit()
    reader.receive()


def records_are_deleted_under_a_transaction(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    writer.put(topic)
    writer.put(topic)
    s.delete_records(topic, 3)
    s.list_offset(topic, -1, isolation_level=1)
    producers(s, topic)
    writer.abort()
    fetch(s, topic, {0: 3}, isolation_level=1)


def a_plain_write_during_a_transaction(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    writer.put(topic)
    plain = batch(EVENTS[:2], producer_id=writer.id, epoch=writer.epoch, sequence=2)
    s.produce(topic, plain)
    writer.commit()
    s.produce(topic, plain)
    inspect(s, topic)


def a_transactional_batch_without_a_transactional_id(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    writer.add(topic)
    s.every("Produce", **writer.producing(topic, transactional_id=None))
    request = produce_request(topic, batch(EVENTS[:2]))
    s.call("Produce", 11, transactional_id=writer.transactional_id, **request)
    inspect(s, topic)


def a_transactional_batch_without_a_producer_id(s: Side) -> None:
    request = produce_request(s.topic(), batch(EVENTS[:2], flags=TRANSACTIONAL))
    s.call("Produce", 11, transactional_id=Writer(s).init().transactional_id, **request)


def an_administrator_aborts_a_transaction(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init().successor()
    writer.put(topic)
    for changes in ({"producer_epoch": 0}, {}):
        s.call("WriteTxnMarkers", 1, markers=[_marker(writer, topic, **changes)])
        s.list_offset(topic, -1, isolation_level=1)
    writer.end(True)


def an_administrator_commits_a_transaction(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    writer.put(topic)
    s.call("WriteTxnMarkers", 1, markers=[_marker(writer, topic, transaction_result=True)])


def markers_of_other_epochs_and_coordinators(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init().successor()
    writer.put(topic)
    writer.commit()
    changes: Message
    for changes in (
        {"producer_epoch": 0},
        {"coordinator_epoch": 5},
        {"coordinator_epoch": 5},
        {"coordinator_epoch": 4},
        {"coordinator_epoch": 5, "producer_epoch": 3, "transaction_result": True},
    ):
        s.call("WriteTxnMarkers", 1, markers=[_marker(writer, topic, **changes)])
        inspect(s, topic)


def markers_for_odd_places(s: Side) -> None:
    topic, writer, other = s.topic(), Writer(s).init(), Writer(s).init()
    for markers in (
        [],
        [_marker(writer, "missing")],
        [_marker(writer, topic, 7)],
        [_marker(writer, topic), _marker(other, topic)],
    ):
        s.call("WriteTxnMarkers", 1, markers=markers)
    inspect(s, topic)


def producers_of_odd_places(s: Side) -> None:
    topic = s.topic(2)
    for name, indexes in ((topic, [0, 1]), (topic, [7, -1]), (topic, []), ("missing", [0])):
        s.call("DescribeProducers", 0, topics=[{"name": name, "partition_indexes": indexes}])
    s.call("DescribeProducers", 0, topics=[{"name": "a b", "partition_indexes": [0]}])
    s.call("DescribeProducers", 0, topics=[])
