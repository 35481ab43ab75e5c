"""The transaction coordinator, under the first protocol unless a name says version 2."""

from blackbox.protocol import SERVED
from harness.codec import Message

from ..members import SOON_MS
from ..producers import Writer
from ..records import inspect
from ..side import Side


def _partitions(topic: str, *indexes: int) -> list[Message]:
    return [{"name": topic, "partitions": list(indexes)}]


def a_transaction_in_every_version(s: Side) -> None:
    topic, group = s.topic(2), s.name("group")
    for version in SERVED["AddPartitionsToTxn"]:
        writer = Writer(s).init()
        writer.describe()
        s.settled("AddPartitionsToTxn", version, **writer.adding(_partitions(topic, 0, 1)))
        s.settled("Produce", 3 + version, **writer.producing(topic))
        s.settled("AddOffsetsToTxn", min(version, 4), group_id=group, **writer.identity())
        s.settled("TxnOffsetCommit", min(version, 4), **writer.committing(group, topic, version))
        s.settled("EndTxn", min(version, 4), committed=version % 2 == 0, **writer.identity())
        writer.wait_for("CompleteAbort" if version % 2 else "CompleteCommit")
        s.call("OffsetFetch", 7, group_id=group, topics=None)
    inspect(s, topic)
    inspect(s, topic, 1)


def each_start_raises_the_epoch(s: Side) -> None:
    writer = Writer(s)
    s.every("InitProducerId", transactional_id=writer.transactional_id, transaction_timeout_ms=5000)
    writer.describe()
    writer.init().describe()


def bad_starts(s: Side) -> None:
    name = s.name("txn")
    for timeout in (0, -1, 900_001):
        s.every("InitProducerId", transactional_id=name, transaction_timeout_ms=timeout)
    s.every("InitProducerId", transactional_id="", transaction_timeout_ms=1000)
    for id in (name, None):
        asked: Message = {"transactional_id": id, "transaction_timeout_ms": 900_000}
        s.every("InitProducerId", since=3, producer_id=4, producer_epoch=-1, **asked)
        s.every("InitProducerId", since=3, producer_id=-1, producer_epoch=0, **asked)
    s.call("DescribeTransactions", 0, transactional_ids=[name, ""])
    s.call("ListTransactions", 2)


def a_producer_asks_for_its_own_next_epoch(s: Side) -> None:
    for version in (3, 4, 5):
        writer = Writer(s).init()

        def ask(writer: Writer = writer, version: int = version, **changes: int) -> None:
            asked = writer.identity() | changes
            s.settled("InitProducerId", version, transaction_timeout_ms=1000, **asked)

        ask()
        ask()
        ask(producer_epoch=1)
        ask(producer_epoch=0)
        ask(producer_epoch=9)
        ask(producer_epoch=2, producer_id=1 << 50)
        writer.successor()
        ask(producer_epoch=2)
        writer.describe()


def an_unknown_id_may_quote_any_epoch(s: Side) -> None:
    asked = {"transactional_id": s.name("txn"), "producer_id": 1 << 50, "producer_epoch": 7}
    for _ in range(2):
        s.settled("InitProducerId", 4, transaction_timeout_ms=1000, **asked)


def a_successor_aborts_and_fences(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    zombie = Writer(s).init()
    zombie.put(topic)
    zombie.send_offset(group, topic, 1)
    successor = zombie.successor()
    successor.describe()
    inspect(s, topic)
    s.call("OffsetFetch", 7, group_id=group, topics=None, require_stable=True)
    zombie.try_everything(topic, group)
    successor.put(topic)
    zombie.try_everything(topic, group)
    successor.commit()
    inspect(s, topic)


def a_start_during_a_transaction_is_told_to_wait(s: Side) -> None:
    writer = Writer(s).init()
    writer.put(s.topic())
    name = writer.transactional_id
    s.call("InitProducerId", 5, transactional_id=name, transaction_timeout_ms=1000)


def a_successor_under_version_2(s: Side) -> None:
    topic, zombie = s.topic(), Writer(s, v2=True).init()
    zombie.put(topic)
    successor = zombie.successor()
    zombie.try_everything(topic, s.name("group"))
    successor.put(topic)
    successor.commit()
    inspect(s, topic)


def a_zombie_restarts_during_its_successors_transaction(s: Side) -> None:
    topic, zombie = s.topic(), Writer(s).init()
    successor = zombie.successor()
    successor.put(topic)
    s.settled("InitProducerId", 5, transaction_timeout_ms=1000, **zombie.identity())
    successor.end(True)


def a_producer_restarts_its_own_transaction(s: Side) -> None:
    topic = s.topic()
    for v2 in (False, True):
        writer = Writer(s, v2).init()
        writer.put(topic)
        for _ in range(2):
            s.settled("InitProducerId", 5, transaction_timeout_ms=1000, **writer.identity())
        writer.describe()
    inspect(s, topic)


def wrong_identities(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    writer = Writer(s).init()
    writer.try_everything(topic, group, producer_id=1 << 50)
    writer.try_everything(topic, group, producer_epoch=5)
    writer.try_everything(topic, group, transactional_id=s.name("txn"))
    writer.try_everything(topic, group, transactional_id="")
    writer.describe()
    inspect(s, topic)


def ends_are_repeated_and_contradicted(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()

    def end_both_ways() -> None:
        for committed in (True, False):
            s.every("EndTxn", until=4, committed=committed, **writer.identity())

    end_both_ways()
    writer.put(topic)
    writer.commit()
    end_both_ways()
    writer.put(topic)
    writer.abort()
    end_both_ways()
    inspect(s, topic)


def partitions_are_added_all_or_none(s: Side) -> None:
    topic, other, writer = s.topic(2), s.topic(), Writer(s).init()
    for topics in (_partitions(topic, 0, 7), _partitions(topic, 0) + _partitions("missing", 0)):
        s.every("AddPartitionsToTxn", **writer.adding(topics))
    writer.describe()
    for topics in (_partitions(topic, 1, 1), _partitions(topic, 1) + _partitions(other, 0), []):
        s.settled("AddPartitionsToTxn", 3, **writer.adding(topics))
        writer.describe()
    writer.commit()
    for partition in (0, 1):
        inspect(s, topic, partition)


def a_broker_verifies_partitions(s: Side) -> None:
    topic, writer, idle = s.topic(2), Writer(s).init(), Writer(s).init()
    writer.add(topic)
    both = [
        *writer.adding(_partitions(topic, 0, 1), verify_only=True)["transactions"],
        *idle.adding(_partitions(topic, 0), verify_only=True)["transactions"],
    ]
    s.every("AddPartitionsToTxn", since=4, transactions=both)
    stale = writer.adding(_partitions(topic, 0), verify_only=True, producer_epoch=3)
    s.every("AddPartitionsToTxn", since=4, **stale)
    writer.describe()
    idle.describe()


def a_write_to_a_partition_that_was_not_added(s: Side) -> None:
    topic, writer = s.topic(2), Writer(s).init()
    s.every("Produce", until=11, **writer.producing(topic))
    writer.put(topic, partition=1)
    s.every("Produce", until=11, **writer.producing(topic))
    inspect(s, topic)


def a_write_that_arrives_after_its_marker(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    writer.put(topic)
    writer.abort()
    s.every("Produce", until=11, **writer.producing(topic, sequence=2))
    s.every("Produce", until=11, **writer.producing(topic, sequence=0))
    inspect(s, topic)


def sequences_go_on_across_transactions(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    writer.put(topic)
    writer.commit()
    writer.add(topic)
    for sequence in (4, 2, 2, 0):
        s.settled("Produce", 11, **writer.producing(topic, sequence))
    writer.commit()
    writer.init().add(topic)
    for sequence in (4, 0):
        s.settled("Produce", 11, **writer.producing(topic, sequence))
    inspect(s, topic)


def a_write_overtakes_one_that_failed_verification(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    s.settled("Produce", 11, **writer.producing(topic, 0))
    writer.add(topic)
    s.settled("Produce", 11, **writer.producing(topic, 2))


def a_later_write_under_another_transactional_id(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    writer.put(topic)
    s.settled("Produce", 11, **writer.producing(topic, 2, transactional_id=s.name("txn")))


def a_repeat_from_the_last_transaction_precedes_the_next(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    writer.put(topic)
    writer.commit()
    writer.add(topic)
    for sequence in (0, 2):
        s.settled("Produce", 11, **writer.producing(topic, sequence))


def a_transaction_times_out(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    writers = [Writer(s, v2, timeout_ms=SOON_MS).init() for v2 in (False, True)]
    for writer in writers:
        writer.put(topic)
        writer.wait_for("CompleteAbort")
    inspect(s, topic)
    for writer in writers:
        s.settled("Produce", 12 if writer.v2 else 11, **writer.producing(topic, 2))
        s.every("AddOffsetsToTxn", group_id=group, **writer.identity())
        writer.end(True)
        s.settled("InitProducerId", 5, transaction_timeout_ms=1000, **writer.identity())


def a_topic_is_deleted_during_a_transaction(s: Side) -> None:
    doomed, topic, writer = s.topic(), s.topic(), Writer(s).init()
    writer.put(doomed)
    writer.put(topic)
    s.delete_topic(doomed)
    s.settle()
    writer.commit()
    inspect(s, topic)


def transactions_are_listed_and_described(s: Side) -> None:
    topic = s.topic(3)
    writers = [Writer(s).init() for _ in range(4)]
    for writer in writers[1:]:
        writer.put(topic)
        writer.put(topic, partition=2)
    writers[2].commit()
    writers[3].abort()
    names = [writer.transactional_id for writer in writers]
    s.call("DescribeTransactions", 0, transactional_ids=[*names, "missing"])
    s.call("DescribeTransactions", 0, transactional_ids=[])
    for states in ([], ["Ongoing"], ["ongoing"], ["Empty", "CompleteAbort", "x"], ["Dead"]):
        s.every("ListTransactions", state_filters=states)
    s.every("ListTransactions", producer_id_filters=[writers[1].id, 1 << 50])
    s.every("ListTransactions", since=1, duration_filter=3_600_000)
    for pattern in ("", ".*txn[23]", "txn", "("):
        s.call("ListTransactions", 2, transactional_id_pattern=pattern)


def version_2_adds_partitions_and_raises_the_epoch_itself(s: Side) -> None:
    topic, group, writer = s.topic(2), s.name("group"), Writer(s, v2=True).init()
    for version, end in ((12, writer.commit), (13, writer.abort), (12, writer.commit)):
        s.settled("Produce", version, **writer.producing(topic))
        writer.describe()
        writer.send_offset(group, topic, writer.epoch)
        end()
        s.call("OffsetFetch", 7, group_id=group, topics=None, require_stable=True)
        inspect(s, topic)
    inspect(s, topic, 1)


def version_2_ends_are_repeated_and_contradicted(s: Side) -> None:
    topic, writer = s.topic(), Writer(s, v2=True).init()
    for first in (True, False):
        writer.put(topic)
        before = writer.identity()
        (writer.commit if first else writer.abort)()
        for committed in (first, not first):
            s.settled("EndTxn", 5, committed=committed, **before)
        writer.end(True)
        s.settled("EndTxn", 5, committed=first, **before | {"producer_epoch": writer.epoch + 1})
        writer.put(topic)
        s.settled("EndTxn", 5, committed=first, **before)
        writer.commit()
        s.settled("EndTxn", 5, committed=first, **before)
    inspect(s, topic)


def version_2_aborts_when_nothing_is_open(s: Side) -> None:
    topic, writer = s.topic(), Writer(s, v2=True).init()
    writer.end(True)
    before = writer.identity()
    writer.abort()
    s.settled("EndTxn", 5, committed=False, **before)
    writer.abort()
    writer.put(topic)
    writer.commit()
    writer.abort()
    inspect(s, topic)


def version_2_keeps_a_late_write_out_of_the_next_transaction(s: Side) -> None:
    topic, group, writer = s.topic(2), s.name("group"), Writer(s, v2=True).init()
    writer.put(topic)
    late = [writer.producing(topic, 2), writer.producing(topic, 0), writer.producing(topic, 0, 1)]
    late_offset = writer.committing(group, topic)
    writer.abort()
    for _ in range(2):
        for request in late:
            s.every("Produce", since=12, **request)
        s.settled("TxnOffsetCommit", 5, **late_offset)
        writer.put(topic)
    writer.commit()
    inspect(s, topic)
    inspect(s, topic, 1)


def version_2_starts_at_sequence_0(s: Side) -> None:
    topic, writer = s.topic(2), Writer(s, v2=True).init()
    s.every("Produce", since=12, **writer.producing(topic, 5))
    writer.describe()
    writer.put(topic)
    writer.commit()
    s.every("Produce", since=12, **writer.producing(topic, 2))
    old = Writer(s).init()
    old.add(topic)
    s.settled("Produce", 11, **old.producing(topic, 5))
    inspect(s, topic)


def a_producer_moves_between_the_versions(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    for writes_v2, ends_v2 in ((False, True), (True, False), (False, False), (True, True)):
        writer.v2 = writes_v2
        writer.put(topic)
        writer.v2 = ends_v2
        writer.commit()
    inspect(s, topic)
