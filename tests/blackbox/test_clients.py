"""confluent-kafka and kafka-python, unmodified."""

import confluent_kafka
import kafka
import pytest
from confluent_kafka import admin

from harness.batches import CODECS, HEADER_BYTES
from harness.clients import LIBRARIES
from harness.events import events
from harness.wait import wait_until

from .protocol import new_group, unique

EVENTS = list(events(500))
PATIENCE = 30


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_each_library_reads_what_the_other_wrote(broker, raw, topic, library, codec):
    library.write(broker.address, topic, EVENTS, codec)
    largest = max(raw.read_batches(topic), key=lambda stored: len(stored.data))
    assert largest.codec == CODECS[codec][0]
    if codec == "snappy":
        is_xerial = largest.data[HEADER_BYTES:].startswith(b"\x82SNAPPY")
        assert is_xerial == (library.name == "kafka-python")
    (other,) = (each for each in LIBRARIES if each is not library)
    assert other.read(broker.address, topic, len(EVENTS)) == list(enumerate(EVENTS))


@pytest.mark.parametrize("acks", [0, 1, -1])
def test_a_producer_creates_its_topic_under_any_acks(broker, raw, library, acks):
    topic = unique("auto")
    library.write(broker.address, topic, EVENTS, acks=acks)
    wait_until(lambda: raw.offset(topic, -1) == len(EVENTS), "every record")
    assert raw.read(topic) == EVENTS


def test_headers_pass_through(broker, topic):
    headers = [("trace", b"\xff\0"), ("trace", None), ("é", b"")]
    producer = confluent_kafka.Producer({"bootstrap.servers": broker.address})
    producer.list_topics(topic, PATIENCE)
    producer.produce(topic, b"value", headers=headers)
    assert producer.flush(PATIENCE) == 0
    consumer = kafka.KafkaConsumer(bootstrap_servers=broker.address, auto_offset_reset="earliest")
    consumer.assign([kafka.TopicPartition(topic, 0)])
    assert next(consumer).headers == headers
    consumer.close()


def test_librdkafka_resumes_from_its_automatic_commit(broker, raw, topic):
    raw.append(topic, EVENTS)
    settings = {"bootstrap.servers": broker.address, "group.id": new_group(raw)}
    first = confluent_kafka.Consumer(settings)
    first.assign([confluent_kafka.TopicPartition(topic, 0, 0)])
    assert len(first.consume(120, PATIENCE)) == 120
    first.close()

    second = confluent_kafka.Consumer(settings)
    second.assign([confluent_kafka.TopicPartition(topic, 0)])
    assert second.poll(PATIENCE).offset() == 120
    second.commit(asynchronous=False)
    assert second.committed([confluent_kafka.TopicPartition(topic, 0)], PATIENCE)[0].offset == 121
    second.close()


def test_kafka_python_resumes_from_its_commit(broker, raw, topic):
    raw.append(topic, EVENTS)
    settings = {"bootstrap_servers": broker.address, "group_id": new_group(raw)}
    partition = kafka.TopicPartition(topic, 0)
    first = kafka.KafkaConsumer(**settings)
    first.assign([partition])
    assert first.committed(partition) is None
    assert first.position(partition) == len(EVENTS)
    first.seek(partition, 120)
    first.commit()
    first.close()

    second = kafka.KafkaConsumer(**settings)
    second.assign([partition])
    assert next(second).offset == 120
    second.close()


def test_librdkafka_administers(broker, raw):
    client = admin.AdminClient({"bootstrap.servers": broker.address})
    name = unique("managed")
    resource = admin.ConfigResource("topic", name)

    def done(futures):
        (future,) = futures.values()
        return future.result(PATIENCE)

    def retention():
        return done(client.describe_configs([resource]))["retention.bytes"].value

    done(client.create_topics([admin.NewTopic(name, 2, config={"retention.bytes": "9000000"})]))
    done(client.create_partitions([admin.NewPartitions(name, 3)]))
    wait_until(lambda: not raw.list_offset(name, -1, 2)["error_code"], "the third partition")
    described = done(client.describe_topics(confluent_kafka.TopicCollection([name])))
    assert len(described.partitions) == 3
    assert retention() == "9000000"

    entry = admin.ConfigEntry(
        "retention.bytes", None, incremental_operation=admin.AlterConfigOpType.DELETE
    )
    change = admin.ConfigResource("topic", name, incremental_configs=[entry])
    done(client.incremental_alter_configs([change]))
    wait_until(lambda: retention() == "-1", "the default")

    raw.append(name, EVENTS)
    cut = confluent_kafka.TopicPartition(name, 0, 42)
    assert done(client.delete_records([cut])).low_watermark == 42
    assert done(client.list_offsets({cut: admin.OffsetSpec.earliest()})).offset == 42
    assert done(client.list_offsets({cut: admin.OffsetSpec.max_timestamp()})).offset == 499

    (only_node,) = client.describe_cluster().result(PATIENCE).nodes
    assert f"{only_node.host}:{only_node.port}" == broker.address
    done(client.delete_topics([name]))
    wait_until(lambda: name not in client.list_topics(timeout=PATIENCE).topics, "the deletion")


def test_kafka_python_administers(broker, raw):
    client = kafka.KafkaAdminClient(bootstrap_servers=broker.address)
    name = unique("managed")
    client.create_topics({name: {"num_partitions": 2, "replication_factor": 1}})
    client.create_partitions({name: 3})
    wait_until(lambda: not raw.list_offset(name, -1, 2)["error_code"], "the third partition")
    assert len(client.describe_topics([name])[0]["partitions"]) == 3

    client.alter_configs([kafka.admin.ConfigResource("TOPIC", name, {"segment.ms": "777777"})])
    wait_until(lambda: raw.configs(name)["segment.ms"]["value"] == "777777", "the change")
    changed = client.describe_configs([kafka.admin.ConfigResource("TOPIC", name)])["topic"][name]
    assert changed["segment.ms"]["value"] == "777777"

    raw.append(name, EVENTS)
    client.delete_records({kafka.TopicPartition(name, 0): 42})
    assert raw.offset(name, -2) == 42
    assert name in str(client.describe_log_dirs())
    client.delete_topics([name])
    wait_until(lambda: name not in client.list_topics(), "the deletion")
    client.close()
