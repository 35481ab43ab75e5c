"""The classic group protocol: joining, syncing, heartbeats and leaving."""

from blackbox.protocol import SERVED
from harness.codec import Message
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


def _pair(s: Side) -> tuple[str, Member, Member]:
    group = s.name("group")
    form(leader := Member(s, group), follower := Member(s, group))
    return group, leader, follower


def a_group_lives_and_empties_in_every_version(s: Side) -> None:
    topic = s.topic()
    for version in SERVED["JoinGroup"]:
        group = s.name("group")
        leader, follower = Member(s, group, version=version), Member(s, group, version=version)
        form(leader, follower)
        follower.heartbeat()
        follower.commit(topic, 5)
        follower.leave()
        leader.heartbeat()
        leader.join()
        leader.sync({leader: b"all"})
        leader.leave()
        s.call("DescribeGroups", min(version, 6), groups=[group])


def each_state_is_described_in_every_version(s: Side) -> None:
    group = s.name("group")

    def look() -> None:
        s.every("DescribeGroups", groups=[group])
        s.every("ListGroups")
        s.every("ConsumerGroupDescribe", group_ids=[group])

    look()
    leader, follower = Member(s, group).enrol(), Member(s, group, "static")
    look()
    leader.join()
    look()
    stabilise(leader)
    look()
    s.every("DescribeGroups", groups=[group], include_authorized_operations=True)
    admit(follower, [leader])
    look()
    leader.join()
    follower.joined()
    look()
    leader.leave()
    follower.leave()
    look()


def the_generation_rises_when_the_group_empties(s: Side) -> None:
    group = s.name("group")
    for _ in range(3):
        form(member := Member(s, group))
        member.leave()
        member.heartbeat()
        member.sync()
        member.join()


def bad_joins(s: Side) -> None:
    fields: Message
    for version in SERVED["JoinGroup"]:
        Member(s, "", version=version).join()
        for fields in (
            {"session_timeout_ms": 99},
            {"session_timeout_ms": -1},
            {"session_timeout_ms": 1_800_001},
            {"member_id": "stranger"},
            {"protocol_type": ""},
            {"protocols": []},
        ):
            group = s.name("group")
            Member(s, group, version=version).join(**fields)
            if version == 9:
                s.call("DescribeGroups", 6, groups=[group])


def joins_that_do_not_fit_the_group(s: Side) -> None:
    group, leader, follower = _pair(s)
    for version in (0, 3, 4, 6, 7, 9):
        Member(s, group, version=version).join(protocol_type="connect")
        Member(s, group, version=version).join(protocols=protocols("sticky"))
        Member(s, group, version=version).join(protocols=[])
        Member(s, group, version=version).join(member_id="stranger")
    follower.join(protocols=protocols("sticky"))
    follower.join(protocol_type="connect")
    leader.heartbeat()
    describe(s, group)


def an_empty_group_may_change_its_type(s: Side) -> None:
    group = s.name("group")
    for kind in ("consumer", "connect", "consumer"):
        opaque = protocols("sessioned", metadata=b"\xff\0not a subscription")
        form(member := Member(s, group, protocol_type=kind, protocols=opaque))
        describe(s, group)
        member.leave()
        describe(s, group)


def members_vote_among_shared_protocols(s: Side) -> None:
    group = s.name("group")
    wishes = [("a", "b", "c"), ("d", "c", "b"), ("c", "b", "a")]
    members = [
        Member(s, group, protocols=[{"name": n, "metadata": n.encode() * 3} for n in names])
        for names in wishes
    ]
    # With two, the vote would be a tie.
    members[0].enrol().join()
    admit(members[1], members[:1])
    admit(members[2], members[:2])
    members[0].send_join()
    for member in members:
        member.joined()
    members[0].sync(protocol_name="a")
    members[0].sync(protocol_name="c")
    describe(s, group)


def a_lone_member_changes_its_protocol(s: Side) -> None:
    form(member := Member(s, s.name("group")))
    member.join(protocols=protocols("sticky"))
    member.join(protocols=protocols("sticky", "range"))
    member.join(protocols=protocols("sticky"))


def an_unused_member_id_holds_up_a_rebalance_until_it_expires(s: Side) -> None:
    group = s.name("group")
    form(leader := Member(s, group))
    idler = Member(s, group, session_timeout_ms=500).enrol()
    leader.join()
    idler.join()
    describe(s, group)


def an_unused_member_id_can_be_given_back(s: Side) -> None:
    group = s.name("group")
    form(leader := Member(s, group))
    idler = Member(s, group).enrol()
    idler.heartbeat(generation_id=1)
    idler.sync(generation_id=1)
    leader.send_join()
    wait_for_group(s, group, "PreparingRebalance")
    idler.leave()
    leader.joined()
    idler.join()


def a_member_that_does_not_rejoin_is_evicted(s: Side) -> None:
    group = s.name("group")
    form(absent := Member(s, group, rebalance_timeout_ms=SOON_MS))
    newcomer = Member(s, group, rebalance_timeout_ms=SOON_MS).enrol()
    newcomer.join()
    stabilise(newcomer)
    absent.heartbeat()
    absent.join()
    describe(s, group)


def a_leader_that_does_not_sync_is_evicted(s: Side) -> None:
    group = s.name("group")
    leader, follower = (Member(s, group, rebalance_timeout_ms=SOON_MS) for _ in range(2))
    gather(leader, follower)
    follower.sync()
    leader.heartbeat()
    follower.join()


def a_silent_member_expires(s: Side) -> None:
    group = s.name("group")
    form(leader := Member(s, group), silent := Member(s, group, session_timeout_ms=SOON_MS))
    wait_for_group(s, group, "PreparingRebalance", 1)
    silent.heartbeat()
    leader.heartbeat()
    leader.join()


def a_waiting_member_outlasts_its_session(s: Side) -> None:
    group = s.name("group")
    form(leader := Member(s, group))
    admit(waiting := Member(s, group, version=3, session_timeout_ms=SOON_MS - 500), [leader])
    # Another group, with a longer session, is the clock.
    form(clock := Member(s, s.name("group"), version=3, session_timeout_ms=SOON_MS))
    wait_for_group(s, clock.group, "Empty")
    leader.join()
    waiting.joined()


def only_the_leaders_assignments_count(s: Side) -> None:
    group = s.name("group")
    leader, served, omitted = (Member(s, group) for _ in range(3))
    gather(leader, served, omitted)
    served.send_sync({served: b"usurped"})
    omitted.send_sync()
    stranger = Member(s, group)
    stranger.id = "stranger"
    leader.sync({served: b"yours", stranger: b"nobody's"})
    served.synced()
    omitted.synced()
    leader.sync({served: b"too late"})
    served.sync()
    describe(s, group)


def bad_syncs(s: Side) -> None:
    group, leader, follower = _pair(s)
    for version in SERVED["SyncGroup"]:
        follower.version = version
        follower.sync(group_id="")
        follower.sync(group_id=group + "-missing")
        follower.sync(member_id="stranger")
        follower.sync(member_id="")
        follower.sync(generation_id=1)
        follower.sync(generation_id=9, member_id="stranger")
        follower.sync(protocol_type="connect")
        follower.sync(protocol_name="sticky")
        follower.sync(protocol_type=None, protocol_name=None)
        follower.sync(group_instance_id="stranger")
    admit(Member(s, group), [leader, follower])
    follower.sync()
    follower.sync(generation_id=1)


def a_rebalance_ends_waiting_syncs(s: Side) -> None:
    group = s.name("group")
    gather(leader := Member(s, group), follower := Member(s, group))
    follower.send_sync()
    admit(Member(s, group), [leader, follower])
    follower.synced()
    leader.sync({leader: b"late"})


def heartbeats_in_each_state(s: Side) -> None:
    group = s.name("group")
    leader, follower = Member(s, group), Member(s, group)

    def beat() -> None:
        for version in SERVED["Heartbeat"]:
            leader.version = version
            leader.heartbeat()
        leader.version = 9
        leader.heartbeat(generation_id=7)
        leader.heartbeat(generation_id=-1)
        leader.heartbeat(generation_id=7, member_id="stranger")
        leader.heartbeat(member_id="")
        leader.heartbeat(group_instance_id="stranger")

    leader.heartbeat(group_id="")
    beat()
    gather(leader)
    beat()
    stabilise(leader)
    beat()
    admit(follower, [leader])
    beat()
    leader.join()
    follower.joined()
    follower.leave()
    leader.leave()
    beat()


def who_may_rejoin_without_a_rebalance(s: Side) -> None:
    group = s.name("group")
    gather(leader := Member(s, group), follower := Member(s, group))
    follower.join()
    leader.join()
    stabilise(leader, follower)
    follower.join()
    follower.join(session_timeout_ms=60_000)
    leader.heartbeat()
    for starter, other in ((leader, follower), (follower, leader)):
        if starter is follower:
            follower.join_fields["protocols"] = protocols("range", metadata=subscription(["new"]))
        starter.send_join()
        wait_for_group(s, group, "PreparingRebalance")
        other.heartbeat()
        other.join()
        starter.joined()
        stabilise(leader, follower)


def changed_metadata_restarts_a_completing_rebalance(s: Side) -> None:
    group = s.name("group")
    gather(leader := Member(s, group), follower := Member(s, group))
    follower.send_join(protocols=protocols("range", metadata=subscription(["t"], {"t": [0]})))
    wait_for_group(s, group, "PreparingRebalance")
    leader.sync()
    leader.join()
    follower.joined()


def the_leader_leaves(s: Side) -> None:
    group, leader, follower = _pair(s)
    leader.leave()
    describe(s, group)
    follower.join()
    stabilise(follower)


def a_waiting_member_leaves(s: Side) -> None:
    group, leader, follower = _pair(s)
    admit(newcomer := Member(s, group), [leader, follower])
    newcomer.leave()
    newcomer.joined()
    leader.send_join()
    wait_for_group(s, group, "PreparingRebalance", 2)
    follower.join()
    leader.joined()


def the_awaited_member_leaves(s: Side) -> None:
    group = s.name("group")
    form(leader := Member(s, group))
    admit(newcomer := Member(s, group), [leader])
    leader.leave()
    newcomer.joined()


def bad_leaves(s: Side) -> None:
    group, leader, follower = _pair(s)
    strangers = [{"member_id": "stranger"}, {"member_id": ""}, {"group_instance_id": "nobody"}]
    for name in ("", group + "-missing", group):
        s.every("LeaveGroup", group_id=name, member_id="stranger", members=strangers)
        s.every("LeaveGroup", since=3, group_id=name, members=[])
    leader.heartbeat()
    twice = [{"member_id": follower.id, "reason": "done"}, {"member_id": follower.id}]
    s.call("LeaveGroup", 5, group_id=group, members=[*twice, *strangers])
    leader.heartbeat()


def a_full_group(s: Side) -> None:
    group = s.name("group")
    form(*(members := [Member(s, group) for _ in range(8)]))
    for version in (0, 4, 9):
        Member(s, group, version=version).join()
    Member(s, group, "static").join()
    members[1].join()


def groups_are_listed_by_state_and_type(s: Side) -> None:
    _pair(s)
    gather(Member(s, s.name("group"), protocol_type="connect"))
    s.commit(s.name("group"), s.topic(), 1)
    for states in (["Stable"], ["stable"], [" EMPTY "], ["Empty", "CompletingRebalance"], ["x"]):
        s.every("ListGroups", since=4, states_filter=states)
    for types in (["classic"], ["Classic"], ["consumer"], ["share"], ["x"], ["x", "classic"]):
        s.call("ListGroups", 5, types_filter=types)


def odd_names_are_described(s: Side) -> None:
    group, _, _ = _pair(s)
    for names in ([], [""], [group, group], [group + "-missing", group]):
        s.every("DescribeGroups", since=5, groups=names)
        s.every("ConsumerGroupDescribe", group_ids=names)
    form(Member(s, s.name("grüppe \n\0/")))
    s.call("ListGroups", 5)


def only_empty_groups_are_deleted(s: Side) -> None:
    topic = s.topic()
    for version in SERVED["DeleteGroups"]:
        group = s.name("group")
        form(member := Member(s, group))
        member.commit(topic, 3)
        s.call("DeleteGroups", version, groups_names=[group, group + "-missing", ""])
        member.leave()
        s.call("DeleteGroups", version, groups_names=[group, group])
        s.call("DeleteGroups", version, groups_names=[group])
        s.call("DeleteGroups", version, groups_names=[])
        s.call("OffsetFetch", 7, group_id=group, topics=None)
        describe(s, group)
        form(Member(s, group))
