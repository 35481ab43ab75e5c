"""A two-stage exactly-once pipeline, whose parts are processes that a disaster kills too.

python -m soaking.pipeline ADDRESS source ROUND LOG
python -m soaking.pipeline ADDRESS STAGE
"""

import itertools
import logging
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from confluent_kafka import Consumer, KafkaError, Message, Producer, TopicPartition

from .worker import PATIENCE, client_settings, retrying

PARTITIONS = 3
SOURCE = "orders"
# Each stage is a group and a transactional id, with its input and its outputs.
STAGES = {"booking": (SOURCE, ["debits", "credits"]), "reporting": ("credits", ["reports"])}
TOPICS = [SOURCE, *(topic for _, outputs in STAGES.values() for topic in outputs)]


def note_answer(log: TextIO, error: KafkaError | None, message: Message) -> None:
    if not error:
        print(time.time(), (message.value() or b"").decode(), file=log, flush=True)


def write_source(settings: dict[str, Any], round_number: str, log_path: Path) -> None:
    producer = Producer(settings | {"enable.idempotence": True, "linger.ms": 0})
    with log_path.open("a") as log:
        for number in itertools.count():
            value, note = f"{round_number}.{number}", partial(note_answer, log)
            producer.produce(SOURCE, value, partition=number % PARTITIONS, on_delivery=note)
            producer.poll(0.002)
            time.sleep(0.002)


def run_stage(settings: dict[str, Any], stage: str) -> None:
    source, outputs = STAGES[stage]
    producer = Producer(settings | {"transactional.id": stage, "linger.ms": 0})
    retrying(producer.init_transactions)
    reading = {"group.id": stage, "enable.auto.commit": False, "auto.offset.reset": "earliest"}
    consumer = Consumer(settings | reading | {"fetch.wait.max.ms": 20})
    consumer.assign([TopicPartition(source, index) for index in range(PARTITIONS)])
    while True:
        messages = [it for it in consumer.consume(20, 0.02) if not it.error()]
        if not messages:
            continue
        producer.begin_transaction()
        ends = {}
        for message in messages:
            index = message.partition() or 0
            ends[index] = (message.offset() or 0) + 1
            for shift, topic in enumerate(outputs):
                producer.produce(topic, message.value(), partition=(index + shift) % PARTITIONS)
        offsets = [TopicPartition(source, index, end) for index, end in ends.items()]
        group = consumer.consumer_group_metadata()
        producer.send_offsets_to_transaction(offsets, group, PATIENCE)
        retrying(producer.commit_transaction)


def main(address: str, part: str, *arguments: str) -> None:
    settings = client_settings(address, logging.getLogger())
    if part == "source":
        write_source(settings, arguments[0], Path(arguments[1]))
    else:
        run_stage(settings, part)


if __name__ == "__main__":
    main(*sys.argv[1:])
