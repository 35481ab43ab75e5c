"""A transactional producer over a bare connection, one request for each step."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from .batches import TRANSACTIONAL, batch
from .codec import Message
from .events import Event
from .raw import RawClient, checked, only, produce_request, produced
from .wait import wait_until


@dataclass
class Producer:
    """With `v2`, writes add their own partitions and each end raises the epoch (KIP-890).

    Methods that return a reply leave its error code to the caller. The others raise. After a
    restart of the server, assign a new `client`.
    """

    client: RawClient
    transactional_id: str
    v2: bool = False
    timeout_ms: int = 60_000
    id: int = -1
    epoch: int = -1
    sequences: dict[tuple[str, int], int] = field(default_factory=dict)

    def identity(self) -> Message:
        return {
            "transactional_id": self.transactional_id,
            "producer_id": self.id,
            "producer_epoch": self.epoch,
        }

    def init(self) -> Self:
        self.client.settled("FindCoordinator", 3, key=self.transactional_id, key_type=1)
        asked = {
            "transactional_id": self.transactional_id,
            "transaction_timeout_ms": self.timeout_ms,
        }
        self._adopt(checked(self.client.settled("InitProducerId", 5, **asked)))
        return self

    def _adopt(self, reply: Message) -> None:
        self.id, self.epoch, self.sequences = reply["producer_id"], reply["producer_epoch"], {}

    def add(self, topic: str, partition: int = 0) -> Message:
        asked = self.identity() | {"topics": [{"name": topic, "partitions": [partition]}]}
        body = {f"v3_and_below_{name}": value for name, value in asked.items()}
        reply = self.client.settled("AddPartitionsToTxn", 3, **body)
        result = only(only(reply["results_by_topic_v3_and_below"])["results_by_partition"])
        return result | {"error_code": result["partition_error_code"]}

    def produce(self, topic: str, events: Iterable[Event], partition: int = 0) -> Message:
        """Sends one batch, whether or not its partition was added."""
        events, sequence = list(events), self.sequences.get((topic, partition), 0)
        data = batch(
            events, producer_id=self.id, epoch=self.epoch, sequence=sequence, flags=TRANSACTIONAL
        )
        request = produce_request(topic, data, partition)
        request["transactional_id"] = self.transactional_id
        reply = produced(self.client.settled("Produce", 12 if self.v2 else 11, **request))
        if not reply["error_code"]:
            self.sequences[topic, partition] = sequence + len(events)
        return reply

    def write(self, topic: str, events: Iterable[Event], partition: int = 0) -> list[Event]:
        """Writes one batch in the transaction, and returns what it wrote."""
        if not self.v2:
            checked(self.add(topic, partition))
        checked(self.produce(topic, written := list(events), partition))
        return written

    def send_offset(
        self, group: str, topic: str, offset: int, partition: int = 0, **member: Any
    ) -> Message:
        """`member` is member_id, generation_id and group_instance_id, or some of them."""
        self.client.settled("FindCoordinator", 3, key=group)
        sender = self.identity() | {"group_id": group}
        if not self.v2:
            checked(self.client.settled("AddOffsetsToTxn", 4, **sender))
        asked = {"partition_index": partition, "committed_offset": offset}
        topics = [{"name": topic, "partitions": [asked]}]
        version = 5 if self.v2 else 4
        reply = self.client.settled("TxnOffsetCommit", version, topics=topics, **sender, **member)
        return only(only(reply["topics"])["partitions"])

    def end(self, commit: bool) -> Message:
        """The reply may come before the markers are written."""
        version = 5 if self.v2 else 4
        reply = self.client.settled("EndTxn", version, committed=commit, **self.identity())
        if self.v2 and not reply["error_code"]:
            self._adopt(reply)
        return reply

    def commit(self) -> None:
        checked(self.end(True))
        self.wait_for("CompleteCommit")

    def abort(self) -> None:
        checked(self.end(False))
        self.wait_for("CompleteAbort")

    def describe(self) -> Message:
        ids = [self.transactional_id]
        reply = self.client.settled("DescribeTransactions", 0, transactional_ids=ids)
        return only(reply["transaction_states"])

    def wait_for(self, state: str) -> None:
        what = f"{self.transactional_id} to be {state}"
        wait_until(lambda: self.describe()["transaction_state"] == state, what, interval=0.005)
