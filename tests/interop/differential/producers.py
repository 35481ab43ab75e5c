"""A transactional producer whose requests a scenario can bend."""

from collections.abc import Sequence
from typing import Any, Self

from harness.batches import TRANSACTIONAL, batch
from harness.codec import Message
from harness.raw import only, produce_request
from harness.transactions import Producer

from .members import offsets
from .records import EVENTS
from .side import Side


class Writer(Producer):
    def __init__(self, s: Side, v2: bool = False, timeout_ms: int = 120_000) -> None:
        super().__init__(s, s.name("txn"), v2, timeout_ms)
        self.s = s

    def wait_for(self, state: str) -> None:
        ids = [self.transactional_id]
        self.s.until(
            lambda reply: only(reply["transaction_states"])["transaction_state"] == state,
            "DescribeTransactions",
            0,
            transactional_ids=ids,
        )

    def successor(self) -> Self:
        """Another instance under the same transactional id."""
        other = type(self)(self.s, self.v2)
        other.transactional_id = self.transactional_id
        return other.init()

    def put(self, topic: str, count: int = 2, partition: int = 0) -> None:
        self.write(topic, EVENTS[:count], partition)

    def adding(self, topics: Sequence[Message], **changes: Any) -> Message:
        """An AddPartitionsToTxn request, in the layouts of clients and of brokers."""
        asked = self.identity() | {"topics": list(topics)} | changes
        flat = {f"v3_and_below_{k}": v for k, v in asked.items() if k != "verify_only"}
        return flat | {"transactions": [asked]}

    def producing(
        self, topic: str, sequence: int = 0, partition: int = 0, **changes: Any
    ) -> Message:
        """A Produce request."""
        sender = self.identity() | changes
        data = batch(
            EVENTS[:2],
            producer_id=sender["producer_id"],
            epoch=sender["producer_epoch"],
            sequence=sequence,
            flags=TRANSACTIONAL,
        )
        request = produce_request(topic, data, partition)
        request["topic_data"][0]["topic_id"] = self.s.id_of(topic)
        return request | {"transactional_id": sender["transactional_id"]}

    def committing(self, group: str, topic: str, offset: int = 1, **changes: Any) -> Message:
        """A TxnOffsetCommit request."""
        return self.identity() | {"group_id": group, "topics": offsets(topic, offset)} | changes

    def try_everything(self, topic: str, group: str, **changes: Any) -> None:
        """Each request of a transaction in every version, for a producer that must be refused."""
        s, sender = self.s, self.identity() | changes
        s.every(
            "AddPartitionsToTxn", **self.adding([{"name": topic, "partitions": [0]}], **changes)
        )
        s.every("AddOffsetsToTxn", group_id=group, **sender)
        s.every("Produce", **self.producing(topic, **changes))
        s.every("TxnOffsetCommit", **self.committing(group, topic, **changes))
        for committed in (True, False):
            s.every("EndTxn", committed=committed, **sender)
