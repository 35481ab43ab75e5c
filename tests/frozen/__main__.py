"""Has the binary write every stored format, and keeps the result as a new sample."""

import io
import json
import re
import sys
import tarfile
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness import ROOT, groups
from harness.access import Acl, Kind, Operation, create_acls, quota, set_password
from harness.batches import CODECS, batch
from harness.events import START_MS, Event
from harness.minio import Bucket, Minio
from harness.proxy import FaultProxy
from harness.raw import BROKER, RawClient, checked
from harness.registry import Registry, avro
from harness.server import Tierlog
from harness.transactions import Producer
from harness.wait import wait_until

from . import ADMIN, DIRECTORY, FENCE, TIMELESS, access, cluster, contents, replay

# A manifest's root holds 128 entries and 256 retired objects. Each batch here is a segment.
PAGED_SEGMENTS, TRIMMED_SEGMENTS = 140, 300
ONE_BATCH_EACH = {"segment.bytes": 1024, "local.retention.bytes": 0}
JOURNAL_ENTRY = re.compile(r"(.*)/\d{20}")


def small(count: int, first: int = 0, padding: int = 0) -> list[Event]:
    numbers = range(first, first + count)
    return [Event(b"k%d" % (n % 5), b"%d" % n + b"." * padding, START_MS + n) for n in numbers]


def write_topics(server: Tierlog) -> None:
    raw = server.raw
    raw.create_topic(ONE_BATCH_EACH, name="paged")
    raw.append("paged", small(PAGED_SEGMENTS, padding=500), per_batch=1)
    server.flush()
    raw.create_topic(ONE_BATCH_EACH, name="trimmed")
    checked(raw.alter("", {"bucket.undelete.ms": 0}, kind=BROKER))
    # In steps that never fill the root, so that segments are retired one by one, not as pages.
    for done in range(0, TRIMMED_SEGMENTS, 100):
        raw.append("trimmed", small(100, done, padding=500), per_batch=1)
        server.flush()
        checked(raw.delete_records("trimmed", done + 98))
        wait_until(lambda: server.partition("trimmed")["tiered_segments"] == 2, "the retirement")
    checked(raw.alter("", {"bucket.undelete.ms": 2**62}, kind=BROKER))
    checked(raw.delete_records("trimmed", TRIMMED_SEGMENTS - 1))

    raw.create_topic({"cleanup.policy": "compact", "delete.retention.ms": 2**62}, name="table")
    tombstone = Event(b"k0", None, START_MS + 20)  # type: ignore[arg-type]
    raw.append("table", [*small(20), tombstone], per_batch=4)
    server.post("/v1/topics/table/compact")
    raw.create_topic({"export.enable": "true"}, name="exported")
    for number, codec in enumerate(CODECS):
        checked(raw.produce("exported", batch(small(3, 3 * number), codec)))
    server.post("/v1/topics/exported/export")
    checked(
        raw.alter("exported", {"export.value.format": "json", "export.value.columns": "n long"})
    )
    raw.append("exported", [Event(b"typed", b'{"n": 1}', START_MS), *small(1, 50)])
    server.post("/v1/topics/exported/export")
    # Enough for a packed summary and a snapshot.
    raw.create_topic(name="crowded")
    for producer in [raw.new_producer_id() for _ in range(256)]:
        checked(raw.produce("crowded", batch(small(1), producer_id=producer, epoch=0, sequence=0)))
    raw.append(raw.create_topic(name="deleted"), small(1))
    checked(raw.commit("plain", "deleted", 1))
    server.flush()
    raw.delete_topic("deleted")


def write_transactions(server: Tierlog) -> None:
    raw = server.raw
    raw.create_topic({"index.interval.bytes": 1}, name="ledger")
    first, second = Producer(raw, "first").init(), Producer(raw, "second", v2=True).init()
    first.write("ledger", small(2))
    second.write("ledger", small(2, 2))
    checked(second.send_offset("plain", "ledger", 3))
    first.abort()
    second.commit()
    checked(raw.commit("plain", "paged", 7))


def form_groups(raw: RawClient) -> None:
    join = {
        "group_id": "classic",
        "session_timeout_ms": 600_000,
        "rebalance_timeout_ms": 600_000,
        "protocol_type": "consumer",
        "protocols": [{"name": "range", "metadata": groups.subscription(["paged"])}],
    }
    joined = checked(raw.settled("JoinGroup", 3, **join))
    member, generation = joined["member_id"], joined["generation_id"]
    own = {"member_id": member, "assignment": groups.assignment({"paged": [0]})}
    sync = {"group_id": "classic", "generation_id": generation, "member_id": member}
    checked(raw.call("SyncGroup", 3, assignments=[own], **sync))
    sender = {"member_id": member, "generation_id_or_member_epoch": generation}
    checked(raw.commit("classic", "paged", 11, **sender))

    beat = {
        "group_id": "modern",
        "member_id": "member",
        "member_epoch": 0,
        "rebalance_timeout_ms": 600_000,
        "subscribed_topic_names": ["table"],
        "topic_partitions": [],
    }
    epoch = checked(raw.settled("ConsumerGroupHeartbeat", 1, **beat))["member_epoch"]
    sender = {"member_id": "member", "generation_id_or_member_epoch": epoch}
    checked(raw.commit("modern", "table", 13, **sender))


def write_access(server: Tierlog) -> dict[str, Any]:
    """ACLs need authentication, so it restarts the server twice."""
    server.stop()
    server.admin = ADMIN
    create_acls(server.start().raw, [Acl("ann", Operation.READ, Kind.TOPIC, "table")])
    set_password(server.raw, "ann", "first")
    server.raw.call("AlterClientQuotas", 1, entries=[quota({"user": None}, producer_byte_rate=1e9)])
    stored = access(server.raw)
    server.stop()
    server.admin = None
    # So that the last run's log holds such a command.
    set_password(server.start().raw, "ann", "second")
    return stored


def begin_export(server: Tierlog, proxy: FaultProxy) -> None:
    """Leaves an intent whose file never arrives."""

    def export() -> None:
        with suppress(Exception):
            server.post("/v1/topics/exported/export")

    proxy.forget_requests()
    proxy.hang("PUT", r"\.parquet$")
    threading.Thread(target=export, daemon=True).start()
    wait_until(lambda: proxy.requests("PUT", r"\.parquet$"), "the export to begin")


def write_everything(server: Tierlog, proxy: FaultProxy) -> dict[str, Any]:
    """Ends in a kill, with more on disk than in the bucket. Returns what each of the two holds."""
    write_topics(server)
    server.restart()
    write_transactions(server)
    form_groups(server.raw)
    Registry(server).register("exported-value", avro(n="long"))
    schemas = Registry(server).get("/schemas")
    replayed = replay(server)["records"]
    stored_access = write_access(server)
    raw = server.raw
    raw.append("exported", [Event(b"late", b'{"n": %d}' % n, START_MS) for n in (2, 3)])
    server.flush()
    # Only a tail has this one.
    raw.append("ledger", small(1, 4))
    raw.append(raw.create_topic({"flush.policy": "bucket"}, name="urgent"), small(1))
    in_bucket = contents(server)
    begin_export(server, proxy)

    raw.append("table", small(2, 21))
    checked(raw.commit("plain", "paged", 9))
    retried = batch(small(1, 500), producer_id=raw.new_producer_id(), epoch=0, sequence=0)
    checked(raw.produce("paged", retried))
    raw.create_topic(name="open")
    unfinished = Producer(raw, "unfinished", timeout_ms=600_000).init()
    unfinished.write("open", small(2))
    checked(unfinished.send_offset("plain", "open", 1))
    expected = {
        "on_disk": contents(server),
        "in_bucket": in_bucket,
        "access": stored_access,
        "recoverable": ["deleted", "trimmed"],
        "schemas": schemas,
        "replayed": replayed,
        "exported_rows": len(raw.read("exported")),
        "last_idempotent_batch": retried.hex(),
        "unfinished_producer_id": unfinished.id,
    }
    server.kill()
    server.segment_files("open")[0].write_bytes(b"")  # For the write-ahead log to bring back.
    return expected


def collect(server: Tierlog, bucket: Bucket) -> dict[str, bytes]:
    """Of each journal only the last two entries, as after their collection."""
    keys, journals = list[str](), dict[str, list[str]]()
    for key in sorted(bucket.sizes()):
        entry = JOURNAL_ENTRY.fullmatch(key)
        (journals.setdefault(entry[1], []) if entry else keys).append(key)
    keys += [key for entries in journals.values() for key in entries[-2:]]
    on_disk = (path for path in server.data_dirs[0].rglob("*") if path.is_file())
    return {f"tierlog-bucket/{key}": bucket.read(key) for key in keys} | {
        str(path.relative_to(server.directory)): path.read_bytes() for path in on_disk
    }


def supersede(server: Tierlog, bucket: Bucket) -> dict[str, bytes]:
    """The marker that the disk gets once its bucket has been taken over."""
    marker = server.data_dirs[0] / Path(FENCE).name
    # The marker names the directory as it is given, and must name none of this machine.
    server.data_dirs = [Path("/proc/self/cwd", server.data_dirs[0].name)]
    with Tierlog(server.directory.with_name("heir"), bucket, TIMELESS, args=["--restore"]):
        server.failed_start()
    return {FENCE: marker.read_bytes()}


def pack(archive_path: Path, files: dict[str, bytes]) -> None:
    archive_path.parent.mkdir(exist_ok=True)
    with tarfile.open(archive_path, "w:xz") as archive:
        for path, data in sorted(files.items()):
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    print(f"Wrote {archive_path.relative_to(ROOT)} with {len(files)} files.")


def main(name: str) -> None:
    archive_path = DIRECTORY / f"{name}.tar.xz"
    if archive_path.exists():
        sys.exit(f"error: the sample {name} exists, and samples never change; choose another name")
    with (
        tempfile.TemporaryDirectory() as scratch,
        Minio(Path(scratch, "minio")) as minio,
        FaultProxy(minio.endpoint) as proxy,
    ):
        # The metadata records the bucket's URL, which for a folder would be a path on this machine.
        bucket = minio.bucket("frozen")
        settings = TIMELESS | {"remote.log.manager.task.interval.ms": 50}
        with Tierlog(Path(scratch, "server"), bucket.via(proxy.endpoint), settings) as server:
            expected = write_everything(server, proxy)
            files = collect(server, bucket)
            files |= supersede(server, bucket)
        of_cluster = cluster.write(Path(scratch, "cluster"), minio.bucket("frozen-cluster"))
        if leaks := [
            path for path, data in (files | of_cluster).items() if scratch.encode() in data
        ]:
            sys.exit(f"error: these files name a local path: {leaks}")

    (DIRECTORY / f"{name}.json").write_text(json.dumps(expected, indent=1) + "\n")
    pack(archive_path, files)
    pack(DIRECTORY / "clusters" / archive_path.name, of_cluster)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not re.fullmatch(r"\w[\w.-]*", sys.argv[1]):
        sys.exit("usage: tests/freeze NAME")
    main(sys.argv[1])
