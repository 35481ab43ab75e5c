"""KIP-848: joining, reconciliation and fencing."""

from harness.codec import Message
from harness.raw import checked, only

from ..members import Consumer, describe, reconcile
from ..side import Side


def _pair(s: Side, partitions: int = 4) -> tuple[str, str, Consumer, Consumer]:
    topic, group = s.topic(partitions), s.name("group")
    first, second = (Consumer(s, group, id, [topic]).join() for id in "ab")
    reconcile(first, second)
    return topic, group, first, second


def _owning(s: Side, topic: str, *partitions: int) -> list[Message]:
    return [{"topic_id": s.id_of(topic), "partitions": list(partitions)}]


def a_member_joins_and_leaves_in_every_version(s: Side) -> None:
    topic = s.topic(2)
    for version, id in ((0, ""), (0, "own"), (1, "own")):
        group = s.name("group")
        member = Consumer(s, group, id, [topic], version, rack_id="rack").join()
        member.beat()
        member.acknowledge()
        s.every("ConsumerGroupDescribe", group_ids=[group])
        s.every("ConsumerGroupDescribe", group_ids=[group], include_authorized_operations=True)
        s.every("DescribeGroups", groups=[group])
        s.every("ListGroups")
        member.beat(member_epoch=-1)
        describe(s, group)
        member.join()


def partitions_are_granted_only_once_released(s: Side) -> None:
    topic, group = s.topic(4), s.name("group")
    first = Consumer(s, group, "a", [topic]).join()
    first.acknowledge()
    second = Consumer(s, group, "b", [topic]).join()
    describe(s, group)
    second.beat()
    first.beat()
    describe(s, group)
    first.beat()
    first.beat(topic_partitions=_owning(s, topic, 0, 1, 2, 3))
    first.beat(topic_partitions=_owning(s, topic, 0, 1, 2))
    second.acknowledge()
    first.acknowledge()
    describe(s, group)
    second.beat()
    describe(s, group)
    second.beat(member_epoch=-1)
    describe(s, group)
    first.beat()
    describe(s, group)


def a_member_that_does_not_hold_what_it_must_give_up(s: Side) -> None:
    topic, group = s.topic(4), s.name("group")
    first = Consumer(s, group, "a", [topic]).join()
    second = Consumer(s, group, "b", [topic]).join()
    first.beat(topic_partitions=[])
    second.beat()
    describe(s, group)


def the_target_moves_during_a_revocation(s: Side) -> None:
    topic, group = s.topic(6), s.name("group")
    first = Consumer(s, group, "a", [topic]).join()
    second = Consumer(s, group, "b", [topic]).join()
    first.beat()
    third = Consumer(s, group, "c", [topic]).join()
    first.beat()
    describe(s, group)
    reconcile(first, second, third)
    describe(s, group)


def the_reason_for_a_revocation_leaves(s: Side) -> None:
    topic, group = s.topic(4), s.name("group")
    first = Consumer(s, group, "a", [topic]).join()
    second = Consumer(s, group, "b", [topic]).join()
    first.beat()
    second.beat(member_epoch=-1)
    first.beat()
    reconcile(first)


def a_full_request_gets_the_assignment_again(s: Side) -> None:
    topic, _, first, _ = _pair(s)
    first.beat(rebalance_timeout_ms=120_000)
    first.beat(subscribed_topic_names=[topic])
    first.acknowledge(subscribed_topic_names=[topic])
    first.acknowledge(rebalance_timeout_ms=120_000, subscribed_topic_names=[topic])
    first.beat(rack_id="moved")
    first.beat(rebalance_timeout_ms=60_000)
    describe(s, first.group)


def wrong_epochs(s: Side) -> None:
    topic, group, first, second = _pair(s)
    now = first.epoch
    first.beat(member_epoch=now + 1)
    first.beat(member_epoch=now - 1)
    first.beat(member_epoch=now - 1, topic_partitions=_owning(s, topic, 0, 1, 2))
    first.beat(member_epoch=now - 1, topic_partitions=_owning(s, topic, 0, 1))
    first.beat(member_epoch=now - 1, topic_partitions=[])
    first.beat(member_epoch=now - 2, topic_partitions=[])
    second.beat(member_epoch=now - 1, topic_partitions=[])
    first.beat(member_id="stranger")
    first.beat(member_id="stranger", member_epoch=-1)
    first.beat(group_id=group + "-missing")
    first.beat(group_id=group + "-missing", member_epoch=-1)
    describe(s, group)


def a_known_member_joins_again(s: Side) -> None:
    _, group, first, second = _pair(s)
    first.join()
    describe(s, group)
    reconcile(first, second)


def a_member_joins_again_during_a_revocation(s: Side) -> None:
    topic, group = s.topic(4), s.name("group")
    first = Consumer(s, group, "a", [topic]).join()
    second = Consumer(s, group, "b", [topic]).join()
    first.beat()
    first.join()
    second.beat()


def a_member_that_does_not_revoke_in_time_is_fenced(s: Side) -> None:
    topic, group = s.topic(2), s.name("group")
    slow = Consumer(s, group, "a", [topic], rebalance_timeout_ms=200).join()
    heir = Consumer(s, group, "b", [topic]).join()
    slow.beat()

    def members() -> int:
        found = only(s.quiet.call("ConsumerGroupDescribe", 1, group_ids=[group])["groups"])
        return len(found["members"])

    s.wait(lambda: members() == 1, "the eviction")
    slow.acknowledge()
    heir.beat()
    describe(s, group)


def bad_heartbeats(s: Side) -> None:
    topic = s.topic()
    mistakes: list[Message] = [
        {"group_id": ""},
        {"group_id": " "},
        {"member_id": ""},
        {"member_id": " "},
        {"member_id": "", "member_epoch": 1},
        {"member_id": "", "member_epoch": -1},
        {"member_epoch": -2},
        {"member_epoch": -2, "instance_id": "nobody"},
        {"member_epoch": -3},
        {"instance_id": ""},
        {"rack_id": ""},
        {"rebalance_timeout_ms": -1},
        {"topic_partitions": None},
        {"topic_partitions": _owning(s, topic, 0)},
        {"subscribed_topic_names": None},
        {"subscribed_topic_names": []},
        {"server_assignor": "sticky"},
        {"server_assignor": ""},
        {"subscribed_topic_regex": "("},
        {"subscribed_topic_regex": "(?=a)a"},
        {"subscribed_topic_regex": "", "subscribed_topic_names": None},
    ]
    for version in (0, 1):
        for fields in mistakes:
            Consumer(s, s.name("group"), "a", [topic], version).join(**fields)
    s.call("ListGroups", 5)


def subscriptions_change(s: Side) -> None:
    topic, group, first, second = _pair(s)
    other = s.topic(2)
    for topics in ([topic, other], [other, topic, topic], [other], [], [topic, "missing"]):
        first.beat(subscribed_topic_names=topics)
        describe(s, group)
        reconcile(first, second)


def topics_appear_grow_and_go(s: Side) -> None:
    topic, group = s.name("topic"), s.name("group")
    member = Consumer(s, group, "a", [topic]).join()
    s.topic(name=topic)
    reconcile(member)
    grown = {"name": topic, "count": 3, "assignments": None}
    checked(only(s.call("CreatePartitions", 3, topics=[grown], timeout_ms=20_000)["results"]))
    s.settle()
    reconcile(member)
    s.delete_topic(topic)
    s.settle()
    describe(s, group)
    reconcile(member)
    s.topic(2, name=topic)
    reconcile(member)
    describe(s, group)


def a_topic_is_replaced_between_heartbeats(s: Side) -> None:
    topic = s.topic(2)
    member = Consumer(s, s.name("group"), "a", [topic]).join()
    s.delete_topic(topic)
    s.settle()
    s.topic(2, name=topic)
    reconcile(member)


def a_regular_expression_matches_whole_names(s: Side) -> None:
    stem, group = s.name("topic"), s.name("group")
    for name in ("-a", "-b", "-ab"):
        s.topic(2, name=stem + name)
    member = Consumer(s, group, "a", None, subscribed_topic_regex=f"{stem}-[a-c]").join()
    member.beat_until_assigned(4)
    describe(s, group)
    member.beat(subscribed_topic_regex="[")
    member.beat(subscribed_topic_regex="", subscribed_topic_names=[stem + "-ab"])
    reconcile(member)
    describe(s, group)


def the_range_assignor_pairs_up_partitions(s: Side) -> None:
    topics, group = [s.topic(5), s.topic(5), s.topic(2)], s.name("group")
    members = [Consumer(s, group, id, topics).join() for id in "cab"]
    reconcile(*members)
    describe(s, group)
    members.append(Consumer(s, group, "d", topics[:1]).join())
    reconcile(*members)
    describe(s, group)


def the_uniform_assignor_is_the_default_and_is_even(s: Side) -> None:
    # Which partitions a member gets is the assignor's choice.
    s.transcript.counted.add("partitions")
    topic, group = s.topic(6), s.name("group")
    members: list[Consumer] = []
    for id in "abc":
        members.append(Consumer(s, group, id, [topic], server_assignor=None).join())
        reconcile(*members)
        describe(s, group)
    members.pop(0).beat(member_epoch=-1)
    reconcile(*members)


def the_assignor_that_most_members_name_is_used(s: Side) -> None:
    s.transcript.counted.add("partitions")
    topic, group = s.topic(6), s.name("group")
    members = [Consumer(s, group, "a", [topic]).join()]
    members += [Consumer(s, group, id, [topic], server_assignor=None).join() for id in "bc"]
    for member in members:
        member.beat(server_assignor="range")
    reconcile(*members)
    describe(s, group)
    for member in members[:2]:
        member.beat(server_assignor="uniform")
    reconcile(*members)
    describe(s, group)


def a_static_member_keeps_its_partitions_while_away(s: Side) -> None:
    topic, group = s.topic(4), s.name("group")
    former, other = (Consumer(s, group, id, [topic], instance_id=f"i-{id}").join() for id in "ab")
    reconcile(former, other)
    returned = Consumer(s, group, "c", [topic], instance_id="i-a").join()
    epoch = former.epoch
    former.beat(member_epoch=-2)
    describe(s, group)
    other.beat()
    former.beat(member_epoch=epoch)
    former.commit(topic, 1, generation_id_or_member_epoch=epoch)
    returned.join()
    describe(s, group)
    former.beat(member_epoch=epoch)
    former.beat(member_epoch=epoch, instance_id=None)
    former.beat(member_epoch=-2)
    returned.beat(instance_id="stranger")
    returned.beat(instance_id="i-b")
    returned.beat(instance_id=None)
    returned.beat(member_epoch=-1)
    other.beat()
    describe(s, group)


def a_static_member_returns_to_a_changed_group(s: Side) -> None:
    topic, group = s.topic(4), s.name("group")
    former = Consumer(s, group, "a", [topic], instance_id="i-a").join()
    former.beat(member_epoch=-2)
    other = Consumer(s, group, "b", [topic], instance_id="i-b").join()
    describe(s, group)
    former.join()
    reconcile(former, other)
    describe(s, group)


def a_static_member_repeats_its_join(s: Side) -> None:
    Consumer(s, s.name("group"), "a", [s.topic()], instance_id="i-a").join().join()


def an_administrator_removes_members(s: Side) -> None:
    topic, group = s.topic(2), s.name("group")
    static = Consumer(s, group, "a", [topic], instance_id="i-a").join()
    dynamic = Consumer(s, group, "b", [topic]).join()
    for member in ({"group_instance_id": "i-a"}, {"member_id": "b"}, {"member_id": "stranger"}):
        s.call("LeaveGroup", 5, group_id=group, members=[member])
        describe(s, group)
    static.beat()
    dynamic.beat()


def a_full_group(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    members = [Consumer(s, group, id, [topic]).join() for id in "abcdefghi"]
    members[0].join()
    members[1].beat(member_epoch=-1)
    members[-1].join()


def only_empty_groups_are_deleted(s: Side) -> None:
    topic, group, first, second = _pair(s)
    first.commit(topic, 1)
    for states in (["Stable"], ["Reconciling"], ["Empty"]):
        s.call("ListGroups", 5, states_filter=states, types_filter=["Consumer"])
    for member in (first, second):
        s.call("DeleteGroups", 2, groups_names=[group])
        member.beat(member_epoch=-1)
    s.call("DeleteGroups", 2, groups_names=[group])
    describe(s, group)
    s.call("OffsetFetch", 7, group_id=group, topics=None)
    first.join()
