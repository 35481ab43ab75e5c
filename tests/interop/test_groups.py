"""Every client produces, shares a group, commits and resumes, across the seam between the tiers.

Each client is a small program with two commands. Both stop cleanly when standard input ends.

    write ADDRESS TOPIC VARIANT [TRANSACTIONAL_ID]
        Takes lines of `ENDING PARTITION:VALUE...`, and prints `done` once each is acknowledged.
        ENDING is `flush`, or `commit` or `abort` for a transaction.
    join ADDRESS TOPIC VARIANT GROUP
        Reads committed records as a member of the group, and prints `PARTITION OFFSET VALUE`.
"""

from functools import partial

import pytest
from confluent_kafka import ConsumerGroupState, ConsumerGroupType

from interop import programs
from interop.brokers import unique

PARTITIONS = 4
CLASSIC, KIP_848 = ConsumerGroupType.CLASSIC, ConsumerGroupType.CONSUMER

JAVA = partial(programs.java, "GroupClient")
LIBRDKAFKA = partial(programs.python, "with_librdkafka")
FRANZ, SARAMA = partial(programs.go, "franz"), partial(programs.go, "sarama")

# The program, its variant, and the type of group and the assignor that the broker must report.
CLIENTS = {
    "java": (JAVA, "classic", CLASSIC, "range"),
    "java-848": (JAVA, "consumer", KIP_848, "uniform"),
    "librdkafka": (LIBRDKAFKA, "default", CLASSIC, "range"),
    "librdkafka-cooperative": (LIBRDKAFKA, "cooperative", CLASSIC, "cooperative-sticky"),
    "librdkafka-848": (LIBRDKAFKA, "consumer", KIP_848, "uniform"),
    "kafka-python": (partial(programs.python, "with_kafka_python"), "default", CLASSIC, "range"),
    "aiokafka": (partial(programs.python, "with_aiokafka"), "default", CLASSIC, "roundrobin"),
    "franz-go": (FRANZ, "default", CLASSIC, "cooperative-sticky"),
    "franz-go-848": (FRANZ, "consumer", KIP_848, "uniform"),
    "sarama": (SARAMA, "default", CLASSIC, "range"),
    "sarama-newest": (SARAMA, "newest", CLASSIC, "range"),
    "kafkajs": (partial(programs.node, "kafkajs"), "default", CLASSIC, "RoundRobinAssigner"),
}


def write(producer, ending, label):
    """Returns the (partition, value) pairs, by partition and then in the order of writing."""
    records = [(p, f"{label}-{p}-{n}") for p in range(PARTITIONS) for n in range(25)]
    done = len(producer.lines())
    producer.tell(" ".join([ending, *(f"{partition}:{value}" for partition, value in records)]))
    producer.wait_until(lambda: producer.lines()[done:] == ["done"], f"the {label} records")
    return records


def by_partition(records):
    return sorted(records, key=lambda record: record[0])


def printed(*members):
    fields = (line.split() for member in members for line in member.lines())
    return [(int(partition), int(offset), value) for partition, offset, value in fields]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_group_reads_each_committed_record_once(target, launch, client):
    program, variant, group_type, assignor = CLIENTS[client]
    topic = target.raw.create_topic(partitions=PARTITIONS)
    group, members, written = unique("group"), [], []

    def start(command, *arguments):
        return launch(command, [*program(), command, target.address, topic, variant, *arguments])

    def join():
        members.append(start("join", group))
        return members[-1]

    def check_all_is_read_and_committed():
        member = members[-1]
        member.wait_until(lambda: len(printed(*members)) >= len(written), "every record")
        stored = [(r.partition, r.offset, r.value.decode()) for r in target.read(topic)]
        assert [(partition, value) for partition, _, value in stored] == by_partition(written)
        assert by_partition(printed(*members)) == stored
        ends = {partition: offset + 1 for partition, offset, _ in stored}
        member.wait_until(
            lambda: all(target.committed(group, topic).get(p, 0) >= ends[p] for p in ends),
            "the commits",
        )

    def shared_evenly():
        described = target.describe_group(group)
        shares = [len(member.assignment.topic_partitions) for member in described.members]
        return described.state == ConsumerGroupState.STABLE and shares == [2, 2] and described

    producer = start("write")
    written += write(producer, "flush", "cold")
    target.offload(topic)
    written += write(producer, "flush", "hot")
    target.assert_has_a_seam(topic)
    first = join()
    check_all_is_read_and_committed()
    target.assert_served_from("cold", "hot")

    second = join()
    described = second.wait_until(shared_evenly, "the rebalance")
    assert (described.type, described.partition_assignor) == (group_type, assignor)
    written += write(producer, "flush", "shared")
    check_all_is_read_and_committed()
    assert len({partition for partition, _, _ in printed(second)}) == 2
    for process in (first, second, producer):
        process.finish()
    assert target.describe_group(group).state == ConsumerGroupState.EMPTY

    producer = start("write", unique("writer"))
    write(producer, "abort", "aborted-cold")
    written += write(producer, "commit", "committed-cold")
    producer.wait_until(lambda: len(target.read(topic)) == len(written), "the markers")
    target.offload(topic)
    write(producer, "abort", "aborted-hot")
    written += write(producer, "commit", "committed-hot")
    producer.finish()
    assert len(target.read(topic, "read_uncommitted")) == len(written) + 2 * 25 * PARTITIONS
    target.assert_has_a_seam(topic)

    target.crash()
    join()
    check_all_is_read_and_committed()
    members[-1].finish()
    target.assert_served_from("cold", "hot")
