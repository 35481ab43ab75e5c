"""librdkafka, behind the commands of test_groups.py."""

import select
import sys
from typing import Any

from confluent_kafka import Consumer, KafkaException, Producer

CLASSIC = {"heartbeat.interval.ms": 300}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": CLASSIC,
    "cooperative": {**CLASSIC, "partition.assignment.strategy": "cooperative-sticky"},
    "consumer": {"group.protocol": "consumer"},
}


def delivered(error: Any, _message: Any) -> None:
    if error:
        raise KafkaException(error)


def write(address: str, topic: str, _variant: str, transactional_id: str | None = None) -> None:
    transactional = {"transactional.id": transactional_id} if transactional_id else {}
    producer = Producer({"bootstrap.servers": address, "on_delivery": delivered, **transactional})
    if transactional:
        producer.init_transactions()
    for line in sys.stdin:
        ending, *words = line.split()
        if transactional:
            producer.begin_transaction()
        for partition, value in (word.split(":") for word in words):
            producer.produce(topic, value, partition=int(partition))
        producer.flush()
        if ending == "commit":
            producer.commit_transaction()
        elif ending == "abort":
            producer.abort_transaction()
        print("done", flush=True)


def join(address: str, topic: str, variant: str, group: str) -> None:
    settings = {"auto.offset.reset": "earliest", "auto.commit.interval.ms": 200}
    consumer: Any = Consumer(
        {"bootstrap.servers": address, "group.id": group, **settings, **VARIANTS[variant]}
    )
    consumer.subscribe([topic])
    while not select.select([sys.stdin], [], [], 0)[0]:
        for message in consumer.consume(100, 0.1):
            if message.error():
                raise KafkaException(message.error())
            print(message.partition(), message.offset(), message.value().decode(), flush=True)
    consumer.close()


if __name__ == "__main__":
    (write if sys.argv[1] == "write" else join)(*sys.argv[2:])
