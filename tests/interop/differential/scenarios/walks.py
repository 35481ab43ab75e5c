"""Seeded random sequences, for the orders of events that nobody thought of."""

import random
from collections.abc import Callable

from harness.groups import assigned, subscription

from ..members import Consumer, Member, protocols
from ..producers import Writer
from ..records import EVENTS, fetch, producers
from ..side import Side

_SEEDS = range(4)


def _take_any(rng: random.Random, *actions: tuple[int, Callable[[], object]]) -> None:
    """Each action comes with its weight."""
    rng.choices(actions, [weight for weight, _ in actions])[0][1]()


def _consumer_step(s: Side, rng: random.Random, member: Consumer, topics: list[str]) -> None:
    wanted, topic = rng.sample(topics, rng.randint(1, 2)), rng.choice(topics)
    partition, earlier = rng.randrange(3), max(1, member.epoch - rng.randrange(3))
    if member.epoch <= 0:
        member.join(subscribed_topic_names=wanted)
        return
    _take_any(
        rng,
        (8, member.acknowledge),
        (3, member.beat),
        (1, lambda: member.acknowledge(member_epoch=earlier)),
        (1, lambda: member.beat(subscribed_topic_names=wanted)),
        (1, lambda: member.beat(member_epoch=-1)),
        (1, lambda: member.beat(member_epoch=-2)),
        (3, lambda: member.commit(topic, 1, partition, generation_id_or_member_epoch=earlier)),
        (3, lambda: s.call("ConsumerGroupDescribe", 1, group_ids=[member.group])),
    )


def consumers_come_and_go(s: Side) -> None:
    topics = [s.topic(3), s.topic(5)]
    for seed in _SEEDS:
        rng, group = random.Random(seed), s.name("group")
        members = [
            Consumer(s, group, id, topics, instance_id=id if seed % 2 else None) for id in "abc"
        ]
        for _ in range(150):
            _consumer_step(s, rng, rng.choice(members), topics)


def _classic_step(
    rng: random.Random, member: Member, topic: str, owned: dict[str, list[int]]
) -> None:
    is_cooperative = rng.random() < 0.5

    def join() -> None:
        metadata = subscription([topic], owned if is_cooperative else {})
        member.join(protocols=protocols("range", metadata=metadata))

    def sync() -> None:
        if share := member.sync()["assignment"]:
            owned.clear()
            owned.update(assigned(share))

    def leave() -> None:
        member.leave()
        member.id = ""
        owned.clear()

    if not member.id:
        join()
        return
    _take_any(
        rng,
        (3, join),
        (3, sync),
        (3, member.heartbeat),
        (1, leave),
        (1, lambda: member.commit(topic, 1)),
    )


def classic_members_come_and_go_among_new_ones(s: Side) -> None:
    topic = s.topic(6)
    for seed in _SEEDS:
        rng, group = random.Random(seed), s.name("group")
        # While it stays the group is not classic, so no join or sync waits.
        resident = Consumer(s, group, "b", [topic], instance_id="b").join()
        visitors: list[tuple[Member, dict[str, list[int]]]] = [
            (Member(s, group, id), {}) for id in "ac"
        ]
        for _ in range(30):
            for member, owned in rng.choices(visitors, k=2):
                _classic_step(rng, member, topic, owned)
            resident.acknowledge()
            s.call("ConsumerGroupDescribe", 1, group_ids=[group])


def _writer_step(s: Side, rng: random.Random, writer: Writer, topic: str, group: str) -> None:
    partition, offset, is_commit = rng.randrange(2), rng.randrange(1000), rng.random() < 0.5
    asked = [{"name": topic, "partition_indexes": [0, 1]}]

    def end() -> None:
        if not writer.end(is_commit)["error_code"]:
            writer.wait_for("CompleteCommit" if is_commit else "CompleteAbort")

    def read() -> None:
        start = offset % (s.quiet.offset(topic, -1, partition) + 1)
        fetch(s, topic, {partition: start}, isolation_level=1)

    _take_any(
        rng,
        (5, lambda: writer.put(topic, partition=partition)),
        (1, lambda: s.append(topic, EVENTS[:1], partition)),
        (2, lambda: writer.send_offset(group, topic, offset, partition)),
        (1, lambda: s.commit(group, topic, offset, partition)),
        (4, end),
        (1, writer.init),
        (3, read),
        (1, lambda: producers(s, topic, partition)),
        (
            2,
            lambda: s.call(
                "OffsetFetch", 7, group_id=group, topics=asked, require_stable=is_commit
            ),
        ),
    )


def transactions_interleave(s: Side) -> None:
    for seed in _SEEDS:
        rng, topic, group = random.Random(seed), s.topic(2), s.name("group")
        writers = [Writer(s, v2).init() for v2 in (False, False, True, True)]
        for _ in range(100):
            _writer_step(s, rng, rng.choice(writers), topic, group)
