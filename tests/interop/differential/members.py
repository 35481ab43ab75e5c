"""Members of groups, under both protocols, that do only what a scenario tells them to."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from blackbox.protocol import SERVED
from harness.codec import Message
from harness.groups import subscription
from harness.raw import only

from .side import Side

# Longer than any scenario.
NEVER_MS = 120_000
# A time-out to wait for, yet long enough for a few requests on a busy machine.
SOON_MS = 3000


def offsets(topic: str, offset: int, partition: int = 0, **more: Any) -> list[Message]:
    asked = {"partition_index": partition, "committed_offset": offset, **more}
    return [{"name": topic, "partitions": [asked]}]


def protocols(*names: str, metadata: bytes = subscription(["t"])) -> list[Message]:
    return [{"name": name, "metadata": metadata} for name in names]


def describe(s: Side, group: str) -> None:
    """Asks in every way that a tool may."""
    s.call("DescribeGroups", 6, groups=[group])
    s.call("ConsumerGroupDescribe", 1, group_ids=[group])
    s.call("ListGroups", 5)


def wait_for_group(s: Side, group: str, state: str, members: int | None = None) -> None:
    def is_reached() -> bool:
        found = only(s.quiet.call("DescribeGroups", 5, groups=[group])["groups"])
        return found["group_state"] == state and members in (None, len(found["members"]))

    s.wait(is_reached, f"{group} to be {state}")


class Member:
    """Under the classic protocol. Joins and syncs may wait, so they have a connection apart.

    `version` is JoinGroup's; the other requests go in the nearest that they have. `join_fields`
    replace the defaults in every join, and a method's keywords in that one request.
    """

    def __init__(
        self, s: Side, group: str, instance: str | None = None, version: int = 9, **join_fields: Any
    ) -> None:
        self.s, self.group, self.instance, self.version = s, group, instance, version
        self.id, self.generation = "", -1
        self.connection = s.connect()
        self.join_fields: Message = {
            "session_timeout_ms": NEVER_MS,
            "rebalance_timeout_ms": NEVER_MS,
            "protocol_type": "consumer",
            "protocols": protocols("range"),
        } | join_fields

    def _sender(self) -> Message:
        return {"group_id": self.group, "member_id": self.id, "group_instance_id": self.instance}

    def _version(self, api: str) -> int:
        return min(max(self.version, SERVED[api][0]), SERVED[api][-1])

    def enrol(self) -> Self:
        """Gets a member id, where that takes a request of its own."""
        if self.version >= 4 and self.instance is None:
            self.join()
        return self

    def send_join(self, **fields: Any) -> None:
        self.connection.send(
            "JoinGroup", self.version, **self._sender() | self.join_fields | fields
        )

    def joined(self) -> Message:
        reply = self.connection.receive()
        self.id = self.id or reply["member_id"]
        if not reply["error_code"]:
            self.id, self.generation = reply["member_id"], reply["generation_id"]
        return reply

    def join(self, **fields: Any) -> Message:
        self.send_join(**fields)
        return self.joined()

    def send_sync(self, shares: Mapping["Member", bytes] | None = None, **fields: Any) -> None:
        body = self._sender() | {
            "generation_id": self.generation,
            "protocol_type": self.join_fields["protocol_type"],
            "protocol_name": self.join_fields["protocols"][0]["name"],
            "assignments": [
                {"member_id": m.id, "assignment": a} for m, a in (shares or {}).items()
            ],
        }
        self.connection.send("SyncGroup", self._version("SyncGroup"), **body | fields)

    def synced(self) -> Message:
        return self.connection.receive()

    def sync(self, shares: Mapping["Member", bytes] | None = None, **fields: Any) -> Message:
        self.send_sync(shares, **fields)
        return self.synced()

    def heartbeat(self, **fields: Any) -> None:
        body = self._sender() | {"generation_id": self.generation} | fields
        self.s.call("Heartbeat", self._version("Heartbeat"), **body)

    def leave(self) -> None:
        members = [{"member_id": self.id, "group_instance_id": self.instance}]
        self.s.call("LeaveGroup", self._version("LeaveGroup"), **self._sender(), members=members)

    def commit(self, topic: str, offset: int, **fields: Any) -> None:
        body = self._sender() | {"generation_id_or_member_epoch": self.generation} | fields
        self.s.call(
            "OffsetCommit", self._version("OffsetCommit"), topics=offsets(topic, offset), **body
        )


def admit(newcomer: Member, members: Sequence[Member]) -> None:
    """Leaves the group in PreparingRebalance, with only the newcomer's join waiting."""
    newcomer.enrol().send_join()
    wait_for_group(newcomer.s, newcomer.group, "PreparingRebalance", len(members) + 1)


def gather(*members: Member) -> None:
    """Lets them in one by one, so that the first leads. Leaves the group in CompletingRebalance."""
    members[0].enrol().join()
    for count in range(1, len(members)):
        admit(members[count], members[:count])
        for earlier in members[:count]:
            earlier.send_join()
        for member in members[: count + 1]:
            member.joined()


def stabilise(*members: Member) -> None:
    """The first must lead."""
    members[0].sync({member: b"share %d" % number for number, member in enumerate(members)})
    for follower in members[1:]:
        follower.sync()


def form(*members: Member) -> None:
    gather(*members)
    stabilise(*members)


class Consumer:
    """Under KIP-848. It asks for the range assignor, whose outcome is not a matter of choice."""

    def __init__(
        self,
        s: Side,
        group: str,
        id: str,
        topics: Sequence[str] | None,
        version: int = 1,
        **first: Any,
    ) -> None:
        self.s, self.group, self.id, self.version, self.epoch = s, group, id, version, 0
        self.assignment: list[Message] = []
        self._first: Message = {
            "rebalance_timeout_ms": NEVER_MS,
            "subscribed_topic_names": topics,
            "server_assignor": "range",
            "topic_partitions": [],
        } | first

    def join(self, **fields: Any) -> Self:
        self.beat(**self._first | {"member_epoch": 0} | fields)
        return self

    def beat(self, **fields: Any) -> Message:
        body = self._sender() | fields
        return self._adopt(self.s.call("ConsumerGroupHeartbeat", self.version, **body))

    def beat_until_assigned(self, partitions: int) -> None:
        """For changes that Kafka works out in the background."""

        def is_assigned(reply: Message) -> bool:
            self._adopt(reply)
            body.update(self._sender())
            return sum(len(each["partitions"]) for each in self.assignment) == partitions

        body: Message = self._sender()
        self.s.wait(
            lambda: is_assigned(self.s.quiet.call("ConsumerGroupHeartbeat", self.version, **body)),
            f"{partitions} partitions",
        )

    def _sender(self) -> Message:
        return {
            "group_id": self.group,
            "member_id": self.id,
            "member_epoch": self.epoch,
            "instance_id": self._first.get("instance_id"),
        }

    def _adopt(self, reply: Message) -> Message:
        if reply.get("error_code") == 0:
            self.id, self.epoch = reply["member_id"] or self.id, reply["member_epoch"]
            if reply["assignment"] is not None:
                self.assignment = reply["assignment"]["topic_partitions"]
        return reply

    def acknowledge(self, **fields: Any) -> None:
        """Reports that it owns exactly what it was last given."""
        self.beat(topic_partitions=self.assignment, **fields)

    def commit(
        self, topic: str, offset: int, partition: int = 0, version: int = 9, **fields: Any
    ) -> None:
        body = {"member_id": self.id, "generation_id_or_member_epoch": self.epoch} | fields
        topics = offsets(topic, offset, partition)
        self.s.call("OffsetCommit", version, group_id=self.group, topics=topics, **body)


def reconcile(*consumers: Consumer) -> None:
    """Enough turns for each to hear of a change, give partitions up, and receive others."""
    for _ in range(3):
        for consumer in consumers:
            consumer.acknowledge()
