"""A seeded history, the framing in which it passes between programs, and its digests.

A framed record is the line `PARTITION OFFSET TIMESTAMP KEY_SIZE VALUE_SIZE NAME=VALUE,...`
followed by the key and the value. A size of -1 means null. kcat can print exactly this.
"""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from harness.events import START_MS, events

KCAT_FORMAT = r"%p %o %T %K %S %h\n%k%s"
MEAN_RECORD_BYTES = 900
STEP_MS = 10
_JITTER_MS = 500


class Record(NamedTuple):
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes]]

    @property
    def size(self) -> int:
        return len(self.key or b"") + len(self.value or b"")

    def framed(self) -> bytes:
        return b"%d %d %d %d %d %b\n%b%b" % (
            self.partition,
            self.offset,
            self.timestamp,
            -1 if self.key is None else len(self.key),
            -1 if self.value is None else len(self.value),
            b",".join(b"%b=%b" % (name.encode(), value) for name, value in self.headers),
            self.key or b"",
            self.value or b"",
        )


def read_framed(stream: IO[bytes]) -> Iterator[Record]:
    for line in stream:
        *numbers, header_text = line[:-1].split(b" ", 5)
        partition, offset, timestamp, key_size, value_size = map(int, numbers)
        key = None if key_size < 0 else stream.read(key_size)
        value = None if value_size < 0 else stream.read(value_size)
        pairs = (header.partition(b"=") for header in header_text.split(b",") if header)
        headers = [(name.decode(), text) for name, _, text in pairs]
        yield Record(partition, offset, timestamp, key, value, headers)


def history(partitions: int) -> Iterator[Record]:
    """Endless distinct records, with the offsets that an empty topic would give them.

    Timestamps are out of order. Some keys are null, and some values are null, empty or binary.
    """
    rng = random.Random(1)
    pool = list(events(4096))
    bodies = [event.value for event in pool]
    offsets = [0] * partitions
    for number in itertools.count():
        partition = rng.randrange(partitions)
        timestamp = START_MS + number * STEP_MS + rng.randint(-_JITTER_MS, _JITTER_MS)
        key = None if number % 13 == 0 else rng.choice(pool).key
        value: bytes | None
        match number % 101:
            case 1:
                value = None
            case 2:
                value = b""
            case 3:
                value = rng.randbytes(700)
            case _:
                chosen = b",".join(rng.choices(bodies, k=rng.randint(1, 5)))
                value = b'{"number":%d,"events":[%b]}' % (number, chosen)
        headers = [("trace", b"%x" % number), ("trace", b"again"), ("via", b"web")][: number % 4]
        yield Record(partition, offsets[partition], timestamp, key, value, headers)
        offsets[partition] += 1


class Summary(NamedTuple):
    first_offset: int
    records: int
    sha256: str


class Digest:
    """Every field of every record, in order, for each partition.

    With `since`, a partition begins at its first record that is at least so recent, which is
    where a replay from that timestamp must begin.
    """

    def __init__(self, since: int | None = None) -> None:
        self._since = since
        self._hashes: dict[int, hashlib._Hash] = {}
        self._first_offsets: dict[int, int] = {}
        self._counts: dict[int, int] = {}

    def add(self, record: Record) -> None:
        partition = record.partition
        if partition not in self._hashes:
            if self._since is not None and record.timestamp < self._since:
                return
            self._hashes[partition] = hashlib.sha256()
            self._first_offsets[partition] = record.offset
            self._counts[partition] = 0
        self._hashes[partition].update(record.framed())
        self._counts[partition] += 1

    def summaries(self) -> dict[int, Summary]:
        return {
            partition: Summary(first, self._counts[partition], self._hashes[partition].hexdigest())
            for partition, first in self._first_offsets.items()
        }


def summarise(records: Iterable[Record]) -> dict[int, Summary]:
    digest = Digest()
    for record in records:
        digest.add(record)
    return digest.summaries()
