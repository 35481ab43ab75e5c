"""What the scenarios about partitions write, and how they look at the result."""

import time
from collections.abc import Mapping
from typing import Any

from harness.codec import Message
from harness.events import events
from harness.raw import fetch_request

from .side import Side

# Of yesterday: beside a week-old record, a marker would start a new segment in Kafka, and a fetch
# reads one segment.
EVENTS = list(events(40, start_ms=int(time.time() - 86_400) * 1000))


def fetch(s: Side, topic: str, offsets: Mapping[int, int], **options: Any) -> Message:
    return s.call("Fetch", 12, **fetch_request(topic, offsets, **{"max_wait_ms": 0} | options))


def producers(s: Side, topic: str, partition: int = 0) -> None:
    s.call("DescribeProducers", 0, topics=[{"name": topic, "partition_indexes": [partition]}])


def inspect(s: Side, topic: str, partition: int = 0) -> None:
    """All that a client can learn about a partition's contents."""
    for level in (0, 1):
        fetch(s, topic, {partition: 0}, isolation_level=level)
        s.list_offset(topic, -1, partition, isolation_level=level)
    producers(s, topic, partition)
