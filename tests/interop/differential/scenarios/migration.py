"""Groups that move between the classic protocol and KIP-848, with and without members."""

from harness.groups import assignment, subscription

from ..members import Consumer, Member, describe, form, gather, protocols, reconcile, wait_for_group
from ..side import Side


def _classic(s: Side, group: str, topic: str, instance: str | None = "i-old") -> Member:
    """Static by default: the range assignor orders members by instance id, else by member id."""
    return Member(s, group, instance, protocols=protocols("range", metadata=subscription([topic])))


def _owning(topic: str, *partitions: int) -> list[dict[str, object]]:
    return protocols("range", metadata=subscription([topic], {topic: partitions}))


def _upgraded(s: Side) -> tuple[str, str, Member, Consumer]:
    topic, group = s.topic(4), s.name("group")
    gather(old := _classic(s, group, topic))
    old.sync({old: assignment({topic: range(4)})})
    return topic, group, old, Consumer(s, group, "new", [topic], instance_id="i-recent").join()


def an_empty_group_changes_protocol_and_keeps_its_offsets(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    s.commit(group, topic, 1)
    for offset in (2, 3):
        new = Consumer(s, group, "new", [topic]).join()
        describe(s, group)
        s.call("OffsetFetch", 7, group_id=group, topics=None)
        new.beat(member_epoch=-1)
        form(old := _classic(s, group, topic, None))
        old.commit(topic, offset)
        describe(s, group)
        old.leave()


def an_eager_member_lives_in_an_upgraded_group(s: Side) -> None:
    topic, group, old, new = _upgraded(s)
    describe(s, group)
    old.heartbeat()
    old.commit(topic, 1)
    old.join()
    old.heartbeat()
    old.sync()
    old.heartbeat()
    reconcile(new)
    old.commit(topic, 2)
    describe(s, group)


def a_cooperative_member_gives_up_partitions_in_two_joins(s: Side) -> None:
    topic, group, old, new = _upgraded(s)
    old.join(protocols=_owning(topic, 0, 1, 2, 3))
    old.sync()
    old.heartbeat()
    new.beat()
    old.join(protocols=_owning(topic, 0, 1))
    old.sync()
    old.heartbeat()
    new.beat()
    describe(s, group)


def bad_classic_requests_to_an_upgraded_group(s: Side) -> None:
    topic, group, old, new = _upgraded(s)
    old.join()
    for fields in (
        {"generation_id": 9},
        {"generation_id": 0},
        {"member_id": "stranger"},
        {"member_id": "stranger", "group_instance_id": None},
        {"member_id": new.id, "group_instance_id": None, "generation_id": new.epoch},
    ):
        old.heartbeat(**fields)
        old.sync(**fields)
    old.sync(protocol_name="sticky")
    old.sync(protocol_type="connect")
    old.commit(topic, 1, generation_id_or_member_epoch=9)
    old.commit(topic, 1, generation_id_or_member_epoch=0)
    _classic(s, group, topic, None).join(protocol_type="connect")
    _classic(s, group, topic, None).join(protocols=protocols("sticky"))
    _classic(s, group, topic, "i-odd").join(protocols=protocols("range", metadata=b"\0"))


def the_last_new_member_leaves_and_the_group_is_classic_again(s: Side) -> None:
    topic, group, old, new = _upgraded(s)
    old.join()
    old.sync()
    reconcile(new)
    new.beat(member_epoch=-1)
    describe(s, group)
    old.heartbeat()
    old.commit(topic, 1)
    old.join()
    old.sync({old: assignment({topic: range(4)})})
    describe(s, group)


def the_last_classic_member_leaves(s: Side) -> None:
    _, group, old, new = _upgraded(s)
    old.leave()
    reconcile(new)
    describe(s, group)


def a_classic_member_joins_a_new_group(s: Side) -> None:
    # With an id of the server's making, its place in the range assignor's order is arbitrary.
    s.transcript.counted.add("partitions")
    topic, other = s.topic(2), s.topic()
    for version in (0, 3, 4, 9):
        group = s.name("group")
        new = Consumer(s, group, "new", [topic]).join()
        old = _classic(s, group, other, None)
        old.version = version
        old.enrol().join()
        old.sync()
        old.heartbeat()
        reconcile(new)
        describe(s, group)
        old.leave()


def a_static_member_changes_protocol_in_place(s: Side) -> None:
    topic, group = s.topic(2), s.name("group")
    gather(old := _classic(s, group, topic))
    old.sync({old: assignment({topic: range(2)})})
    new = Consumer(s, group, "new", [topic], instance_id="i-old").join()
    describe(s, group)
    old.heartbeat()
    new.beat(member_epoch=-2)
    back = _classic(s, group, topic)
    back.join()
    back.sync()
    back.heartbeat()
    describe(s, group)


def a_waiting_join_is_ended_by_an_upgrade(s: Side) -> None:
    topic, group = s.topic(3), s.name("group")
    gather(leader := _classic(s, group, topic, "i-1"), follower := _classic(s, group, topic, "i-2"))
    leader.sync({leader: assignment({topic: [0, 1]}), follower: assignment({topic: [2]})})
    leader.send_join()
    wait_for_group(s, group, "PreparingRebalance")
    Consumer(s, group, "new", [topic], instance_id="i-3").join()
    leader.joined()
    describe(s, group)


def groups_that_cannot_be_upgraded(s: Side) -> None:
    topic = s.topic()
    connect, garbled = s.name("group"), s.name("group")
    form(Member(s, connect, protocol_type="connect"))
    form(Member(s, garbled, protocols=protocols("range", metadata=b"\0")))
    for group in (connect, garbled):
        Consumer(s, group, "new", [topic]).join().beat(member_epoch=1)
        describe(s, group)


def an_assignment_with_user_data_cannot_be_upgraded(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    gather(old := _classic(s, group, topic))
    old.sync({old: assignment({topic: [0]})[:-4] + b"\0\0\0\4data"})
    Consumer(s, group, "new", [topic]).join()
    describe(s, group)


def a_cooperative_sticky_assignment_with_user_data(s: Side) -> None:
    topic, group = s.topic(), s.name("group")
    sticky = protocols("cooperative-sticky", metadata=subscription([topic]))
    gather(old := Member(s, group, "i-old", protocols=sticky))
    old.sync({old: assignment({topic: [0]})[:-4] + b"\0\0\0\4data"})
    Consumer(s, group, "new", [topic]).join()
