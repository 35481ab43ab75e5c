"""Incremental fetch sessions."""

import pytest

from harness.batches import split
from harness.errors import Error
from harness.events import events
from harness.raw import checked, fetch_request
from harness.wait import wait_until

EVENTS = list(events(40))


class Session:
    def __init__(self, client, topic, **options):
        self.client, self.topic, self.options = client, topic, options
        self.id = self.epoch = 0

    def call(self, offsets=None, **fields):
        request = fetch_request(self.topic, offsets or {}, max_wait_ms=0)
        request |= {"session_id": self.id, "session_epoch": self.epoch} | self.options | fields
        reply = self.client.call("Fetch", 12, **request)
        if not reply["error_code"]:
            self.id, self.epoch = reply["session_id"], self.epoch + 1
        return reply

    def fetch(self, offsets=None, **fields):
        """For each partition in the answer, its records."""
        return {
            row["partition_index"]: [
                event for batch in split(checked(row)["records"]) for _, event in batch.records()
            ]
            for rows in checked(self.call(offsets, **fields))["responses"]
            for row in rows["partitions"]
        }


def test_only_partitions_with_news_are_answered(raw):
    topic = raw.create_topic(partitions=3)
    session = Session(raw, topic)
    first = raw.append(topic, EVENTS[:3])
    assert session.fetch({0: 0, 1: 0, 2: 0}) == {0: first, 1: [], 2: []}
    assert session.id != 0
    assert session.fetch({0: 3}) == {}
    second = raw.append(topic, EVENTS[3:5], partition=1)
    assert session.fetch() == {1: second}
    checked(raw.delete_records(topic, 2))
    assert session.fetch(forgotten_topics_data=[{"topic": topic, "partitions": [1]}]) == {0: []}


def test_a_wrong_epoch_leaves_the_session_and_a_full_fetch_ends_it(raw, topic):
    session = Session(raw, topic)
    session.fetch({0: 0})
    opened = session.id
    assert session.call(session_epoch=7)["error_code"] == Error.INVALID_FETCH_SESSION_EPOCH
    assert session.fetch() == {}
    assert session.call({0: 0}, session_epoch=-1)["session_id"] == 0
    reply = session.call(session_id=opened, session_epoch=2)
    assert reply["error_code"] == Error.FETCH_SESSION_ID_NOT_FOUND


def test_partitions_take_turns_at_a_full_response(raw):
    topic = raw.create_topic(partitions=3)
    for partition in range(3):
        raw.append(topic, EVENTS[:2], partition)
    session = Session(raw, topic, max_bytes=1)
    answers = [session.fetch({0: 0, 1: 0, 2: 0})] + [session.fetch() for _ in range(5)]
    served = [index for answer in answers for index, records in answer.items() if records]
    assert served == [0, 0, 1, 2, 0, 1]


@pytest.mark.parametrize("max_bytes", [1, 1 << 20])
def test_a_cold_partition_is_served_once_its_download_arrives(proxied, proxy, max_bytes):
    server = proxied()
    topic = server.raw.create_topic(partitions=2)
    cold = server.raw.append(topic, EVENTS[:10], partition=1)
    server.offload(topic)
    hot = server.raw.append(topic, EVENTS[10:20], partition=0)
    hold = proxy.hold("GET", r"\.log$")
    session = Session(server.raw, topic, max_bytes=max_bytes)
    assert session.fetch({0: 0, 1: 0}) == {0: hot, 1: []}
    assert [session.fetch() for _ in range(3)] == [{0: hot}] * 3
    hold.lift()
    # The client never mentions it again, and the hot partition always has more.
    assert wait_until(lambda: session.fetch().get(1), "the cold partition") == cold


def test_consumers_beyond_the_cache_go_without_a_session(new_server):
    server = new_server({"max.incremental.fetch.session.cache.slots": 2}).start()
    topic = server.raw.create_topic()
    written = server.raw.append(topic, EVENTS[:3])
    sessions = [Session(server.raw, topic) for _ in range(3)]
    assert [session.fetch({0: 0}) for session in sessions] == [{0: written}] * 3
    assert [session.id != 0 for session in sessions] == [True, True, False]
    assert server.metric("tierlog_fetch_sessions") == 2
    sessions[0].call(session_epoch=-1)
    assert sessions[2].call({0: 0}, session_epoch=0)["session_id"] != 0
