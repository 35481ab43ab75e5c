"""The transaction coordinator, request by request and through librdkafka."""

import confluent_kafka
import pytest

from harness.batches import TRANSACTIONAL, batch
from harness.errors import Error
from harness.events import events
from harness.raw import LATEST, checked, error_codes, only, produce_request, produced
from harness.transactions import Producer
from harness.wait import wait_until

from .protocol import unique

A, B, C = (list(events(3, seed=seed)) for seed in range(3))
both_protocols = pytest.mark.parametrize("v2", [False, True], ids=["v1", "v2"])


def start(raw, v2=False, **options):
    return Producer(raw, unique("txn"), v2, **options).init()


def copy_of(producer):
    """Sends what the producer would send now, later."""
    return Producer(**vars(producer) | {"sequences": dict(producer.sequences)})


def reinit(producer, **changes):
    asked = producer.identity() | {"transaction_timeout_ms": 60_000} | changes
    return producer.client.settled("InitProducerId", 5, **asked)


def force_marker(raw, topic, producer_id, epoch, commit=False, coordinator_epoch=0):
    marker = {
        "producer_id": producer_id,
        "producer_epoch": epoch,
        "transaction_result": commit,
        "coordinator_epoch": coordinator_epoch,
        "topics": [{"name": topic, "partition_indexes": [0]}],
    }
    return error_codes(raw.call("WriteTxnMarkers", 1, markers=[marker]))


@both_protocols
def test_records_and_offsets_appear_together_or_not_at_all(raw, v2):
    topic, group, producer = raw.create_topic(partitions=2), unique("group"), start(raw, v2)

    def write(written, offset):
        producer.write(topic, written, 0)
        producer.write(topic, written, 1)
        checked(producer.send_offset(group, topic, offset))

    def visible():
        both = [raw.read_committed(topic, partition=index) for index in (0, 1)]
        return both, raw.committed_offsets(group)

    write(A, 1)
    assert visible() == ([[], []], {})
    producer.commit()
    assert visible() == ([A, A], {(topic, 0): 1})
    write(B, 2)
    producer.abort()
    assert visible() == ([A, A], {(topic, 0): 1})
    write(C, 3)
    producer.commit()
    assert visible() == ([A + C, A + C], {(topic, 0): 3})


@both_protocols
@pytest.mark.parametrize("commit", [True, False])
def test_a_late_write_opens_no_transaction(raw, topic, v2, commit):
    producer = start(raw, v2)
    producer.write(topic, A)
    late = copy_of(producer)
    producer.commit() if commit else producer.abort()
    expected = Error.INVALID_PRODUCER_EPOCH if v2 else Error.TRANSACTION_ABORTABLE
    assert late.produce(topic, B)["error_code"] == expected
    assert raw.stable_offset(topic) == raw.offset(topic, LATEST) == len(A) + 1


def test_late_requests_do_not_touch_the_next_transaction(raw, topic):
    producer = start(raw, v2=True)
    producer.write(topic, A)
    late = copy_of(producer)
    producer.commit()
    producer.write(topic, B)
    assert late.produce(topic, C)["error_code"] == Error.INVALID_PRODUCER_EPOCH
    assert late.end(True)["error_code"] == late.end(False)["error_code"] == Error.PRODUCER_FENCED
    assert producer.describe()["transaction_state"] == "Ongoing"
    producer.abort()
    assert raw.read_committed(topic) == A


@both_protocols
def test_an_end_may_be_repeated_but_not_reversed(raw, topic, v2):
    producer = start(raw, v2)
    producer.write(topic, A)
    again, opposite = copy_of(producer), copy_of(producer)
    producer.commit()
    checked(again.end(True))
    assert again.identity() == producer.identity()
    assert opposite.end(False)["error_code"] == Error.INVALID_TXN_STATE
    assert (raw.read_committed(topic), raw.offset(topic, LATEST)) == (A, len(A) + 1)


@pytest.mark.parametrize(
    ("version", "code"), [(9, Error.INVALID_TXN_STATE), (11, Error.TRANSACTION_ABORTABLE)]
)
def test_an_older_client_must_add_the_partition_first(raw, topic, version, code):
    producer = start(raw)
    data = batch(A, producer_id=producer.id, epoch=0, sequence=0, flags=TRANSACTIONAL)
    request = produce_request(topic, data) | {"transactional_id": producer.transactional_id}
    assert produced(raw.settled("Produce", version, **request))["error_code"] == code
    assert raw.offset(topic, LATEST) == 0


def test_one_request_of_a_newer_client_adds_all_its_partitions(raw):
    topic, producer = raw.create_topic(partitions=3), start(raw, v2=True)
    data = batch(A, producer_id=producer.id, epoch=0, sequence=0, flags=TRANSACTIONAL)
    request = produce_request(topic, data) | {"transactional_id": producer.transactional_id}
    request["topic_data"][0]["partition_data"] = [{"index": i, "records": data} for i in (0, 2)]
    assert not error_codes(raw.settled("Produce", 12, **request))
    assert sorted(only(producer.describe()["topics"])["partitions"]) == [0, 2]
    producer.commit()
    assert [raw.read_committed(topic, partition=index) for index in range(3)] == [A, [], A]


@both_protocols
def test_a_new_producer_fences_the_old_and_aborts_its_transaction(raw, topic, v2):
    old = start(raw, v2)
    old.write(topic, A)
    new = Producer(raw, old.transactional_id, v2).init()
    assert new.id == old.id and new.epoch > old.epoch
    assert old.produce(topic, B)["error_code"] == Error.INVALID_PRODUCER_EPOCH
    assert old.end(True)["error_code"] == reinit(old)["error_code"] == Error.PRODUCER_FENCED
    new.write(topic, C)
    new.commit()
    assert raw.read_committed(topic) == C


def test_a_repeated_request_for_a_new_epoch_gets_the_same_one(raw):
    producer = start(raw)
    assert [checked(reinit(producer))["producer_epoch"] for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"transactional_id": ""}, Error.INVALID_REQUEST),
        ({"producer_epoch": -1}, Error.INVALID_REQUEST),
        ({"transaction_timeout_ms": 0}, Error.INVALID_TRANSACTION_TIMEOUT),
        ({"transaction_timeout_ms": 900_001}, Error.INVALID_TRANSACTION_TIMEOUT),
        ({"producer_id": 2**62}, Error.PRODUCER_FENCED),
    ],
)
def test_a_bad_start_changes_nothing(raw, changes, code):
    producer = start(raw)
    reply = reinit(producer, **changes)
    assert (reply["error_code"], reply["producer_id"], reply["producer_epoch"]) == (code, -1, -1)
    assert producer.describe()["producer_epoch"] == 0


@both_protocols
def test_a_transaction_that_outlives_its_time_is_aborted(raw, topic, v2):
    producer = start(raw, v2, timeout_ms=1000)
    producer.write(topic, A)
    producer.wait_for("CompleteAbort")
    assert producer.end(True)["error_code"] == Error.PRODUCER_FENCED
    raw.append(topic, B)
    assert raw.read_committed(topic) == B
    # Its producer may go on under a new epoch.
    assert checked(reinit(producer))["producer_epoch"] == producer.epoch + 1


def test_an_idle_id_expires_for_good_and_a_busy_one_stays(new_server):
    sweep = "transaction.remove.expired.transaction.cleanup.interval.ms"
    server = new_server({"transactional.id.expiration.ms": 1500, sweep: 50}).start()
    topic, busy = server.raw.create_topic(), start(server.raw)
    busy.write(topic, A)
    idle = start(server.raw)
    wait_until(lambda: idle.describe()["error_code"] == Error.TRANSACTIONAL_ID_NOT_FOUND, "expiry")
    server.settings.pop("transactional.id.expiration.ms")
    server.restart(kill=True)
    busy.client = idle.client = server.raw
    assert idle.add(topic)["error_code"] == Error.INVALID_PRODUCER_ID_MAPPING
    busy.commit()
    assert server.raw.read_committed(topic) == A


@both_protocols
def test_a_deleted_topic_does_not_hold_up_the_commit(raw, topic, v2):
    doomed, producer = raw.create_topic(), start(raw, v2)
    producer.write(doomed, A)
    producer.write(topic, B)
    raw.delete_topic(doomed)
    producer.commit()
    assert raw.read_committed(topic) == B


def test_transactions_and_producers_can_be_inspected(raw, topic):
    raw.append(topic, A)
    busy, idle = start(raw), start(raw)
    busy.write(topic, B)

    def listed(**filters):
        filters.setdefault("producer_id_filters", [busy.id, idle.id])
        reply = checked(raw.settled("ListTransactions", 2, **filters))
        return {row["producer_id"]: row["transaction_state"] for row in reply["transaction_states"]}

    assert listed() == {busy.id: "Ongoing", idle.id: "Empty"}
    assert listed(state_filters=["Ongoing"]) == {busy.id: "Ongoing"}
    assert listed(state_filters=["Ongoing"], duration_filter=3_600_000) == {}
    assert listed(transactional_id_pattern=f".*{idle.transactional_id[4:]}") == {idle.id: "Empty"}
    assert listed(transactional_id_pattern="txn-") == {}
    assert busy.describe()["topics"] == [{"topic": topic, "partitions": [0]}]
    reply = raw.call("DescribeProducers", 0, topics=[{"name": topic, "partition_indexes": [0]}])
    state = only(only(only(reply["topics"])["partitions"])["active_producers"])
    assert (state["producer_id"], state["last_sequence"]) == (busy.id, len(B) - 1)
    assert state["current_txn_start_offset"] == len(A)


@pytest.mark.unlike_kafka
def test_an_operator_aborts_a_running_transaction_whole(raw, topic):
    other, producer = raw.create_topic(), start(raw)
    producer.write(topic, A)
    producer.write(other, A)
    assert force_marker(raw, topic, producer.id, 0, commit=True) == {Error.INVALID_TXN_STATE}
    assert not force_marker(raw, topic, producer.id, 0)
    assert producer.end(True)["error_code"] == Error.PRODUCER_FENCED
    for name in (topic, other):
        assert (raw.read_committed(name), raw.stable_offset(name)) == ([], len(A) + 1)


@pytest.mark.unlike_kafka
def test_an_operators_marker_cannot_fence_the_coordinator(raw, topic):
    producer = start(raw)
    assert not force_marker(raw, topic, producer.id, 0, coordinator_epoch=99)
    producer.write(topic, A)
    producer.commit()
    assert raw.read_committed(topic) == A


def test_librdkafka_commits_aborts_and_is_fenced(broker, raw, topic):
    settings = {"bootstrap.servers": broker.address, "transactional.id": unique("txn")}

    def begin(producer, written):
        producer.begin_transaction()
        for key, value, timestamp in written:
            producer.produce(topic, value, key, timestamp=timestamp)
        assert producer.flush(60) == 0

    old, new = confluent_kafka.Producer(settings), confluent_kafka.Producer(settings)
    old.list_topics(topic, 60)
    old.init_transactions(60)
    begin(old, A)
    old.commit_transaction(60)
    begin(old, B)
    old.abort_transaction(60)
    begin(old, B)
    new.list_topics(topic, 60)
    new.init_transactions(60)
    with pytest.raises(confluent_kafka.KafkaException) as refusal:
        old.commit_transaction(60)
    assert refusal.value.args[0].code() == confluent_kafka.KafkaError._FENCED
    begin(new, C)
    new.commit_transaction(60)

    consumer = confluent_kafka.Consumer({"bootstrap.servers": broker.address, "group.id": topic})
    consumer.assign([confluent_kafka.TopicPartition(topic, 0, 0)])
    values = [message.value() for message in consumer.consume(len(A + C), 60)]
    consumer.close()
    assert values == [event.value for event in A + C]
