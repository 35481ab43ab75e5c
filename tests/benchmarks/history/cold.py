"""One partition that is only in MinIO, read through a fresh server each time."""

from contextlib import ExitStack

from harness.minio import Minio
from harness.raw import checked
from harness.server import Tierlog
from harness.wait import wait_until

from ..brokers import create_topic, offload
from ..load import Topic, delay_proxy
from ..plan import Plan
from ..releases import Binaries, serving
from ..results import FIRST_RELEASE, Results
from ..usage import CpuMeter, bucket_requests, peak_megabytes

MEGABYTES, LINK_MEGABYTES_PER_SECOND = 2000, 125
SPEED = "Cold replay on loopback: MB/s"
LINKED = f"Cold replay through a link of {LINK_MEGABYTES_PER_SECOND} MB/s: MB/s"
PROXIED = "Cold replay through a proxy: seconds"
DELAYED = "The same with 50 ms more per request: seconds"
SEEKS = ["Cold seek by offset", "Cold seek by time"]
FIRST, CACHED = "{}: GETs", "{}, index cached: GETs"


def _replay(server: Tierlog, topic: Topic, records: int) -> dict[str, float]:
    with server:
        meter = CpuMeter(server.pid)
        read = topic.fetch(records)
        return {
            SPEED: read.megabytes_per_second,
            "The same: CPU-s/GB": read.per_gigabyte(meter.seconds()),
            "The same: peak memory, MB": peak_megabytes(server.pid),
            "seconds": read.seconds,
        }


def _settled_gets(server: Tierlog) -> float:
    """The count of GETs, once a start's own look at the bucket is over."""
    seen: list[dict[str, float]] = []

    def is_still() -> bool:
        seen.append(bucket_requests(server))
        return seen[-4:] == seen[-1:] * 4

    wait_until(is_still, "the bucket's requests to pause", interval=0.1)
    return seen[-1]["get"]


def seek(server: Tierlog, topic: Topic, offset: int) -> tuple[float, int]:
    """The GETs that it takes to fetch at `offset`, and the timestamp there."""
    before = _settled_gets(server)
    records = checked(server.raw.fetch(topic.name, offset, max_wait_ms=10_000))["records"]
    return bucket_requests(server)["get"] - before, int.from_bytes(records[27:35])


def _seeks(server: Tierlog, topic: Topic, offsets: list[int]) -> dict[str, float]:
    by_time = []
    with server:
        by_offset, times = zip(*(seek(server, topic, offset) for offset in offsets), strict=True)
    with server:
        for timestamp in times:
            before = _settled_gets(server)
            server.raw.offset(topic.name, timestamp)
            by_time.append(bucket_requests(server)["get"] - before)
    return {
        form.format(row): count
        for row, counts in zip(SEEKS, (by_offset, by_time), strict=True)
        for form, count in zip((FIRST, CACHED), counts, strict=True)
    }


def run(plan: Plan, binaries: Binaries, minio: Minio, results: Results) -> None:
    with ExitStack() as stack:
        proxied, delayed = (stack.enter_context(delay_proxy(minio.address, ms)) for ms in (0, 50))
        linked = stack.enter_context(delay_proxy(minio.address, 0, LINK_MEGABYTES_PER_SECOND))
        contenders = []
        for column, program in binaries.items():
            server = stack.enter_context(serving(plan, program, minio))
            topic = create_topic(server, "cold", 1)
            records = topic.produce_bulk(plan.sized(MEGABYTES)).records
            offload(server, topic)
            server.stop()
            assert server.bucket
            contenders.append((column, server, server.bucket, topic))

        for number in plan.rounds("cold", 3):
            for column, server, bucket, topic in contenders:
                server.bucket = bucket
                _replay(server, topic, records)  # Brings the objects into MinIO's page cache.
                samples = _replay(server, topic, records)
                del samples["seconds"]
                server.bucket = bucket.via(linked)
                samples[LINKED] = _replay(server, topic, records)[SPEED]
                for row, endpoint in ((PROXIED, proxied), (DELAYED, delayed)):
                    server.bucket = bucket.via(endpoint)
                    samples[row] = _replay(server, topic, records)["seconds"]
                # Two places in one segment.
                bases = [int(key.rpartition("/")[2][:20]) for key in bucket.keys("topics/", ".log")]
                start, end = [*bases, records][(2 * number) % len(bases) :][:2]
                offsets = [start + (end - start) * quarters // 4 for quarters in (3, 1)]
                results.add(column, samples | _seeks(server, topic, offsets))

    results.at_least(SPEED, 1, FIRST_RELEASE)
    results.at_least(LINKED, 4, FIRST_RELEASE)
    results.at_most(DELAYED, 1.2, "without", of=PROXIED)
    for row in SEEKS:
        results.within(FIRST.format(row), 2)
        results.within(CACHED.format(row), 1)
