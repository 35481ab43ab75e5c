"""kafka-transactions."""

from functools import partial

import pytest

from harness.events import events
from harness.transactions import Producer
from harness.wait import wait_until
from interop.brokers import unique
from interop.tools import table


@pytest.fixture
def transactions(tools):
    return partial(tools.run, "kafka-transactions")


@pytest.fixture
def topic(target):
    return target.raw.create_topic()


@pytest.fixture
def producer(target, topic):
    """Has committed 5 records, which are in the bucket, and has 3 more open from offset 6."""
    producer = Producer(target.raw, unique("payments")).init()
    producer.write(topic, events(5))
    producer.commit()
    target.offload(topic)
    producer.write(topic, events(3))
    return producer


def test_an_open_transaction_is_shown_and_terminated(target, transactions, topic, producer):
    name, producer_id = producer.transactional_id, str(producer.id)
    listed = table(transactions("list"), "TransactionalId", "ProducerId", "TransactionState")
    assert (name, producer_id, "Ongoing") in listed

    described = transactions("describe", "--transactional-id", name)
    columns = "ProducerId", "ProducerEpoch", "TransactionState", "TopicPartitions"
    assert table(described, *columns) == [(producer_id, "0", "Ongoing", f"{topic}-0")]

    producers = transactions("describe-producers", "--topic", topic, "--partition", "0")
    columns = "ProducerId", "LastSequence", "CurrentTransactionStartOffset"
    assert table(producers, *columns) == [(producer_id, "7", "6")]

    # Its records are years old, so the tool asks the coordinator, which knows the transaction.
    assert table(transactions("find-hanging", "--topic", topic, "--broker-id", "1"), "Topic") == []

    transactions("forceTerminateTransaction", "--transactionalId", name)
    wait_until(lambda: target.raw.stable_offset(topic) == 10, "the abort")
    assert len(target.read(topic)) == 5


def test_a_transaction_is_aborted_by_its_first_offset(target, transactions, topic, producer):
    assert target.raw.stable_offset(topic) == 6
    transactions("abort", "--topic", topic, "--partition", "0", "--start-offset", "6")
    assert target.raw.stable_offset(topic) == 10
    assert len(target.read(topic)) == 5
