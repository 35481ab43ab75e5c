"""Committed offsets: who may commit, what is read back, and offsets in transactions."""

from typing import Any

from blackbox.protocol import SERVED
from harness.codec import Message
from harness.groups import subscription

from ..members import (
    Consumer,
    Member,
    admit,
    form,
    gather,
    offsets,
    protocols,
    reconcile,
    stabilise,
)
from ..producers import Writer
from ..side import Side


def _read(s: Side, group: str, topic: str | None, since: int = 7, **options: Any) -> None:
    """In every version from `since`. Without a topic, all that the group has."""
    topics = topic and [{"name": topic, "partition_indexes": [0, 1]}]
    asked: Message = {"group_id": group, "topics": topics}
    s.every("OffsetFetch", since=since, groups=[asked], **asked, **options)


def _delete(s: Side, group: str, *topics: str, partitions: tuple[int, ...] = (0,)) -> None:
    indexes = [{"partition_index": index} for index in partitions]
    s.call(
        "OffsetDelete",
        0,
        group_id=group,
        topics=[{"name": t, "partitions": indexes} for t in topics],
    )


def commits_are_read_back_in_every_version(s: Side) -> None:
    topic, group = s.topic(2), s.name("group")
    _read(s, group, topic, since=1)
    _read(s, group, None, since=2)
    for version in SERVED["OffsetCommit"]:
        topics = offsets(topic, version, committed_leader_epoch=0, committed_metadata="né")
        s.call("OffsetCommit", version, group_id=group, topics=topics)
        _read(s, group, topic, since=1)
    _read(s, group, None, since=2)
    s.every("DescribeGroups", groups=[group])
    s.every("ListGroups")


def odd_commits(s: Side) -> None:
    topic, group = s.topic(2), s.name("group")
    for topics in (
        offsets(topic, 5, committed_metadata=None),
        offsets(topic, -1),
        offsets(topic, -7, committed_leader_epoch=-5),
        offsets(topic, 1 << 62, committed_leader_epoch=9),
        offsets(topic, 1, committed_metadata="x" * 4096),
        offsets(topic, 2, committed_metadata="é" * 4096),
        offsets(topic, 3, committed_metadata="x" * 4097) + offsets(topic, 3, 1),
        offsets(topic, 4) + offsets(topic, 5),
        offsets("missing", 1) + offsets(topic, 6, 7) + offsets(topic, 6, -1) + offsets(topic, 6, 1),
        [{"name": topic, "partitions": []}],
        [],
    ):
        s.call("OffsetCommit", 9, group_id=group, topics=topics)
        _read(s, group, None, since=9)


def commits_that_create_no_group(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    s.every("OffsetCommit", group_id=group, topics=offsets("missing", 1))
    member: Message = {"member_id": "stranger", "generation_id_or_member_epoch": 3}
    s.every("OffsetCommit", group_id=group, topics=offsets(topic, 1), **member)
    s.call("ListGroups", 5)


def the_group_without_a_name(s: Side) -> None:
    topic = s.topic(2)
    s.every("OffsetCommit", group_id="", topics=offsets(topic, 1))
    _read(s, "", topic, since=1)
    _delete(s, "", topic)
    s.call("DeleteGroups", 2, groups_names=[""])


def odd_fetches(s: Side) -> None:
    topic, group, other = s.topic(), s.name("group"), s.name("group")
    s.commit(group, topic, 1)
    for topics in (
        [],
        [{"name": topic, "partition_indexes": []}],
        [{"name": topic, "partition_indexes": [0, 7, -1]}],
        [{"name": "missing", "partition_indexes": [0]}],
    ):
        asked: Message = {"group_id": group, "topics": topics}
        s.every("OffsetFetch", groups=[asked], **asked)
    several = [{"group_id": name, "topics": None} for name in (group, other)]
    s.every("OffsetFetch", since=8, groups=several)
    s.every("OffsetFetch", since=8, groups=[])


def classic_commits_in_each_state(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    member, newcomer = Member(s, group), Member(s, group)

    def commit() -> None:
        member.commit(topic, 1)
        member.commit(topic, 2, generation_id_or_member_epoch=9)
        member.commit(topic, 3, generation_id_or_member_epoch=-1)
        member.commit(topic, 4, member_id="stranger")
        member.commit(topic, 5, member_id="")
        member.commit(topic, 6, group_instance_id="stranger")
        s.every("OffsetCommit", group_id=group, topics=offsets(topic, 7))
        _read(s, group, None, since=9)

    gather(member)
    commit()
    stabilise(member)
    commit()
    admit(newcomer, [member])
    commit()
    member.leave()
    newcomer.joined()
    newcomer.leave()
    commit()


def commits_under_the_new_protocol(s: Side) -> None:
    topic, group = s.topic(2), s.name("group")
    member = Consumer(s, group, "a", [topic]).join()
    for version in SERVED["OffsetCommit"]:
        member.commit(topic, version, version=version)
    for epoch in (member.epoch + 1, member.epoch - 1, 0, -1):
        member.commit(topic, 1, generation_id_or_member_epoch=epoch)
    member.commit(topic, 1, member_id="stranger")
    s.commit(group, topic, 1)
    for id, epoch in (("a", member.epoch), ("a", 9), ("a", -1), ("x", 1), (None, -1), (None, 1)):
        asked = {"group_id": group, "member_id": id, "member_epoch": epoch, "topics": None}
        s.call("OffsetFetch", 9, groups=[asked])
    member.beat(member_epoch=-1)
    member.commit(topic, 1)
    s.commit(group, topic, 1)


def a_commit_with_the_epoch_at_which_the_partition_was_assigned(s: Side) -> None:
    topic, group = s.topic(2), s.name("group")
    first = Consumer(s, group, "a", [topic]).join()
    earlier = first.epoch
    second = Consumer(s, group, "b", [topic]).join()

    def commit() -> None:
        for partition in (0, 1):
            for epoch in (earlier - 1, earlier, earlier + 1):
                first.commit(topic, epoch, partition, generation_id_or_member_epoch=epoch)

    first.beat()
    commit()
    reconcile(first, second)
    commit()
    second.beat(member_epoch=-1)
    reconcile(first)
    commit()


def deleting_a_topic_deletes_its_offsets(s: Side) -> None:
    doomed, topic, group = s.topic(), s.topic(), s.name("group")
    for name in (doomed, topic):
        s.commit(group, name, 1)
    s.delete_topic(doomed)
    s.settle()
    s.topic(name=doomed)
    s.wait(lambda: len(s.quiet.committed_offsets(group)) == 1, "the offset to go")
    _read(s, group, None)
    _read(s, group, doomed)


def offsets_are_deleted_unless_subscribed_to(s: Side) -> None:
    used, unused = s.topic(), s.topic(2)
    simple, classic, new, connect = (s.name("group") for _ in range(4))
    _delete(s, simple, used)
    for group in (simple, classic, new, connect):
        s.commit(group, used, 1)
        s.commit(group, unused, 1)
    form(Member(s, classic, protocols=protocols("range", metadata=subscription([used]))))
    Consumer(s, new, "a", [used]).join()
    form(Member(s, connect, protocol_type="connect"))
    for group in (simple, classic, new, connect):
        _delete(s, group, used, unused, "missing", partitions=(0, 1))
        _delete(s, group)
        _read(s, group, None, since=9)
    s.call("ListGroups", 5)


def an_unreadable_subscription_protects_every_offset(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    s.commit(group, topic, 1)
    form(Member(s, group, protocols=protocols("range", metadata=b"\0")))
    _delete(s, group, topic)


def transactional_offsets_wait_for_their_marker(s: Side) -> None:
    topic = s.topic(2)
    for v2 in (False, True):
        group, writer = s.name("group"), Writer(s, v2).init()
        for offset, end in ((1, writer.abort), (2, writer.commit), (3, writer.abort)):
            writer.send_offset(group, topic, offset)
            for stable in (False, True):
                _read(s, group, topic, require_stable=stable)
                _read(s, group, None, require_stable=stable)
            end()
            _read(s, group, topic, require_stable=True)
        s.call("DescribeGroups", 6, groups=[group])


def the_later_written_commit_wins(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    first, second = Writer(s).init(), Writer(s).init()
    first.send_offset(group, topic, 1)
    s.commit(group, topic, 2)
    _read(s, group, None, since=9, require_stable=True)
    first.commit()
    _read(s, group, None, since=9)
    first.send_offset(group, topic, 3)
    second.send_offset(group, topic, 4)
    for writer in (second, first):
        writer.commit()
        _read(s, group, None, since=9)
        _read(s, group, None, since=9, require_stable=True)


def pending_offsets_are_deleted_too(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    by_offset, by_group = s.name("group"), s.name("group")
    for group in (by_offset, by_group):
        writer.send_offset(group, topic, 1)
    _delete(s, by_offset, topic)
    s.call("DeleteGroups", 2, groups_names=[by_group])
    writer.commit()
    for group in (by_offset, by_group):
        _read(s, group, topic, since=9, require_stable=True)
    s.call("ListGroups", 5)


def transactional_commits_need_their_group_added(s: Side) -> None:
    topic, group, writer = s.topic(), s.name("group"), Writer(s).init()
    s.every("TxnOffsetCommit", until=4, **writer.committing(group, topic))
    writer.send_offset(group, topic, 1)
    writer.commit()
    s.every("TxnOffsetCommit", until=4, **writer.committing(group, topic, 2))
    _read(s, group, topic, since=9, require_stable=True)


def odd_transactional_commits(s: Side) -> None:
    topic, group, writer = s.topic(2), s.name("group"), Writer(s).init()
    writer.send_offset(group, topic, 1)
    for topics in (
        offsets("missing", 1) + offsets(topic, 2, 7) + offsets(topic, 2, 1),
        offsets(topic, 3, committed_metadata="x" * 4097),
        offsets(topic, 4, committed_metadata=None, committed_leader_epoch=3),
        [],
    ):
        s.every("TxnOffsetCommit", **writer.committing(group, topic, topics=topics))
    writer.commit()
    _read(s, group, None)


def transactional_commits_by_classic_members(s: Side) -> None:
    topic, group, writer = s.topic(), s.name("group"), Writer(s).init()
    s.settled("AddOffsetsToTxn", 4, group_id=group, **writer.identity())
    member = Member(s, group, "one")

    def commit() -> None:
        own: Message = {"member_id": member.id, "generation_id": member.generation}
        for sender in (
            own,
            own | {"generation_id": 9},
            own | {"generation_id": -1},
            own | {"member_id": "stranger"},
            own | {"member_id": "stranger", "group_instance_id": "one"},
            own | {"group_instance_id": "stranger"},
            {},
        ):
            s.every("TxnOffsetCommit", since=3, **writer.committing(group, topic, **sender))

    s.every("TxnOffsetCommit", since=3, **writer.committing(group, topic, generation_id=1))
    gather(member)
    commit()
    stabilise(member)
    commit()
    admit(Member(s, group), [member])
    commit()


def transactional_commits_under_the_new_protocol(s: Side) -> None:
    topic, group, writer = s.topic(2), s.name("group"), Writer(s).init()
    s.settled("AddOffsetsToTxn", 4, group_id=group, **writer.identity())
    first, second = (Consumer(s, group, id, [topic]).join() for id in "ab")
    reconcile(first, second)
    for id in ("a", "b", "stranger", ""):
        for epoch in (first.epoch + 1, first.epoch, first.epoch - 1, 0, -1):
            sender: Message = {"member_id": id, "generation_id": epoch}
            s.every("TxnOffsetCommit", since=3, **writer.committing(group, topic, **sender))
