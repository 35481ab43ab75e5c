"""kafka-consumer-groups, kafka-groups, and what monitoring polls."""

import subprocess
from datetime import UTC, datetime

import pytest

from harness.events import START_MS, events
from interop import programs
from interop.brokers import unique
from interop.tools import table

LAG = "PARTITION", "CURRENT-OFFSET", "LOG-END-OFFSET", "LAG"


@pytest.fixture
def topic(target):
    """Two partitions of 100 records, a second apart. The first 60 are in the bucket alone."""
    name = target.raw.create_topic(partitions=2)
    records = list(events(100, step_ms=1000))
    for partition in range(2):
        target.raw.append(name, records[:60], partition)
    target.offload(name)
    for partition in range(2):
        target.raw.append(name, records[60:], partition)
    return name


@pytest.mark.parametrize(
    ("variant", "kind", "assignor"),
    [("default", "Classic", "range"), ("consumer", "Consumer", "uniform")],
)
def test_a_live_group_is_described_and_protected(
    target, tools, launch, topic, variant, kind, assignor
):
    group = unique("live")

    def groups(*arguments, **options):
        return tools.run("kafka-consumer-groups", "--group", group, *arguments, **options)

    command = [*programs.python("with_librdkafka"), "join", target.address, topic, variant, group]
    member = launch("member", command)
    member.wait_until(lambda: target.committed(group, topic) == {0: 100, 1: 100}, "its commits")

    listed = tools.run("kafka-consumer-groups", "--list", "--state", "stable", "--type", kind)
    assert (group, kind, "Stable") in table(listed, "GROUP", "TYPE", "STATE")
    assert table(groups("--describe"), *LAG, "HOST", "CLIENT-ID") == [
        (partition, "100", "100", "0", "/127.0.0.1", "rdkafka") for partition in "01"
    ]
    members = groups("--describe", "--members", "--verbose")
    assert table(members, "#PARTITIONS", "CURRENT-ASSIGNMENT") == [("2", f"{topic}:0,1")]
    state = groups("--describe", "--state").splitlines()[-1].split()
    assert state == [group, target.address, "(1)", assignor, "Stable", "1"]

    assert "is inactive" in groups("--reset-offsets", "--to-earliest", "--all-topics", "--execute")
    assert "actively subscribed" in groups("--delete-offsets", "--topic", topic)
    assert "GroupNotEmptyException" in groups("--delete")
    assert target.committed(group, topic) == {0: 100, 1: 100}

    member.finish()
    assert "was successful" in groups("--delete")
    assert target.committed(group, topic) == {}


def test_offsets_are_reset_and_deleted(target, tools, topic):
    group = unique("idle")

    def groups(*arguments, **options):
        return tools.run("kafka-consumer-groups", "--group", group, *arguments, **options)

    def reset(*how):
        printed = groups("--reset-offsets", "--topic", topic, *how)
        return [int(offset) for _, offset in table(printed, "PARTITION", "NEW-OFFSET")]

    target.commit(group, topic, {0: 70, 1: 90})
    described = groups("--describe", stderr=".*has no active members.")
    assert table(described, *LAG) == [("0", "70", "100", "30"), ("1", "90", "100", "10")]
    assert (group, "Classic") in table(tools.run("kafka-groups", "--list"), "GROUP", "TYPE")

    assert reset("--to-earliest", "--dry-run") == [0, 0]
    assert reset("--shift-by", "20", "--execute") == [90, 100]
    in_the_bucket = datetime.fromtimestamp(START_MS // 1000 + 25, UTC)
    assert reset("--to-datetime", f"{in_the_bucket:%Y-%m-%dT%H:%M:%S}.000", "--execute") == [25, 25]
    assert target.committed(group, topic) == {0: 25, 1: 25}

    assert "Successful" in groups("--delete-offsets", "--topic", f"{topic}:1")
    assert target.committed(group, topic) == {0: 25}
    assert "was successful" in groups("--delete")
    assert group not in tools.run("kafka-consumer-groups", "--list").split()
    assert "GroupIdNotFoundException" in groups("--delete")


def test_sarama_polls_lag_as_an_exporter_does(target, topic):
    group = unique("watched")
    target.commit(group, topic, {0: 70, 1: 90})
    command = [*programs.go("sarama"), "lag", target.address, topic]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert sorted(printed.splitlines()) == [f"{group} 0 0 0 70 100", f"{group} 0 1 0 90 100"]
