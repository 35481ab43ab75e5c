"""The service while its bucket is away, throttles or hangs, and flushes that must wait."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from confluent_kafka import Consumer

from harness.batches import split
from harness.errors import Error
from harness.events import events
from harness.raw import EARLIEST, checked, fetch_request, fetched
from harness.server import HttpError
from harness.transactions import Producer
from harness.wait import wait_until

from .logs import SMALL_SEGMENTS

EVENTS = list(events(400))
SETTINGS = {"shutdown.flush.timeout.ms": 200, "group.initial.rebalance.delay.ms": 0}
TROUBLES = {
    "outage": lambda proxy: proxy.stop(),
    "throttling": lambda proxy: proxy.fail(status=503),
    "hanging": lambda proxy: proxy.hang(),
}


def consume_in_group(server, topic, count):
    """Joins, reads on from the group's offset, commits and leaves. Returns the offsets read."""
    config = {"bootstrap.servers": server.address, "group.id": "g", "enable.auto.commit": False}
    offsets = []
    with closing(Consumer(config | {"fetch.wait.max.ms": 20})) as consumer:
        consumer.subscribe([topic])

        def has_all():
            messages = consumer.consume(count - len(offsets), 0.05)
            offsets.extend(message.offset() for message in messages if not message.error())
            return len(offsets) == count

        wait_until(has_all, "the group's records")
        consumer.commit(asynchronous=False)
    return offsets


@pytest.mark.parametrize("trouble", TROUBLES)
def test_all_but_cold_reads_go_on_and_the_backlog_drains_unaided(proxied, proxy, trouble):
    server = proxied(SETTINGS)
    topic, ledger = (server.raw.create_topic(SMALL_SEGMENTS, count) for count in (2, 1))
    live = server.raw.create_topic(SMALL_SEGMENTS)
    server.raw.append(topic, EVENTS[:100])
    server.offload(topic)
    checked(server.raw.commit("g", live, 0))
    server.flush()

    TROUBLES[trouble](proxy)
    for step, kill in enumerate([None, True, False]):
        if kill is not None:
            server.restart(kill, uploads=False)
        raw, some = server.raw, range(100 * step, 100 * step + 100)
        raw.append(live, EVENTS[some.start : some.stop])
        assert consume_in_group(server, live, 100) == list(some)
        writer = Producer(raw, "writer").init()
        writer.write(ledger, EVENTS[step : step + 1])
        writer.commit()
        assert raw.read_committed(ledger) == EVENTS[: step + 1]

        raw.append(topic, EVENTS[:10], partition=1)
        # Were the hot partition to wait for the cold one, this would outlast the connection.
        request = fetch_request(topic, {0: 0, 1: 10 * step}, max_wait_ms=600_000)
        cold, hot = fetched(raw.call("Fetch", 12, **request))
        assert len(split(checked(hot)["records"])) == 1
        for answer in (cold, raw.fetch(topic, 50, max_wait_ms=100)):
            assert answer["error_code"] in (Error.NONE, Error.KAFKA_STORAGE_ERROR)
            assert not answer["records"]
        assert raw.offset(topic, EARLIEST) == 0
    assert server.partition(live)["tiered_end_offset"] == 0

    proxy.clear()
    if trouble == "outage":
        proxy.start()
    server.wait_uploaded(live)
    wait_until(lambda: server.raw.fetch(topic, 0)["records"], "cold reads")
    assert server.raw.read(topic) == EVENTS[:100]


def test_an_export_uploads_what_it_can_and_names_the_transaction_in_its_way(proxied, proxy):
    server = proxied()
    topic = server.raw.create_topic(SMALL_SEGMENTS | {"export.enable": "true"}, partitions=2)
    for partition in range(2):
        server.raw.append(topic, EVENTS[:200], partition)
    writer = Producer(server.raw, "slow\nwriter").init()
    writer.write(topic, EVENTS[:10])
    with pytest.raises(HttpError, match=r"slow\\\\nwriter.* " + f"{topic}-0"):
        server.post(f"/v1/topics/{topic}/export")
    assert [p["tiered_end_offset"] for p in server.partitions(topic)] == [200, 200]
    assert len(proxy.requests("PUT", rf"{topic}-.*/0/manifest/")) <= 6

    server.raw.append(topic, EVENTS[:10], partition=1)
    with ThreadPoolExecutor() as pool:
        flush = pool.submit(server.flush, topic)
        wait_until(lambda: server.partition(topic, 1)["tiered_end_offset"] == 210, "the flush")
        writer.commit()
        flush.result()
    assert server.partition(topic)["tiered_end_offset"] >= 210
