"""Reading everything back, and holding it against the history."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import duckdb
from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, TopicPartition

from harness.minio import Bucket

from .history import COPY, LEDGER, PARTITIONS, PLAIN, TABLE, TOPICS, History, Outcome, Place, Write
from .readers import new_consumer, record_of
from .worker import PATIENCE

# The committed records of each topic, each partition's in the order that they were read.
Logs = dict[str, list[tuple[Place, Write]]]


def read_everything(settings: dict[str, Any]) -> Logs:
    logs: Logs = {topic: [] for topic in TOPICS}
    unfinished = {(topic, partition) for topic in TOPICS for partition in range(PARTITIONS)}
    with closing(new_consumer(settings | {"enable.partition.eof": True}, "audit")) as consumer:
        consumer.assign([TopicPartition(*each, OFFSET_BEGINNING) for each in unfinished])
        while unfinished:
            if (message := consumer.poll(PATIENCE)) is None:
                raise TimeoutError(f"never reached the end of {unfinished}")
            if not (error := message.error()):
                logs[message.topic()].append(record_of(message))
            elif error.code() == KafkaError._PARTITION_EOF:
                unfinished.discard((message.topic(), message.partition()))
            else:
                raise KafkaException(error)
    return {topic: sorted(log, key=lambda pair: pair[0].partition) for topic, log in logs.items()}


def read_export(bucket: Bucket, topic: str, directory: Path) -> list[tuple[Place, Write]]:
    directory.mkdir(parents=True)
    for number, key in enumerate(bucket.keys(f"export/{topic}/data/", ".parquet")):
        (directory / f"{number}.parquet").write_bytes(bucket.read(key))
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        query = "SELECT kafka_partition, kafka_offset, key, value FROM read_parquet(?)"
        rows = db.execute(query, [f"{directory}/*.parquet"]).fetchall()
    return [
        (Place(topic, partition, offset), Write(topic, partition, key.encode(), value.encode()))
        for partition, offset, key, value in rows
    ]


def complain(what: str, culprits: Collection[object]) -> Iterator[str]:
    if culprits:
        some = [repr(culprit)[:150] for culprit, _ in zip(culprits, range(3), strict=False)]
        yield f"{what}: {len(culprits)}, such as {', '.join(some)}"


def compare(what: str, actual: Collection[Any], expected: Collection[Any]) -> Iterator[str]:
    yield from complain(f"missing from {what}", Counter(expected) - Counter(actual))
    yield from complain(f"surplus in {what}", Counter(actual) - Counter(expected))


def check_order(topic: str, log: list[tuple[Place, Write]]) -> Iterator[str]:
    """Each writer's numbers rise within a partition, which also rules out repeats."""
    latest: dict[tuple[int, bytes], int] = {}
    misplaced = []
    for place, write in log:
        writer, _, number = write.key.partition(b":")
        if int(number) <= latest.get((place.partition, writer), 0):
            misplaced.append((place, write.key))
        latest[place.partition, writer] = int(number)
    yield from complain(f"doubled or reordered in {topic}", misplaced)


def check_logs(history: History, logs: Logs) -> Iterator[str]:
    for topic in (PLAIN, LEDGER, COPY):
        yield from check_order(topic, logs[topic])
    writes = {topic: [write for _, write in log] for topic, log in logs.items()}
    yield from compare(PLAIN, writes[PLAIN], history.sent)
    # librdkafka reports no offset for some batches that it had to repeat.
    placed = {pair for pair in history.acknowledged if pair[0].offset >= 0}
    yield from complain("not where they were acknowledged", placed - set(logs[PLAIN]))

    present = set(writes[LEDGER])
    committed = [
        write
        for each in history.transactions
        if each.outcome == Outcome.COMMITTED
        or (each.outcome == Outcome.UNKNOWN and present.intersection(each.writes))
        for write in each.writes
    ]
    yield from compare(LEDGER, writes[LEDGER], [w for w in committed if w.topic == LEDGER])
    yield from compare(TABLE, table_of(writes[TABLE]), table_of(committed))
    yield from complain(f"never committed to {TABLE}", set(writes[TABLE]) - set(committed))

    copied = [write._replace(topic=LEDGER) for write in writes[COPY]]
    yield from compare(COPY, copied, writes[LEDGER])
    if copied != writes[LEDGER]:
        yield f"{COPY} is not {LEDGER}, record for record"
    for group, seen in history.seen.items():
        yield from compare(f"what the group {group} read", seen, logs[PLAIN] + logs[LEDGER])


def table_of(writes: list[Write]) -> list[Write]:
    latest = {write.key: write for write in writes if write.topic == TABLE}
    return [write for write in latest.values() if write.value is not None]


def check_compacted(log: list[tuple[Place, Write]]) -> Iterator[str]:
    counts = Counter(write.key for _, write in log)
    yield from complain("keys repeated after compaction", [k for k, n in counts.items() if n > 1])
