"""What the tests of storage share."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from harness.events import Event
from harness.minio import Bucket
from harness.server import Tierlog

SEGMENT_BYTES = 16 << 10
# About fifty events to a segment.
SMALL_SEGMENTS = {"segment.bytes": SEGMENT_BYTES}
UNTIERED = SMALL_SEGMENTS | {"remote.storage.enable": "false"}
BUCKET_ONLY = SMALL_SEGMENTS | {"local.retention.bytes": 0}
# The default, which the fixtures otherwise replace.
ROUTINE_POINTS = {"bucket.sync.interval.ms": 1000}


def remove_points(server: Tierlog) -> None:
    """Kills it, and leaves its bucket with segments alone, as the first release did."""
    server.kill()
    if server.bucket:
        for key in server.bucket.keys("points/"):
            server.bucket.delete(key)
    else:
        shutil.rmtree(server.directory / "tierlog-bucket/points")


def segment_keys(bucket: Bucket, topic: str, suffix: str = ".log") -> list[str]:
    return bucket.keys(f"topics/{topic}-", suffix)


def segment_bytes(bucket: Bucket, topic: str) -> int:
    """What the topic's segments take in the bucket."""
    return sum(len(bucket.read(key)) for key in segment_keys(bucket, topic))


def base_offset(key_or_file: str | Path) -> int:
    return int(Path(key_or_file).stem.partition("-")[0])


def flipped(data: bytes, position: int) -> bytes:
    return data[:position] + bytes([data[position] ^ 0x10]) + data[position + 1 :]


def first_at_or_after(events: Sequence[Event], timestamp: int) -> tuple[int, int]:
    """The offset and timestamp that a lookup must give."""
    matches = ((i, e.timestamp) for i, e in enumerate(events) if e.timestamp >= timestamp)
    return next(matches, (-1, -1))


def lookup(server: Tierlog, topic: str, timestamp: int) -> tuple[int, int]:
    answer = server.raw.list_offset(topic, timestamp)
    if answer["error_code"]:
        raise AssertionError(f"the lookup of {timestamp} failed: {answer}")
    return answer["offset"], answer["timestamp"]
