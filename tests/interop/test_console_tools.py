"""Kafka's stock tools that write and read records, and its formatters for the internal topics."""

import json
import re

from harness.events import events
from harness.transactions import Producer
from interop.brokers import unique

FORMATTERS = "org.apache.kafka.tools.consumer"
PROCESSED = r"(The consumer rebalance protocol [^\n]*\n)?Processed a total of \d+ messages"


def test_console_producer_and_consumer(target, tools):
    topic, group = target.raw.create_topic(), unique("console")
    lines = [f"key-{number}\tvalue {number}" for number in range(30)]

    def write(share):
        options = "--topic", topic, "--reader-property", "parse.key=true"
        tools.run("kafka-console-producer", *options, stdin="".join(f"{x}\n" for x in share))

    def read(count, *options):
        options += "--topic", topic, "--formatter-property", "print.key=true"
        printed = tools.run(
            "kafka-console-consumer", *options, "--max-messages", str(count), stderr=PROCESSED
        )
        return printed.splitlines()

    write(lines[:15])
    target.offload(topic)
    write(lines[15:])
    target.assert_has_a_seam(topic)
    assert read(20, "--group", group, "--from-beginning") == lines[:20]
    new_protocol = "--command-property", "group.protocol=consumer"
    assert read(10, "--group", group, *new_protocol) == lines[20:]
    assert target.committed(group, topic) == {0: 30}
    assert read(10, "--partition", "0", "--offset", "10") == lines[10:20]


def test_both_perf_tests(target, tools):
    topic = target.raw.create_topic(partitions=2)

    def write(*options):
        load = "--num-records", "5000", "--record-size", "200", "--throughput", "-1"
        printed = tools.run("kafka-producer-perf-test", "--topic", topic, *load, *options)
        assert re.match(r"5000 records sent, .* 99\.9th", printed.splitlines()[-1])

    write()
    target.offload(topic)
    write("--transactional-id", unique("perf"), "--transaction-duration-ms", "100")
    assert len(target.read(topic, "read_uncommitted")) == 10_000
    options = "--topic", topic, "--num-records", "10000", "--timeout", "60000"
    header, figures = tools.run("kafka-consumer-perf-test", *options).splitlines()
    report = dict(zip(header.split(", "), figures.split(", "), strict=True))
    assert (report["data.consumed.in.nMsg"], report["data.consumed.in.MB"]) == ("10000", "1.9073")


def documents(text):
    """The formatters put nothing between one JSON document and the next."""
    decoder, at = json.JSONDecoder(), 0
    while at < len(text.rstrip()):
        document, at = decoder.raw_decode(text, at)
        yield document


def formatted(target, tools, topic, name, formatter):
    """The keys and values that the formatter shows of the partition that holds `name`."""
    records = target.read(topic, "read_uncommitted")
    (index,) = {record.partition for record in records if name.encode() in record.key}
    count = sum(record.partition == index for record in records)
    # Without a partition the tool would join a group, and so add to what it is reading.
    where = "--topic", topic, "--partition", str(index), "--offset", "earliest"
    options = *where, "--max-messages", str(count)
    printed = tools.run(
        "kafka-console-consumer",
        *options,
        "--formatter",
        f"{FORMATTERS}.{formatter}",
        stderr=PROCESSED,
    )
    return [(d["key"]["data"], d["value"] and d["value"]["data"]) for d in documents(printed)]


def test_the_formatters_of_consumer_offsets(target, tools):
    topic, group = target.raw.create_topic(), unique("formatted")
    target.raw.append(topic, events(7))
    options = "--topic", topic, "--group", group, "--from-beginning", "--max-messages", "7"
    tools.run("kafka-console-consumer", *options, stderr=PROCESSED)

    offsets = formatted(target, tools, "__consumer_offsets", group, "OffsetsMessageFormatter")
    key, value = [record for record in offsets if record[0]["group"] == group][-1]
    assert (key["topic"], key["partition"], value["offset"]) == (topic, 0, 7)

    groups = formatted(target, tools, "__consumer_offsets", group, "GroupMetadataMessageFormatter")
    stable = next(value for key, value in groups if key["group"] == group and value["members"])
    assert (stable["protocolType"], stable["protocol"]) == ("consumer", "range")
    assert [member["clientId"] for member in stable["members"]] == ["console-consumer"]


def test_the_formatter_of_the_transaction_log(target, tools):
    topic, name = target.raw.create_topic(), unique("formatted")
    producer = Producer(target.raw, name).init()
    producer.write(topic, events(3))
    producer.commit()

    log = formatted(target, tools, "__transaction_state", name, "TransactionLogMessageFormatter")
    values = [value for key, value in log if key["transactionalId"] == name]
    states = [value["transactionStatus"] for value in values]
    assert states == ["Empty", "Ongoing", "PrepareCommit", "CompleteCommit"]
    assert {value["producerId"] for value in values} == {producer.id}
    assert values[1]["transactionPartitions"] == [{"topic": topic, "partitionIds": [0]}]
