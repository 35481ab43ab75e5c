"""Incremental fetch sessions."""

from collections.abc import Mapping
from typing import Any

from blackbox.protocol import SERVED, UNKNOWN_ID
from harness.codec import Message

from ..producers import Writer
from ..records import EVENTS
from ..side import Side


class _Session:
    def __init__(self, s: Side, topic: str, version: int = 12, **options: Any) -> None:
        self.s, self.version, self.options = s, version, options
        self.named = {"topic": topic, "topic_id": s.id_of(topic)}
        self.id = self.epoch = 0

    def request(
        self, offsets: Mapping[int, int] | None = None, forget: tuple[int, ...] = (), **fields: Any
    ) -> Message:
        partitions = [
            {"partition": index, "fetch_offset": offset, "partition_max_bytes": 1 << 20}
            for index, offset in (offsets or {}).items()
        ]
        return {
            "session_id": self.id,
            "session_epoch": self.epoch,
            "topics": [self.named | {"partitions": partitions}] if partitions else [],
            "forgotten_topics_data": [self.named | {"partitions": list(forget)}] if forget else [],
            **self.options,
            **fields,
        }

    def fetch(
        self, offsets: Mapping[int, int] | None = None, forget: tuple[int, ...] = (), **fields: Any
    ) -> None:
        reply = self.s.call("Fetch", self.version, **self.request(offsets, forget, **fields))
        if reply.get("session_id"):
            self.epoch = self.epoch + 1 if reply["session_id"] == self.id else 1
            self.id = reply["session_id"]


def only_changes_are_sent_in_every_version(s: Side) -> None:
    topic = s.topic(3)
    s.append(topic, EVENTS[:2])
    for end, version in enumerate(v for v in SERVED["Fetch"] if v >= 7):
        session = _Session(s, topic, version)
        session.fetch({0: 0, 1: end})
        session.fetch()
        session.fetch({0: 2})
        s.append(topic, EVENTS[:1], partition=1)
        session.fetch()
        session.fetch({2: 0}, forget=(1,))
        session.fetch()
        session.fetch({0: 2}, session_epoch=-1)
        session.fetch()


def wrong_epochs_and_ids(s: Side) -> None:
    session = _Session(s, s.topic())
    session.fetch({0: 0})
    for fields in (
        {"session_epoch": 5},
        {"session_epoch": -2},
        {"session_id": 5},
        {"session_id": 0},
        {},
        {"session_epoch": 1},
        {},
    ):
        session.fetch(None, (), **fields)
    former = session.request()
    session.fetch({0: 0}, session_epoch=0)
    s.call("Fetch", 12, **former)
    session.fetch({0: 0}, session_id=5, session_epoch=-1)
    session.fetch({0: 0}, session_id=5, session_epoch=0)


def a_session_without_partitions_ends(s: Side) -> None:
    session = _Session(s, s.topic())
    session.fetch()
    session.fetch({0: 0})
    session.fetch(forget=(7,))
    session.fetch(forget=(0,))
    session.fetch({0: 0})


def a_session_belongs_to_no_connection(s: Side) -> None:
    topic = s.topic()
    session, other = _Session(s, topic), s.connect()
    session.fetch({0: 0})
    other.send("Fetch", 12, **session.request(max_wait_ms=60_000, min_bytes=1))
    s.append(topic, EVENTS[:2])
    other.receive()


def errors_are_repeated_until_they_end(s: Side) -> None:
    topic = s.topic(2)
    for version in (12, 13):
        session = _Session(s, topic, version)
        session.fetch({0: 9, 1: 0, 7: 0})
        session.fetch()
        session.fetch({0: 0}, forget=(7,))
        session.fetch()


def moved_bounds_are_news(s: Side) -> None:
    topic, writer = s.topic(), Writer(s).init()
    s.append(topic, EVENTS[:4])
    session = _Session(s, topic, isolation_level=1)
    session.fetch({0: 4})
    s.delete_records(topic, 2)
    session.fetch()
    session.fetch()
    writer.put(topic)
    session.fetch()
    session.fetch()
    writer.abort()
    session.fetch()


def partitions_take_turns_under_a_limit(s: Side) -> None:
    topic = s.topic(3)
    for partition in range(3):
        s.append(topic, EVENTS[:2], partition)
    session = _Session(s, topic, max_bytes=1)
    session.fetch({0: 0, 1: 0, 2: 0})
    for _ in range(5):
        session.fetch()


def names_and_ids_do_not_mix(s: Side) -> None:
    topic = s.topic()
    for first, second in ((12, 13), (13, 12)):
        session = _Session(s, topic, first)
        session.fetch({0: 0})
        session.version = second
        session.fetch()
        session.version = first
        session.fetch()


def an_unknown_topic_id(s: Side) -> None:
    session = _Session(s, s.topic(), 13)
    session.named["topic_id"] = UNKNOWN_ID
    session.fetch({0: 0})
    session.fetch()
    session.fetch(forget=(0,))


def the_topic_is_replaced(s: Side) -> None:
    topic = s.topic()
    sessions = [_Session(s, topic, version) for version in (12, 13)]
    for session in sessions:
        session.fetch({0: 0})
    s.delete_topic(topic)
    s.settle()
    for session in sessions:
        session.fetch()
    s.append(s.topic(name=topic), EVENTS[:2])
    for session in sessions:
        session.fetch()
