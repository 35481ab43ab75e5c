"""Consumer groups with librdkafka, under each of its three protocols."""

import random
import threading
from collections import Counter
from contextlib import closing, suppress

import confluent_kafka
import pytest
from confluent_kafka import TopicPartition

from harness.events import events
from harness.raw import checked, only
from harness.wait import wait_until

GROUP, TOPIC, PARTITIONS = "readers", "shared", 6
BRISK = {"group.initial.rebalance.delay.ms": 0, "group.consumer.heartbeat.interval.ms": 100}
CLASSIC = {"heartbeat.interval.ms": 100}
PROTOCOLS = {
    "eager": CLASSIC | {"partition.assignment.strategy": "range"},
    "cooperative": CLASSIC | {"partition.assignment.strategy": "cooperative-sticky"},
    "consumer": {"group.protocol": "consumer"},
}
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


class Team:
    """Members on threads of their own, and what the group has seen of them."""

    def __init__(self, server):
        self.server, self.members, self.lock = server, [], threading.Lock()
        self.acknowledged = Counter()  # The highest commit of each partition.
        self.seen = set()
        self.faults = []

    def add(self, protocol, topics=(TOPIC,), **config):
        self.members.append(Member(self, PROTOCOLS[protocol] | config, list(topics)))
        return self.members[-1]

    def remove(self, member):
        self.members.remove(member)
        member.stopping.set()
        member.join()

    def wait_shared(self, count=PARTITIONS):
        def is_shared():
            with self.lock:
                sizes = [len(member.owned) for member in self.members]
            return sum(sizes) == count and max(sizes) - min(sizes) <= 1

        try:
            wait_until(is_shared, f"{count} partitions to be shared evenly")
        except TimeoutError as error:
            seen = self.server.raw.call("ConsumerGroupDescribe", 1, group_ids=[GROUP])
            error.add_note(
                f"The clients own {[it.owned for it in self.members]}; the server: {seen}"
            )
            raise

    def feed(self, count=5):
        for index in range(PARTITIONS):
            self.server.raw.append(TOPIC, events(count), index)

    def wait_committed(self):
        ends = {(TOPIC, i): self.server.raw.offset(TOPIC, -1, i) for i in range(PARTITIONS)}
        wait_until(lambda: self.server.raw.committed_offsets(GROUP) == ends, "every commit")
        assert self.seen == {(*key, offset) for key, end in ends.items() for offset in range(end)}

    def close(self):
        for member in self.members:
            member.stopping.set()
        for member in list(self.members):
            self.remove(member)
        assert not self.faults


class Member(threading.Thread):
    """Commits synchronously after each record."""

    def __init__(self, team, config, topics):
        super().__init__(daemon=True)
        self.team, self.owned, self.changes = team, set(), 0
        self.uncommitted, self.stopping = {}, threading.Event()
        self.consumer = confluent_kafka.Consumer(
            {
                "bootstrap.servers": team.server.address,
                "group.id": GROUP,
                "auto.offset.reset": "earliest",
                "enable.auto.commit": False,
                "fetch.wait.max.ms": 50,
                "reconnect.backoff.max.ms": 200,
                "coordinator.query.interval.ms": 200,
                "topic.metadata.refresh.interval.ms": 500,
                "log_level": 0,
                **config,
            }
        )
        self.consumer.subscribe(topics, on_assign=self.gain, on_revoke=self.lose)
        self.start()

    def gain(self, _, partitions):
        gained = {(it.topic, it.partition) for it in partitions}
        with self.team.lock:
            if any(gained & other.owned for other in self.team.members if other is not self):
                self.team.faults.append(f"one of {gained} has two owners")
            self.owned |= gained
            self.changes += bool(gained)

    def lose(self, _, partitions):
        with self.team.lock:
            self.owned -= {(it.topic, it.partition) for it in partitions}
            self.changes += bool(partitions)
        self.uncommitted = {key: at for key, at in self.uncommitted.items() if key in self.owned}

    def run(self):
        while not self.stopping.is_set():
            message = self.consumer.poll(0.05)
            if message and not message.error():
                self.process(message.topic(), message.partition(), message.offset())
            elif message and message.error().fatal():
                self.team.faults.append(message.error())
            if self.uncommitted:
                self.commit()
        self.consumer.close()

    def process(self, topic, index, offset):
        if offset < (acknowledged := self.team.acknowledged[topic, index]):
            self.team.faults.append(f"read {offset} of {index} after {acknowledged} was committed")
        self.team.seen.add((topic, index, offset))
        self.uncommitted[topic, index] = offset + 1

    def commit(self):
        offsets = [TopicPartition(*key, offset) for key, offset in self.uncommitted.items()]
        with suppress(confluent_kafka.KafkaException):  # In a rebalance, or with the server down.
            for it in self.consumer.commit(offsets=offsets, asynchronous=False):
                if not it.error:
                    key = it.topic, it.partition
                    self.team.acknowledged[key] = self.uncommitted.pop(key)


@pytest.fixture
def team(proxied):
    server = proxied(BRISK | {"shutdown.flush.timeout.ms": 0})
    server.raw.create_topic(partitions=PARTITIONS, name=TOPIC)
    # A rebalance during librdkafka's auto.offset.reset leaves a timer that later rewinds the
    # partition. With a commit to start from, it never resets.
    for index in range(PARTITIONS):
        checked(server.raw.commit(GROUP, TOPIC, 0, index))
    with closing(Team(server)) as team:
        yield team


def listing(server):
    group = only(checked(server.raw.call("ListGroups", 5))["groups"])
    return group["group_type"], group["group_state"]


def settle(team, kind):
    team.wait_shared()
    wait_until(lambda: listing(team.server) == (kind, "Stable"), f"a stable {kind} group")


def kind_of(protocol):
    return "consumer" if protocol == "consumer" else "classic"


@each_protocol
def test_a_kill_causes_no_rebalance_even_with_the_bucket_away(team, proxy, protocol):
    server, members = team.server, [team.add(protocol) for _ in range(2)]
    settle(team, kind_of(protocol))
    team.feed()
    team.wait_committed()
    server.post("/v1/topics/__consumer_offsets/compact")
    changes = [member.changes for member in members]

    proxy.stop()
    server.restart(kill=True)
    team.feed()
    team.wait_committed()
    assert [member.changes for member in members] == changes
    assert not any(word in server.logs() for word in ("rebalances", "new assignment"))

    team.add(protocol)
    settle(team, kind_of(protocol))
    team.feed()
    team.wait_committed()


@each_protocol
def test_nobody_resumes_below_an_acknowledged_commit(team, protocol):
    chance = random.Random(protocol)
    team.add(protocol)
    for turn in range(5):
        team.feed(15)
        if len(team.members) > 1 and chance.random() < 0.5:
            team.remove(chance.choice(team.members))
        else:
            team.add(protocol)
        team.wait_shared()
        if turn == 2:
            team.feed(15)
            team.server.restart(kill=True)
    settle(team, kind_of(protocol))
    team.wait_committed()


@pytest.mark.parametrize("protocol", ["eager", "consumer"])
def test_a_static_member_restarts_without_disturbing_the_others(team, protocol):
    stayer, leaver = (team.add(protocol, **{"group.instance.id": name}) for name in "ab")
    settle(team, kind_of(protocol))
    changes, owned = stayer.changes, set(leaver.owned)
    team.remove(leaver)
    team.server.restart(kill=True)
    returned = team.add(protocol, **{"group.instance.id": "b"})
    team.feed()
    team.wait_committed()
    assert (stayer.changes, returned.owned) == (changes, owned)


@pytest.mark.parametrize("classic", ["eager", "cooperative"])
def test_members_change_protocol_one_at_a_time_and_back(team, classic):
    for _ in range(2):
        team.add(classic)
    settle(team, "classic")
    steps = [("consumer", "consumer")] * 2 + [(classic, "consumer"), (classic, "classic")]
    for protocol, kind in steps:
        team.feed(10)
        team.add(protocol)
        team.wait_shared()
        team.remove(team.members[0])
        settle(team, kind)
    team.wait_committed()


def test_a_regular_expression_follows_the_topics(team):
    raw = team.server.raw
    for _ in range(2):
        team.add("consumer", ["^shar.*"])
    team.wait_shared()
    raw.create_topic(partitions=2, name="shard")
    raw.create_topic(name="unshared")
    team.wait_shared(PARTITIONS + 2)
    grown = {"name": "shard", "count": 4, "assignments": None}
    checked(only(raw.call("CreatePartitions", 3, topics=[grown])["results"]))
    team.wait_shared(PARTITIONS + 4)
    raw.delete_topic(TOPIC)
    team.wait_shared(4)
