"""One bucket has one owner, and a disk and a bucket that do not belong together are refused."""

import os
import shutil
import signal

import pytest

from harness.batches import batch
from harness.events import events
from harness.raw import checked
from harness.server import HttpError
from harness.wait import wait_until

from .logs import BUCKET_ONLY, ROUTINE_POINTS, SMALL_SEGMENTS

EVENTS = list(events(200))
LATER = list(events(40, seed=1))
RESTORE = ["--restore"]
WATCHFUL = {"bucket.poll.interval.ms": 50}
# So that only the journals stand between two owners.
UNWATCHFUL = {"bucket.poll.interval.ms": 3_600_000}


def with_history(server, settings=None):
    topic = server.raw.create_topic(settings)
    server.raw.append(topic, EVENTS)
    server.flush()
    return topic


def test_an_empty_disk_refuses_a_bucket_that_is_owned(server, new_server, bucket):
    topic = with_history(server)
    keys, intruder = bucket.keys(), new_server()
    reason = intruder.failed_start()
    assert bucket.url in reason and "--restore" in reason and "--read-only" in reason
    assert bucket.keys() == keys
    server.raw.append(topic, LATER)
    server.stop()
    intruder.args = RESTORE
    assert intruder.start().raw.read(topic) == EVENTS + LATER


def test_an_idle_owner_notices_a_take_over_and_never_touches_its_data_again(new_server, bucket):
    old = new_server().start()
    topic = with_history(old)
    old.raw.append(topic, LATER)
    disk = old.disk_contents()
    new = new_server(args=RESTORE).start()
    assert "taken over" in old.failure()
    assert old.disk_contents() == disk

    for old.args in ([], RESTORE):
        reason = old.failed_start()
        assert "taken over" in reason and str(old.data_dirs[0]) in reason
        assert old.disk_contents() == disk
    new.raw.append(topic, EVENTS)
    new.flush()
    assert new.raw.read(topic) == EVENTS + EVENTS


@pytest.mark.parametrize("history", [True, False], ids=["with history", "never uploaded"])
def test_an_upload_that_was_under_way_is_not_committed(new_server, bucket, proxy, history):
    old = new_server(UNWATCHFUL | ROUTINE_POINTS, bucket=bucket.via(proxy.endpoint)).start()
    topic = with_history(old, BUCKET_ONLY) if history else old.raw.create_topic(BUCKET_ONLY)
    old.flush()
    commit = proxy.hold("PUT", "/manifest/")
    old.raw.append(topic, EVENTS)
    wait_until(lambda: commit.hits, "a commit")
    old.wait_restorable()
    new = new_server(args=RESTORE).start()
    new.raw.append(topic, LATER)
    segments = old.segment_files(topic)
    commit.lift()
    assert "taken over" in old.failure()
    assert old.segment_files(topic) == segments
    new.stop()
    assert new_server(args=RESTORE).start().raw.read(topic) == EVENTS * (history + 1) + LATER


def test_an_export_that_was_about_to_begin_is_fenced(new_server, bucket, proxy):
    old = new_server(UNWATCHFUL, bucket=bucket.via(proxy.endpoint)).start()
    topic = with_history(old)
    claim = proxy.hold("PUT", "^export/")
    checked(old.raw.alter(topic, {"export.enable": "true"}))
    wait_until(lambda: claim.hits, "the export to begin")
    new = new_server(args=RESTORE).start()
    claim.lift()
    assert "taken over" in old.failure()
    assert [each.status for each in proxy.requests("PUT", "^export/")].count(200) == 0
    assert new.post(f"/v1/topics/{topic}/export")["rows"] == len(EVENTS)


@pytest.mark.parametrize("action", ["flush", "stop", "create a topic"])
def test_a_former_owner_reports_no_success_and_changes_no_metadata(new_server, bucket, action):
    old = new_server(UNWATCHFUL).start()
    with_history(old)
    new_server(args=RESTORE).start()
    entries = bucket.keys("meta/")
    if action == "stop":
        os.kill(old.pid, signal.SIGTERM)
    elif action == "flush":
        with pytest.raises((HttpError, OSError)):
            old.flush()
    else:
        topics = [{"name": "late", "num_partitions": 1, "replication_factor": 1}]
        old.raw.send("CreateTopics", 7, topics=topics)
    assert "taken over" in old.failure()
    assert bucket.keys("meta/") == entries


def test_an_owner_that_was_cut_off_gives_up_when_the_bucket_is_back(new_server, bucket, proxy):
    old = new_server(WATCHFUL, bucket=bucket.via(proxy.endpoint)).start()
    topic = with_history(old)
    proxy.stop()
    new = new_server(args=RESTORE).start()
    old.restart(kill=True)
    old.raw.append(topic, LATER)
    proxy.start()
    assert "taken over" in old.failure()
    assert new.raw.read(topic) == EVENTS


@pytest.mark.parametrize("learnt", ["running", "at a start"])
def test_a_former_owner_stays_out_until_the_bucket_shows_otherwise(
    proxied, new_server, bucket, proxy, learnt
):
    old = proxied(WATCHFUL)
    topic = with_history(old)
    if learnt == "at a start":
        old.kill()
    rightful = set(bucket.keys())
    new_server(args=RESTORE).start().kill()
    assert "taken over" in (old.failure() if learnt == "running" else old.failed_start())
    proxy.stop()
    reason = old.failed_start()
    assert "taken over" in reason and "until the bucket shows otherwise" in reason

    for key in set(bucket.keys()) - rightful:
        bucket.delete(key)
    proxy.start()
    old.start()
    proxy.stop()
    old.restart(kill=True)
    old.raw.append(topic, LATER)
    assert old.raw.read(topic) == EVENTS + LATER


def test_the_nodes_of_a_former_cluster_stay_out_without_the_bucket(
    new_cluster, new_server, bucket, proxy
):
    cluster = new_cluster(WATCHFUL, bucket=bucket.via(proxy.endpoint)).start().wait_whole()
    cluster[1].flush()
    new_server(args=RESTORE).start()
    assert all("taken over" in node.failure() for node in cluster.nodes.values())
    proxy.stop()
    assert all("taken over" in node.failed_start() for node in cluster.nodes.values())


@pytest.mark.parametrize("copied", ["stopped", "running"])
def test_an_older_copy_of_the_disk_is_refused_and_does_no_harm(server, new_server, copied):
    topic = with_history(server, SMALL_SEGMENTS)
    if copied == "stopped":
        server.stop()
    copy = new_server()
    shutil.copytree(server.data_dirs[0], copy.data_dirs[0])
    if copied == "stopped":
        server.start()
    server.raw.append(topic, LATER)
    server.flush()
    server.kill()

    disk = copy.disk_contents()
    for copy.args in ([], RESTORE):
        reason = copy.failed_start()
        assert f"{copy.data_dirs[0]} is an older copy" in reason
    assert copy.disk_contents() == disk
    assert server.start().raw.read(topic) == EVENTS + LATER


@pytest.mark.parametrize("mishap", ["emptied", "swapped", "rolled back"])
def test_a_bucket_that_is_suddenly_not_the_same_is_refused(new_server, minio, bucket, mishap):
    server = new_server(WATCHFUL).start()
    server.flush()
    earlier = bucket.contents()
    topic = with_history(server)
    server.restart()
    server.raw.append(topic, LATER)
    server.flush()
    rightful = bucket.contents()
    replacement, expected = {}, "is empty"
    if mishap == "swapped":
        stranger = new_server(bucket=minio.bucket()).start()
        # The same number of entries, so that only their contents tell.
        while len(stranger.bucket.keys("meta/")) < len(bucket.keys("meta/")):
            stranger.raw.create_topic()
            stranger.flush()
        replacement, expected = stranger.bucket.contents(), "another tierlog service"
    elif mishap == "rolled back":
        replacement, expected = earlier, f"{bucket.url} is an older copy"

    def fill(objects):
        for key, data in objects.items():
            bucket.write(key, data)
        for key in set(bucket.keys()) - set(objects):
            bucket.delete(key)

    os.kill(server.pid, signal.SIGSTOP)
    fill(replacement)
    os.kill(server.pid, signal.SIGCONT)
    for reason in (server.failure(), server.failed_start()):
        assert expected in reason and bucket.url in reason
    assert bucket.contents() == replacement
    fill(rightful)
    assert server.start().raw.read(topic) == EVENTS + LATER


def test_an_idle_owner_only_asks_after_two_objects(proxied, proxy):
    server = proxied(WATCHFUL)
    with_history(server)
    server.flush()
    proxy.forget_requests()
    wait_until(lambda: len(proxy.requests()) >= 10, "five polls")
    assert {each.method for each in proxy.requests()} == {"HEAD"}
    assert len({each.keys[0] for each in proxy.requests()}) == 2


def test_a_folder_bucket_moves_to_s3_by_copying(new_server, bucket):
    server = new_server(bucket=None).start()
    folder = server.directory / "tierlog-bucket"

    def copy():
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            bucket.write(str(path.relative_to(folder)), path.read_bytes())

    topic = with_history(server, BUCKET_ONLY | {"export.enable": "true"})
    server.post(f"/v1/topics/{topic}/export")
    server.bucket = bucket
    server.kill()
    assert "copy it here first" in server.failed_start()
    server.bucket = None
    server.start()
    copy()
    server.raw.append(topic, LATER)
    server.stop()
    server.bucket = bucket
    assert "incomplete copy" in server.failed_start()

    copy()
    server.start()
    checked(server.raw.produce(topic, batch(LATER)))
    assert server.raw.read(topic) == EVENTS + LATER + LATER
    assert server.post(f"/v1/topics/{topic}/export")["rows"] == 280
    server.stop()
    server.bucket = None
    assert f"{folder} is an older copy" in server.failed_start()
    shutil.rmtree(folder)
    assert new_server(args=RESTORE).start().raw.read(topic) == EVENTS + LATER + LATER


def test_a_bucket_put_back_to_a_backup_costs_no_local_segment(server, bucket):
    topic = with_history(server)
    backup = set(bucket.keys("topics/"))
    server.raw.append(topic, LATER)
    server.stop()
    lost = {key: bucket.read(key) for key in set(bucket.keys("topics/")) - backup}
    for key in lost:
        bucket.delete(key)
    segments = server.start().segment_files(topic)
    checked(server.raw.alter(topic, {"local.retention.ms": 0}))
    wait_until(lambda: "the bucket lacks them" in str(server.partition(topic)["error"]), "an error")
    assert server.segment_files(topic) == segments

    server.kill()
    (server.partition_dir(topic) / "tier.state").unlink()
    server.start().offload(topic)
    assert server.raw.read(topic) == EVENTS + LATER


def test_a_running_owner_mends_its_damaged_metadata(new_server, bucket):
    server = new_server(WATCHFUL).start()
    topic = with_history(server)
    head = bucket.keys("meta/")[-1]
    bucket.write(head, bucket.read(head)[:-9])
    wait_until(lambda: bucket.keys("meta/")[-1] != head, "a new entry")
    server.restart(kill=True)
    assert server.raw.read(topic) == EVENTS
