"""What the clients did and saw, and the topics that they did it in."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

PARTITIONS = 3
# Written without transactions; written in them; a copy of the second; keys set by the same ones.
PLAIN, LEDGER, COPY, TABLE = "plain", "ledger", "copy", "table"

_TIERED = {"segment.bytes": 32768, "segment.ms": 4000, "local.retention.bytes": 0}
_EXPORTED = _TIERED | {"export.enable": "true", "export.interval.ms": 3000}
TOPICS: dict[str, dict[str, object]] = {
    PLAIN: {**_EXPORTED},
    LEDGER: {**_EXPORTED},
    COPY: {**_TIERED, "flush.policy": "never"},
    TABLE: {
        **_TIERED,
        "cleanup.policy": "compact",
        "min.cleanable.dirty.ratio": 0.1,
        "delete.retention.ms": 3000,
    },
}


class Write(NamedTuple):
    topic: str
    partition: int
    key: bytes
    value: bytes | None


class Place(NamedTuple):
    topic: str
    partition: int
    offset: int


class Outcome(Enum):
    COMMITTED = "committed"
    ABORTED = "aborted"
    # Its producer left it open, so it must end as aborted.
    ABANDONED = "abandoned"
    # A commit was asked for, and never confirmed.
    UNKNOWN = "of unknown outcome"


@dataclass
class Transaction:
    writes: list[Write]
    outcome: Outcome = Outcome.ABANDONED


@dataclass
class History:
    """Outside TABLE a key is `writer:number`: unique, and rising for each writer."""

    acknowledged: list[tuple[Place, Write]] = field(default_factory=list)
    sent: set[Write] = field(default_factory=set)
    # Each writer's are in its own order.
    transactions: list[Transaction] = field(default_factory=list)
    # By group.
    seen: dict[str, set[tuple[Place, Write]]] = field(default_factory=dict)
    events: Counter[str] = field(default_factory=Counter)
    anomalies: list[str] = field(default_factory=list)
