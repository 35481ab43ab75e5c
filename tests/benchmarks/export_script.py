"""What people write when they have no export: a consumer that feeds pyarrow.

    python -m benchmarks.export_script ADDRESS TOPIC FILE

It writes the export's columns with the same codec and row groups, and prints what that cost.
"""

import json
import os
import sys
import time
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]
from confluent_kafka import Consumer, TopicPartition

from .usage import peak_megabytes

ROW_GROUP = 100_000
SCHEMA = pa.schema(
    [
        ("kafka_partition", pa.int32()),
        ("kafka_offset", pa.int64()),
        ("kafka_timestamp", pa.timestamp("us", "UTC")),
        ("key", pa.string()),
        ("value", pa.string()),
        ("headers", pa.list_(pa.struct([("key", pa.string()), ("value", pa.binary())]))),
    ]
)


def export(address: str, topic: str, path: str) -> None:
    # librdkafka otherwise pauses for a second each time its queue is full.
    settings = {"group.id": "export", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10}
    consumer: Any = Consumer({"bootstrap.servers": address, **settings})
    indexes = consumer.list_topics(topic, 30).topics[topic].partitions
    starts = [TopicPartition(topic, index, 0) for index in indexes]
    remaining = sum(consumer.get_watermark_offsets(start, 30)[1] for start in starts)
    consumer.assign(starts)
    with pq.ParquetWriter(path, SCHEMA, compression="zstd", compression_level=1) as writer:
        while remaining:
            messages = consumer.consume(min(remaining, ROW_GROUP), 60)
            if not messages:
                raise TimeoutError(f"{remaining} records never arrived")
            remaining -= len(messages)
            columns = [
                [message.partition() for message in messages],
                [message.offset() for message in messages],
                [message.timestamp()[1] * 1000 for message in messages],
                [message.key() for message in messages],
                [message.value() for message in messages],
                [message.headers() for message in messages],
            ]
            writer.write_batch(pa.record_batch(columns, schema=SCHEMA))


if __name__ == "__main__":
    began, cpu_before = time.monotonic(), time.process_time()
    export(*sys.argv[1:])
    cost = {"seconds": time.monotonic() - began, "cpu_seconds": time.process_time() - cpu_before}
    print(json.dumps({**cost, "peak_megabytes": peak_megabytes(os.getpid())}))
