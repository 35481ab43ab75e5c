"""aiokafka, behind the commands of test_groups.py."""

import asyncio
import logging
import select
import sys

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer


async def write(
    address: str, topic: str, _variant: str, transactional_id: str | None = None
) -> None:
    async with AIOKafkaProducer(
        bootstrap_servers=address, transactional_id=transactional_id
    ) as producer:
        while line := await asyncio.to_thread(sys.stdin.readline):
            ending, *words = line.split()
            if transactional_id:
                await producer.begin_transaction()
            sent = [
                await producer.send(topic, value.encode(), partition=int(partition))
                for partition, value in (word.split(":") for word in words)
            ]
            await asyncio.gather(*sent)
            if ending == "commit":
                await producer.commit_transaction()
            elif ending == "abort":
                await producer.abort_transaction()
            print("done", flush=True)


async def join(address: str, topic: str, _variant: str, group: str) -> None:
    async with AIOKafkaConsumer(
        topic,
        bootstrap_servers=address,
        group_id=group,
        isolation_level="read_committed",
        auto_offset_reset="earliest",
        auto_commit_interval_ms=200,
        heartbeat_interval_ms=300,
    ) as consumer:
        while not select.select([sys.stdin], [], [], 0)[0]:
            for records in (await consumer.getmany(timeout_ms=100)).values():
                for record in records:
                    print(record.partition, record.offset, record.value.decode(), flush=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    asyncio.run((write if sys.argv[1] == "write" else join)(*sys.argv[2:]))
