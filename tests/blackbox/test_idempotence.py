"""A retried batch is written once, whatever happened in between."""

import confluent_kafka
import pytest

from harness.batches import batch
from harness.errors import Error
from harness.events import events
from harness.raw import checked
from harness.wait import wait_until

from .logs import BUCKET_ONLY, SMALL_SEGMENTS

EVENTS = list(events(3000))


@pytest.mark.parametrize(
    "steps", ["", "stop", "kill", "offload", "offload stop", "offload kill", "bury offload kill"]
)
def test_duplicates_are_recognised_after(server, steps):
    topic = server.raw.create_topic(SMALL_SEGMENTS)
    producer = server.raw.new_producer_id()

    def send(number, epoch=1):
        group = EVENTS[number * 10 : number * 10 + 10]
        data = batch(group, producer_id=producer, epoch=epoch, sequence=number * 10)
        return server.raw.produce(topic, data)

    for number in range(8):
        checked(send(number))
    others = []
    for step in steps.split():
        match step:
            case "bury":
                others = server.raw.append(topic, EVENTS[1000:1500])
            case "offload":
                server.offload(topic)
            case _:
                server.restart(kill=step == "kill")

    assert [checked(send(number))["base_offset"] for number in range(3, 8)] == [30, 40, 50, 60, 70]
    assert send(2)["error_code"] == Error.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert send(9)["error_code"] == Error.OUT_OF_ORDER_SEQUENCE_NUMBER
    assert send(8, epoch=0)["error_code"] == Error.INVALID_PRODUCER_EPOCH
    checked(send(8))
    assert server.raw.read(topic) == EVENTS[:80] + others + EVENTS[80:90]


def test_sequences_wrap_around(raw, topic):
    producer = raw.new_producer_id()
    for sequence, offset in [(0, 0), (0, 0), (10, 10)]:
        data = batch(EVENTS[:10], producer_id=producer, epoch=0, sequence=sequence)
        assert checked(raw.produce(topic, data))["base_offset"] == offset
    stranger = raw.new_producer_id()
    for sequence, offset in [(2**31 - 4, 20), (6, 30), (2**31 - 4, 20)]:
        data = batch(EVENTS[:10], producer_id=stranger, epoch=0, sequence=sequence)
        assert checked(raw.produce(topic, data))["base_offset"] == offset


def test_producer_ids_are_never_issued_twice(server):
    issued = []
    for kill in (True, False, True):
        issued += [server.raw.new_producer_id() for _ in range(3)]
        server.restart(kill)
    issued.append(server.raw.new_producer_id())
    assert len(set(issued)) == len(issued)


def test_librdkafka_writes_each_record_once_through_kills(server):
    topic = server.raw.create_topic(BUCKET_ONLY)
    producer = confluent_kafka.Producer(
        {
            "bootstrap.servers": server.address,
            "enable.idempotence": True,
            "batch.num.messages": 3,
            "reconnect.backoff.max.ms": 100,
        }
    )
    producer.list_topics(topic, 30)
    outcomes = []

    def delivered(error, message):
        outcomes.append(error or message.offset())

    for start in range(0, len(EVENTS), 600):
        for key, value, timestamp in EVENTS[start : start + 600]:
            producer.produce(topic, value, key, timestamp=timestamp, on_delivery=delivered)
        wait_until(lambda n=start: server.raw.offset(topic, -1) > n, "writes", interval=0)
        server.restart(kill=True)
    assert producer.flush(60) == 0
    assert outcomes == list(range(len(EVENTS)))
    assert server.raw.read(topic) == EVENTS
