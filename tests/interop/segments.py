"""Segment files as Apache Kafka sees them."""

import re
import socket
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from harness import kafka
from harness.wait import wait_until

# DumpLogSegments exits with 0 whatever it finds, so any line but these is a complaint.
_ORDINARY_LINE = re.compile(
    r"Dumping \S+"
    r"|Log starting offset: \d+"
    r"|baseOffset: \d+ .* isvalid: true"
    r"|\| offset: \d+ .*"
    r"|offset: \d+ position: \d+"
    r"|timestamp: \d+ offset: \d+"
    r"|\S+ passed sanity check\."
    r"|\S+ is empty\."
)
# Kafka 4.4 says this of its own segments too: of each one that does not begin at offset 0.
_FALSE_ALARM = re.compile(r"Non-consecutive offsets in \S+/0*(\d+)\.log\n  -1 is followed by \1\n")

_NOT_LEADING_YET = (3, 6)  # UNKNOWN_TOPIC_OR_PARTITION, NOT_LEADER_OR_FOLLOWER


def batches(log: bytes) -> Iterator[bytes]:
    position = 0
    while position < len(log):
        end = position + 12 + int.from_bytes(log[position + 8 : position + 12], "big")
        yield log[position:end]
        position = end


def codec_id(batch: bytes) -> int:
    return batch[22] & 0b111


def dump(files: Sequence[Path], *options: str) -> list[str]:
    """The lines that DumpLogSegments prints. Raises if any of them is a complaint."""
    done = kafka.run_tool("kafka-dump-log", "--files", ",".join(map(str, files)), *options)
    lines = done.stdout.splitlines()
    complaints = [line for line in lines if not _ORDINARY_LINE.fullmatch(line)]
    complaints += _FALSE_ALARM.sub("", done.stderr).splitlines()
    if complaints:
        raise AssertionError(f"DumpLogSegments complains: {complaints[:10]}")
    return lines


def dumped_records(lines: Iterable[str]) -> list[tuple[int, ...]]:
    """Offset, timestamp, key size and value size of each record of a deep iteration."""
    pattern = re.compile(r"\| offset: (\d+) CreateTime: (\d+) keySize: (-?\d+) valueSize: (-?\d+)")
    return [tuple(map(int, found.groups())) for line in lines if (found := pattern.match(line))]


def resend(address: str, topic: str, stored: Iterable[bytes]) -> None:
    """Produces stored batches to partition 0 unchanged, which no client library can do."""
    host, _, port = address.rpartition(":")
    name = struct.pack(">h", len(topic)) + topic.encode()
    with socket.create_connection((host, int(port)), 30) as peer, peer.makefile("rb") as replies:

        def produce(batch: bytes) -> tuple[int, ...] | None:
            # Produce v7 with acks=all. A producer sends base offset 0.
            request = struct.pack(">hhih hhi i", 0, 7, 0, -1, -1, -1, 30_000, 1) + name
            request += struct.pack(">iii q", 1, 0, len(batch), 0) + batch[8:]
            peer.sendall(struct.pack(">i", len(request)) + request)
            reply = replies.read(int.from_bytes(replies.read(4), "big"))
            answer = struct.unpack_from(">hq", reply, 16 + len(name))
            # Kafka acknowledges a new topic before it leads the partition.
            return None if answer[0] in _NOT_LEADING_YET else answer

        for batch in stored:
            error, offset = wait_until(partial(produce, batch), "the broker to lead the partition")
            if (error, offset) != (0, int.from_bytes(batch[:8], "big")):
                raise AssertionError(f"a resent batch got error {error} and offset {offset}")
