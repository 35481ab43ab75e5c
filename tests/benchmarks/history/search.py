"""What a fresh server downloads for one day of two years, and for one key."""

import json
from datetime import UTC, datetime, timedelta
from itertools import cycle
from pathlib import Path

from harness import tools
from harness.events import events
from harness.minio import Minio
from harness.raw import EARLIEST
from harness.server import Tierlog

from ..brokers import create_topic, offload
from ..plan import Plan
from ..releases import Binaries, serving
from ..results import MB, Results
from .stored import stored_bytes

DAYS, FIRST_DAY = 730, datetime(2023, 1, 1, tzinfo=UTC)
# About a hundred chunks lie between two records of the rare key.
RARE_EVERY = 80_000
DOWNLOADED = "tierlog_bucket_downloaded_bytes_total"
DAY = "One day of two years: MB downloaded"
DAY_SHARE = "The same without the index, as a multiple of a day's stored bytes"
KEY = "A key that is in 1% of the chunks: % of the stored bytes downloaded"


def _write_events(path: Path, count: int) -> None:
    pool = cycle(json.loads(event.value) for event in events(20_000))
    first_ms, span_ms = int(FIRST_DAY.timestamp() * 1000), DAYS * 86_400_000
    with path.open("w") as file:
        for number, body in zip(range(count), pool, strict=False):
            user = "rare" if number % RARE_EVERY == RARE_EVERY // 2 else f"user-{number}"
            fields = {"user": user, "time": first_ms + number * span_ms // count}
            print(json.dumps(body | fields, separators=(",", ":")), file=file)


def _downloaded(server: Tierlog, records: int, *flags: object) -> float:
    server.restart()
    server.raw.offset("years", EARLIEST)
    before = server.metric(DOWNLOADED)
    if tools.output("consume", "years", *flags, "-b", server.address).count("\n") != records:
        raise RuntimeError(f"consume {flags} has not printed {records} records")
    return server.metric(DOWNLOADED) - before


def _index_bytes(server: Tierlog) -> int:
    """What a read takes of the first segment's index object."""
    assert server.bucket
    index = server.bucket.read(server.bucket.keys("topics/", ".index")[0])
    return len(index.partition(b"tierlog segment-end")[0])


def run(plan: Plan, binaries: Binaries, minio: Minio, results: Results) -> None:
    path, count = plan.scratch / "events.jsonl", plan.sized(1600) * DAYS
    _write_events(path, count)
    since, until = ((FIRST_DAY + timedelta(days)).date() for days in (70, 71))
    for column, program in binaries.items():
        with serving(plan, program, minio) as server:
            topic = create_topic(server, "years", 1, {"retention.ms": "-1"})
            tools.output("produce", "years", path, "-k", "user", "-t", "time", "-b", topic.address)
            offload(server, topic)

            day = _downloaded(server, count // DAYS, "--from", since, "--until", until)
            rare = len(range(RARE_EVERY // 2, count, RARE_EVERY))
            key, stored = _downloaded(server, rare, "--key", "rare"), stored_bytes(server, topic)
            share = (day - _index_bytes(server)) / (stored / DAYS)
            samples = {DAY: day / MB, DAY_SHARE: share, KEY: 100 * key / stored}
            results.add(column, samples)
    results.within(DAY_SHARE, 1.5)
    results.within(KEY, 5)
