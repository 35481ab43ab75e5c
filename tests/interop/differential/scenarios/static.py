"""Static members of classic groups."""

from harness.groups import subscription

from ..members import (
    SOON_MS,
    Member,
    admit,
    describe,
    form,
    gather,
    protocols,
    stabilise,
    wait_for_group,
)
from ..side import Side


def _pair(s: Side, version: int = 9) -> tuple[str, Member, Member]:
    group = s.name("group")
    form(leader := Member(s, group, "one", version), follower := Member(s, group, "two", version))
    return group, leader, follower


def a_returning_follower_fences_its_former_self(s: Side) -> None:
    topic = s.topic()
    for version in range(5, 10):
        group, leader, former = _pair(s, version)
        returned = Member(s, group, "two", version)
        returned.join()
        returned.sync()
        leader.heartbeat()
        former.heartbeat()
        former.heartbeat(generation_id=9)
        former.heartbeat(group_instance_id=None)
        former.sync()
        former.commit(topic, 1)
        former.join()
        former.leave()
        returned.commit(topic, 2)
        s.call("DescribeGroups", 5, groups=[group])


def a_returning_leader_does_not_assign_again(s: Side) -> None:
    for version in range(5, 10):
        group, _, follower = _pair(s, version)
        returned = Member(s, group, "one", version)
        returned.join()
        returned.sync({returned: b"ignored"})
        follower.heartbeat()
        follower.join()


def returning_with_another_subscription(s: Side) -> None:
    group, leader, _ = _pair(s)
    returned = Member(s, group, "two", protocols=protocols("range", metadata=subscription(["u"])))
    returned.join()
    leader.heartbeat()
    describe(s, group)


def returning_so_that_another_protocol_wins(s: Side) -> None:
    group = s.name("group")
    leader = Member(s, group, "one", protocols=protocols("range", "sticky"))
    form(leader, Member(s, group, "two", protocols=protocols("range", "sticky")))
    returned = Member(s, group, "two", protocols=protocols("sticky"))
    returned.send_join()
    wait_for_group(s, group, "PreparingRebalance")
    leader.join()
    returned.joined()


def returning_while_a_join_waits(s: Side) -> None:
    group = s.name("group")
    form(leader := Member(s, group, "one"))
    admit(former := Member(s, group, "two"), [leader])
    returned = Member(s, group, "two")
    returned.send_join()
    former.joined()
    leader.join()
    returned.joined()


def returning_while_a_sync_waits(s: Side) -> None:
    group = s.name("group")
    gather(leader := Member(s, group, "one"), former := Member(s, group, "two"))
    former.send_sync()
    returned = Member(s, group, "two")
    returned.send_join()
    former.synced()
    wait_for_group(s, group, "PreparingRebalance")
    leader.sync()
    leader.join()
    returned.joined()


def an_absent_member_stays_through_a_rebalance(s: Side) -> None:
    group = s.name("group")
    form(absent := Member(s, group, "one", rebalance_timeout_ms=SOON_MS))
    newcomer = Member(s, group, "two", rebalance_timeout_ms=SOON_MS)
    newcomer.join()
    stabilise(newcomer)
    absent.heartbeat()
    absent.join()


def a_silent_member_expires(s: Side) -> None:
    group = s.name("group")
    form(silent := Member(s, group, "one", session_timeout_ms=SOON_MS))
    wait_for_group(s, group, "Empty")
    silent.heartbeat()
    silent.join()
    Member(s, group, "one").join()


def ids_that_do_not_belong_together(s: Side) -> None:
    _, leader, follower = _pair(s)
    for fields in (
        {"member_id": leader.id},
        {"member_id": "stranger"},
        {"group_instance_id": "stranger"},
        {"group_instance_id": None},
    ):
        follower.heartbeat(**fields)
        follower.sync(**fields)
        follower.join(**fields)


def members_are_removed_by_instance_id(s: Side) -> None:
    for version in (3, 4, 5):
        group, leader, follower = _pair(s)
        wrong = {"member_id": leader.id, "group_instance_id": "two"}
        s.call("LeaveGroup", version, group_id=group, members=[wrong])
        leader.heartbeat()
        s.call("LeaveGroup", version, group_id=group, members=[{"group_instance_id": "two"}])
        follower.heartbeat()
        leader.heartbeat()
        s.call("LeaveGroup", version, group_id=group, members=[{"member_id": leader.id}])
        s.call("DescribeGroups", 5, groups=[group])
