"""Five client families behind one interface. Every consumer keeps its default settings."""

import functools
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import confluent_kafka
import kafka as kafka_python
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from . import programs
from .records import KCAT_FORMAT, Record, read_framed

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]  # In the order of their ids.

PROGRAMS: dict[str, Callable[[], list[str]]] = {
    "java": lambda: programs.java("Client"),
    "franz-go": lambda: programs.go("franz"),
}


def create_topic(address: str, name: str, partitions: int, settings: Mapping[str, object]) -> None:
    admin = AdminClient({"bootstrap.servers": address})
    config = {setting: str(value) for setting, value in settings.items()}
    admin.create_topics([NewTopic(name, partitions, 1, config=config)])[name].result(30)


def produce(
    address: str, topic: str, records: Iterable[Record], settings: Mapping[str, Any] | None = None
) -> None:
    """Writes through librdkafka, and returns once everything is acknowledged."""
    failures = []
    producer = confluent_kafka.Producer(
        {
            "bootstrap.servers": address,
            "enable.idempotence": True,
            "queue.buffering.max.kbytes": 64 * 1024,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _message: failures.append(error),
            **(settings or {}),
        }
    )
    for record in records:
        while True:
            try:
                producer.produce(
                    topic,
                    record.value,
                    record.key,
                    record.partition,
                    timestamp=record.timestamp,
                    headers=list(record.headers),
                )
                break
            except BufferError:
                producer.poll(0.01)
    if (unsent := producer.flush(120)) or failures:
        raise AssertionError(f"{unsent} records were not sent; failures: {failures[:3]}")


def produce_with(
    program: str, address: str, topic: str, codec: str, records: Iterable[Record]
) -> None:
    """Writes through one of `PROGRAMS`, which also checks each acknowledged offset."""
    framed = b"".join(record.framed() for record in records)
    subprocess.run(
        [*PROGRAMS[program](), "produce", address, topic, codec], input=framed, check=True
    )


def _printed_by(command: list[str]) -> Iterator[Record]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=1 << 16) as process:
        assert process.stdout
        try:
            yield from read_framed(process.stdout)
            if status := process.wait():
                raise AssertionError(f"{command[0]} exited with {status}")
        finally:
            process.kill()


def _replay_program(program: str, address: str, topic: str, since: int | None) -> Iterator[Record]:
    start = [] if since is None else [str(since)]
    return _printed_by([*PROGRAMS[program](), "replay", address, topic, *start])


def _replay_kcat(address: str, topic: str, since: int | None) -> Iterator[Record]:
    start = "0" if since is None else f"s@{since}"
    return _printed_by(
        ["kcat", "-C", "-q", "-e", "-b", address, "-t", topic, "-o", start, "-f", KCAT_FORMAT]
    )


def _replay_confluent(address: str, topic: str, since: int | None) -> Iterator[Record]:
    # The library insists on a group id, even for assigned partitions.
    consumer: Any = confluent_kafka.Consumer({"bootstrap.servers": address, "group.id": "replay"})
    try:
        indexes = consumer.list_topics(topic, 30).topics[topic].partitions
        starts = [confluent_kafka.TopicPartition(topic, index, since or 0) for index in indexes]
        if since is not None:
            starts = consumer.offsets_for_times(starts, 30)
        ends = {start.partition: consumer.get_watermark_offsets(start, 30)[1] for start in starts}
        consumer.assign(starts)
        while ends:
            for message in consumer.consume(1000, 0.1):
                if message.error():
                    raise confluent_kafka.KafkaException(message.error())
                record = Record(
                    message.partition(),
                    message.offset(),
                    message.timestamp()[1],
                    message.key(),
                    message.value(),
                    message.headers() or [],
                )
                yield record
                if record.offset + 1 == ends[record.partition]:
                    del ends[record.partition]
    finally:
        consumer.close()


def _replay_kafka_python(address: str, topic: str, since: int | None) -> Iterator[Record]:
    consumer = kafka_python.KafkaConsumer(bootstrap_servers=address)
    try:
        partitions = [
            kafka_python.TopicPartition(topic, p) for p in consumer.partitions_for_topic(topic)
        ]
        consumer.assign(partitions)
        found = (
            None if since is None else consumer.offsets_for_times(dict.fromkeys(partitions, since))
        )
        for partition in partitions:
            consumer.seek(partition, 0 if found is None else found[partition].offset)
        ends = consumer.end_offsets(partitions)
        while any(consumer.position(partition) < ends[partition] for partition in partitions):
            for messages in consumer.poll(1000).values():
                for m in messages:
                    yield Record(m.partition, m.offset, m.timestamp, m.key, m.value, m.headers)
    finally:
        consumer.close()


# Each takes (address, topic, since) and reads every partition to its end: from offset 0, or from
# the timestamp `since`.
REPLAYS: dict[str, Callable[[str, str, int | None], Iterator[Record]]] = {
    "confluent-kafka": _replay_confluent,
    "kafka-python": _replay_kafka_python,
    "java": functools.partial(_replay_program, "java"),
    "franz-go": functools.partial(_replay_program, "franz-go"),
    "kcat": _replay_kcat,
}
