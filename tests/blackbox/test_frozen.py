"""This build reads what earlier ones wrote. The samples are in tests/frozen."""

import json
import re
import shutil

import pytest

import frozen
from frozen.cluster import COMMITTED, EVENTS, GROUP, TOPIC, salvage
from harness import ROOT, tools
from harness.raw import checked
from harness.registry import Registry
from harness.security import Login
from harness.transactions import Producer
from harness.wait import wait_until

from .test_cli import Cli

DOCUMENT = re.compile(r'const KIND: &\S+ str = "([a-z-]+)";\s+const VERSION: u32 = (\d+);')


@pytest.fixture(params=frozen.names())
def name(request):
    return request.param


@pytest.fixture
def expected(name):
    return json.loads((frozen.DIRECTORY / f"{name}.json").read_text())


@pytest.fixture
def thawed(name, new_server):
    """A server, not yet started, whose disk and folder bucket are the sample."""
    server = new_server(frozen.TIMELESS | {"bucket.delete.delay.ms": 0}, bucket=None)
    thaw(name, server.directory)
    return server


def thaw(name, directory):
    for path, data in frozen.files(name).items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(data)


def test_every_kind_of_document_has_a_sample():
    crates = ["hot", "tier", "compactor", "server"]
    sources = (path for crate in crates for path in (ROOT / crate).rglob("*.rs"))
    defined = {
        (kind, int(version))
        for path in sources
        if "tests" not in (path.stem, path.parent.name)
        for kind, version in DOCUMENT.findall(path.read_text().partition("mod tests {")[0])
    }
    names = [*frozen.names(), *frozen.cluster_names(), "exports/0.1.0"]
    samples = (data for name in names for data in frozen.files(name).values())
    # Some lie inside records, so a heading need not start a line.
    headings = (it for data in samples for it in re.findall(rb"tierlog ([a-z-]+) (\d+) ", data))
    sampled = {(kind.decode(), int(version)) for kind, version in headings}
    assert {("manifest", 1), ("export-progress", 1)} <= sampled and len(defined) > 10
    assert defined <= sampled, "have tests/frozen write the new format, and run tests/freeze NAME"


def assert_the_export_is_completed(server, expected):
    assert server.post("/v1/topics/exported/export")["rows"] == expected["exported_rows"]


def test_a_sample_is_served(thawed, expected):
    raw = thawed.start().raw
    assert frozen.contents(thawed) == expected["on_disk"]
    assert Registry(thawed).get("/schemas") == expected.get("schemas", [])
    # A file that is not understood may be rebuilt from others, which only the log would show.
    assert not re.search("(WARN|ERROR)(?!.*authentication is off)", thawed.logs())

    retried = checked(raw.produce("paged", bytes.fromhex(expected["last_idempotent_batch"])))
    assert retried["base_offset"] == expected["on_disk"]["topics"]["paged"]["offsets"][1] - 1
    assert Producer(raw, "unfinished").init().id == expected["unfinished_producer_id"]
    assert raw.stable_offset("open") > 2 and raw.read_committed("open") == []
    assert_the_export_is_completed(thawed, expected)
    if "replayed" in expected:
        # Two records came after the sample's replay.
        again = frozen.replay(thawed)
        assert (again["records"], again["total_records"]) == (2, expected["replayed"] + 2)

    def is_tidy():
        report = tools.verify(thawed)
        retired = sum(partition.get("retired_objects", 0) for partition in report["partitions"])
        return not report["findings"] and not retired

    wait_until(is_tidy, "the deletion of what the sample had retired", timeout=60, interval=0.5)


def test_a_sample_is_restored(thawed, expected):
    shutil.rmtree(thawed.data_dirs[0])
    thawed.args = ["--restore"]
    assert frozen.contents(thawed.start()) == expected["in_bucket"]
    assert Registry(thawed).get("/schemas") == expected.get("schemas", [])
    assert_the_export_is_completed(thawed, expected)


def test_what_a_sample_has_deleted_is_brought_back(thawed, expected):
    listed = [topic["name"] for topic in thawed.start().get("/v1/deleted")["topics"]]
    assert listed == expected.get("recoverable", [])[:1]
    for topic in expected.get("recoverable", []):
        assert thawed.post(f"/v1/topics/{topic}/undelete")["amount"]["offsets"] == 1
    assert (("deleted", 0) in thawed.raw.committed_offsets("plain")) == bool(listed)


@pytest.mark.parametrize("name", [it for it in frozen.names() if frozen.FENCE in frozen.files(it)])
def test_a_samples_superseded_disk_needs_its_bucket(thawed, proxy):
    shutil.copy(thawed.directory / frozen.FENCE, thawed.data_dirs[0])
    thawed.args = ["--bucket", "s3://frozen", "--s3-endpoint", proxy.endpoint]
    proxy.stop()
    assert "taken over" in thawed.failed_start()


def test_a_samples_users_acls_and_quotas_hold(thawed, expected):
    thawed.admin = frozen.ADMIN
    stored = frozen.access(thawed.start().raw)
    if "access" not in expected:
        assert (stored["acls"], list(stored["users"]), stored["quotas"]) == ([], ["admin"], [])
        return
    assert stored == expected["access"]
    with thawed.connect(Login("ann", "second")) as ann:
        assert ann.read_batches("table") and ann.fetch("paged", 0)["error_code"]


def test_a_sample_is_verified_and_dumped(thawed, name):
    assert tools.findings(thawed, "--deep") == []
    files = {path: data for path, data in frozen.files(name).items() if data}
    own = (path for path in files if not re.search(r"/export/[^/]+/(data|merged|metadata)/", path))
    items = tools.dump(*(thawed.directory / path for path in own))
    dumped = {(item["kind"], item["version"]) for item in items if item["type"] == "document"}
    assert dumped == {kind for data in files.values() for kind in frozen.document_kinds(data)}
    suffixes = {item["file"].rpartition(".")[2] for item in items if item["type"] != "document"}
    assert suffixes - {"0", "1"} == {"log", "index", "timeindex", "txnindex", "metadata"}
    assert bool(suffixes & {"0", "1"}) == (("wal", 1) in dumped)


@pytest.mark.parametrize("sample", frozen.cluster_names())
def test_a_clusters_sample_is_served(sample, new_cluster):
    cluster = new_cluster(frozen.TIMELESS, bucket=None)
    thaw(sample, cluster.directory)
    assert cluster.start().wait_whole().raw.read(TOPIC) == EVENTS
    assert cluster.raw.committed_offsets(GROUP) == {(TOPIC, 0): COMMITTED}


@pytest.mark.parametrize(
    "sample", [it for it in frozen.cluster_names() if "heir/" in "".join(frozen.files(it))]
)
def test_a_samples_salvage_goes_on_with_another_disk(sample, new_server, tmp_path):
    thaw(sample, tmp_path / "sample")
    heir = new_server(frozen.TIMELESS, bucket=None, args=["--restore"])
    shutil.copytree(tmp_path / "sample/heir", heir.directory, dirs_exist_ok=True)
    salvage(tmp_path / "sample", 2, heir.start())
    assert heir.raw.read(f"{TOPIC}.salvaged") == EVENTS[20:]


def wait_compressed(server, topics):
    def is_compressed():
        statuses = (it for topic in topics for it in server.partitions(topic))
        return not any(it["uncompressed_segments"] for it in statuses)

    wait_until(is_compressed, "the compression", timeout=90, interval=0.2)


def test_a_sample_ends_up_compressed_and_is_restored(thawed, expected):
    assert_the_export_is_completed(thawed.start(), expected)
    wait_compressed(thawed, frozen.TOPICS)
    for topic in frozen.TOPICS:
        thawed.offload(topic)
    thawed.lose_disk()
    assert tools.verify(thawed, "--deep")["ok"]
    thawed.args = ["--restore"]
    for topic, restored in frozen.contents(thawed.start())["topics"].items():
        # The eviction has changed its settings.
        assert restored | {"settings": {}} == expected["on_disk"]["topics"][topic] | {
            "settings": {}
        }


@pytest.mark.parametrize("sample", frozen.cluster_names())
def test_a_clusters_sample_ends_up_compressed_and_is_restored(sample, new_cluster):
    cluster = new_cluster(frozen.TIMELESS, bucket=None)
    thaw(sample, cluster.directory)
    wait_compressed(cluster.start().wait_whole()[1], [TOPIC])
    cluster[1].flush()
    for node in cluster.nodes.values():
        node.lose_disk()
        node.args = [*node.args, "--restore"]
    assert cluster.start().wait_whole().raw.read(TOPIC) == EVENTS


def test_the_first_releases_plain_export_is_carried_on(new_server):
    server = new_server(frozen.TIMELESS, bucket=None, args=["--restore"])
    thaw("exports/0.1.0", server.directory)
    server.start().raw.append("plain", EVENTS[:2])
    assert server.post("/v1/topics/plain/export")["rows"] == 3002
    # Its chunks know neither their keys nor their earliest times.
    assert Cli(server.address).values("plain", "--key", "k7") == [b"7" * 100]
    wait_compressed(server, ["plain"])
    assert Cli(server.address).values("plain", "--key", "k7") == [b"7" * 100]
