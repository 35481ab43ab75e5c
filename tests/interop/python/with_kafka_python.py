"""kafka-python, behind the commands of test_groups.py."""

import logging
import select
import sys

from kafka import KafkaConsumer, KafkaProducer


def write(address: str, topic: str, _variant: str, transactional_id: str | None = None) -> None:
    producer = KafkaProducer(bootstrap_servers=address, transactional_id=transactional_id)
    if transactional_id:
        producer.init_transactions()
    for line in sys.stdin:
        ending, *words = line.split()
        if transactional_id:
            producer.begin_transaction()
        pairs = (word.split(":") for word in words)
        for sent in [producer.send(topic, value.encode(), partition=int(p)) for p, value in pairs]:
            sent.get()
        if ending == "commit":
            producer.commit_transaction()
        elif ending == "abort":
            producer.abort_transaction()
        print("done", flush=True)
    producer.close()


def join(address: str, topic: str, _variant: str, group: str) -> None:
    consumer = KafkaConsumer(
        topic,
        bootstrap_servers=address,
        group_id=group,
        isolation_level="read_committed",
        auto_offset_reset="earliest",
        auto_commit_interval_ms=200,
        heartbeat_interval_ms=300,
    )
    while not select.select([sys.stdin], [], [], 0)[0]:
        for records in consumer.poll(1000).values():
            for record in records:
                print(record.partition, record.offset, record.value.decode(), flush=True)
    consumer.close()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    (write if sys.argv[1] == "write" else join)(*sys.argv[2:])
