"""A status, a metric or an exit code claims only what is known, and shows the rest as unknown."""

import math
import os
import signal

import pytest

from harness.batches import batch
from harness.disks import PretendDisk
from harness.events import events
from harness.proxy import store_error
from harness.server import NOT_UPLOADED, HttpError
from harness.transactions import Producer
from harness.wait import wait_until

from .logs import UNTIERED
from .test_cli import Cli

EVENTS = list(events(10))
EXPORTED = {"export.enable": "true"}


def listed(server, topic):
    (row,) = (row for row in server.get("/v1/topics")["topics"] if row["name"] == topic)
    return row


def test_a_file_that_turns_tiering_off_is_warned_of_and_fails_a_flush(new_server, tmp_path):
    (file := tmp_path / "server.properties").write_text("remote.log.storage.system.enable=false\n")
    server = new_server(args=["--config", str(file)]).start()
    assert "WARN remote.log.storage.system.enable=false keeps topics out" in server.logs()
    wait_until(lambda: "NOT uploaded" in server.banner(), "the banner")
    cli, topic = Cli(server.address), server.raw.create_topic()
    server.raw.append(topic, EVENTS)

    assert f"lacks the records of 1 untiered topic ({topic})" in cli.error("flush")
    assert "stays on disk" in cli.error("flush", topic)
    assert server.metric("tierlog_untiered_bytes") == len(batch(EVENTS))
    status = cli("status").decode()
    assert "nothing of the tiered topics" in status and f"on disk only, in {topic}" in status
    server.stop()
    assert "the settings leave records out of the bucket" in server.logs()


def test_a_flush_uploads_the_rest_and_names_an_untiered_topic_that_has_records(server):
    cli = Cli(server.address)
    tiered, untiered = server.raw.create_topic(), server.raw.create_topic(UNTIERED)
    assert cli("flush").startswith(b"Everything is in the bucket")
    for topic in (tiered, untiered):
        server.raw.append(topic, EVENTS)

    assert "--skip-untiered" in cli.error("flush")
    assert server.partition(tiered)["tiered_end_offset"] == len(EVENTS)
    assert b"Everything" not in cli("flush", "--skip-untiered")
    assert cli.json("flush", "--skip-untiered")["skipped_topics"] == [untiered]
    cli("topic", "alter", untiered, "--config", "remote.storage.enable=true")
    assert cli("flush").startswith(b"Everything is in the bucket")


def test_a_deleted_topic_whose_records_are_on_disk_only_is_named(server):
    cli = Cli(server.address)
    filled, empty = server.raw.create_topic(UNTIERED), server.raw.create_topic(UNTIERED)
    server.raw.append(filled, EVENTS)
    for topic in (filled, empty):
        server.raw.delete_topic(topic)
    for command in ("flush", "status"):
        text = cli(command).decode()
        assert (
            f"1 deleted topic ({filled}) may be on disk only" in text and "Everything" not in text
        )
        assert cli.json(command)["deleted_disk_only_topics"] == [filled]


def test_an_open_transaction_that_no_point_has_fails_a_flush_and_a_stop(proxied, proxy):
    server = proxied()
    topic = server.raw.create_topic()
    proxy.fail("PUT", "tails/")
    Producer(server.raw, "unfinished").init().write(topic, EVENTS)
    assert "tails/" in Cli(server.address).error("flush", topic)
    server.stop(uploads=False)
    assert "tails/" in server.logs().splitlines()[-1]


def test_a_stop_succeeds_only_once_the_bucket_has_everything(proxied, proxy):
    server = proxied({"shutdown.flush.timeout.ms": 2000})
    topic = server.raw.create_topic()
    server.raw.append(topic, EVENTS)
    outage = proxy.fail()
    server.stop(uploads=False)
    assert server.logs().splitlines()[-1].startswith("error: the bucket may lack records")

    outage.lift()
    server.settings["shutdown.flush.timeout.ms"] = 60_000
    server.start().stop()
    server.lose_disk()
    server.args.append("--restore")
    assert server.start().raw.read(topic) == EVENTS


def test_a_stop_that_is_cut_short_does_not_succeed(proxied, proxy):
    server = proxied()
    server.raw.append(server.raw.create_topic(), EVENTS)
    upload = proxy.hold("PUT", r"\.log$")
    os.kill(server.pid, signal.SIGTERM)
    wait_until(lambda: upload.hits, "the last upload")
    server.stop(uploads=False)
    assert "second signal" in server.logs()


def test_a_node_that_is_stopped_while_it_waits_for_the_others_does_not_succeed(new_cluster):
    cluster = new_cluster().start().wait_whole()
    cluster.raw.append(cluster.create_topic("t", [[1]]), EVENTS)
    cluster.kill()
    process = cluster[1].spawn()
    wait_until(lambda: "waiting" in cluster[1].logs(), "the wait for a majority")
    process.terminate()
    assert process.wait(60) == NOT_UPLOADED


def test_a_partition_that_cannot_be_opened_is_not_counted_as_uploaded(new_server):
    server = new_server(data_dirs=2).start()
    topic = server.raw.create_topic(partitions=2)
    for partition in range(2):
        server.raw.append(topic, EVENTS, partition)
    Producer(server.raw, "idle").init()
    server.kill()
    server.data_dirs.pop()
    cli = Cli(server.start().address)

    assert "--data-dir" in cli.error("flush")
    status = cli.json("status")
    assert status["pending_upload_bytes"] is None
    assert status["unknown_partitions"] == status["offline_partitions"] > 0
    assert b"Not yet uploaded  UNKNOWN" in cli("status")
    for name in ("pending_upload_bytes", "oldest_unuploaded_record_age_seconds", "end_offsets"):
        assert math.isnan(server.metric(f"tierlog_{name}")), name
    assert math.isnan(server.metric("tierlog_open_transactions"))
    row = listed(server, topic)
    assert (row["offsets"], row["pending_upload_bytes"]) == (None, None)
    server.stop(uploads=False)


def test_a_server_whose_every_disk_has_failed_is_not_ready(new_server):
    server = new_server()
    disk = PretendDisk(server)
    topic = server.start().raw.create_topic()
    disk.fail_syncs()
    assert server.raw.produce(topic, batch(EVENTS))["error_code"]
    with pytest.raises(HttpError, match="503.*offline"):
        server.get("/ready")
    assert Cli(server.address).error("flush")


def test_a_read_replica_does_not_say_that_the_owner_has_uploaded_everything(server, new_server):
    topic = server.raw.create_topic()
    server.raw.append(topic, EVENTS)
    server.flush()
    server.raw.append(topic, EVENTS)
    row = listed(new_server(args=["--read-only"]).start(), topic)
    assert (row["offsets"], row["pending_upload_bytes"]) == (len(EVENTS), None)


def test_an_idle_server_notices_a_bucket_that_hangs(proxied, proxy):
    server = proxied()
    server.flush()
    outage = proxy.hang()
    wait_until(lambda: server.metric("tierlog_bucket_up") == 0, "the bucket to be down", timeout=25)
    outage.lift()
    wait_until(lambda: server.metric("tierlog_bucket_up") == 1, "the bucket to be up")


@pytest.mark.parametrize(
    ("code", "told"), [("AccessDenied", "denied access"), ("RequestTimeTooSkewed", "clock differs")]
)
def test_a_bucket_that_refuses_is_not_said_to_be_silent(proxied, proxy, code, told):
    server = proxied()
    cli, topic = Cli(server.address), server.raw.create_topic()
    server.raw.append(topic, EVENTS)
    refusal = proxy.answer(store_error(403, code))
    cli.error("flush")
    (line,) = (line for line in cli("status").decode().splitlines() if line.startswith("Bucket"))
    assert "FAILING" in line and told in line
    refusal.lift()
    cli("flush")
    assert cli.json("status")["bucket_failure"] is None


def test_the_failing_export_of_a_deleted_topic_is_shown_under_its_name(proxied, proxy):
    server = proxied()
    cli, topic = Cli(server.address), server.raw.create_topic(EXPORTED)
    server.raw.append(topic, EVENTS)
    proxy.fail("PUT", r"\.parquet$")
    server.raw.delete_topic(topic)
    wait_until(lambda: f"cannot export the deleted topic {topic};" in server.logs(), "a failure")
    assert f"Export failing    {topic} (deleted): " in cli("status").decode()
    for command in ("export", "status"), ("topic", "list", "--deleted"):
        done = cli.run(*command)
        assert done.returncode == 0 and b"No topic is exported" not in done.stdout
        assert f"the export of the deleted topic {topic} is failing" in done.stderr.decode()


def test_the_log_does_not_blame_an_export_that_is_off(proxied, proxy):
    server = proxied()
    proxy.fail(key="export")
    topic = server.raw.create_topic({"export.enable": "false"})
    server.raw.delete_topic(topic)
    looking = f"cannot look for an earlier export of the deleted topic {topic};"
    wait_until(lambda: looking in server.logs(), "a failure")
    assert "cannot export" not in server.logs()


def test_a_failing_export_shows_beyond_its_own_status(proxied, proxy):
    server = proxied()
    cli, topic = Cli(server.address), server.raw.create_topic(EXPORTED)
    server.raw.append(topic, EVENTS)
    outage = proxy.fail("PUT", r"\.parquet$")
    cli.error("export", "run", topic)
    assert listed(server, topic)["export_error"]
    assert f"Export failing    {topic}: " in cli("status").decode()
    assert b"the export is failing" in cli.run("topic", "describe", topic).stderr
    outage.lift()
    cli("export", "run", topic)
    assert listed(server, topic)["export_error"] is None
    assert cli.json("status")["failing_exports"] == []


def test_totals_and_lags_are_unknown_while_a_partitions_node_is_dead(new_cluster):
    cluster = new_cluster().start().wait_whole()
    topic, node = cluster.create_topic("t", [[1], [3]], EXPORTED), cluster[1]
    for partition in range(2):
        cluster.raw.append(topic, EVENTS, partition)
        cluster.raw.commit("g", topic, 4, partition)
    cli = Cli(node.address)

    def lag_metric():
        name = 'tierlog_group_lag_records{group="g",topic="t",partition="1"}'
        return [samples[name] for it in cluster.running() if name in (samples := it.metrics())]

    assert node.get("/v1/group?name=g")["lag"] == 12 and lag_metric() == [6]
    assert listed(node, topic)["offsets"] == 20
    assert node.get("/v1/topics/t/export")["lag_records"] == 20

    cluster.raw.append(trimmed := cluster.create_topic("trimmed", [[1], [3]]), EVENTS)
    cluster.raw.delete_records(trimmed, 3)
    cluster[3].kill()
    assert listed(node, topic)["offsets"] is None
    cluster.wait_for(topic, 1, leader_id=-1)
    cluster.wait_for(topic, 1, seen_by=2, leader_id=-1)
    recoverable = b"unknown, since 1 partition cannot be seen; at least 3 records"
    assert recoverable in cli("topic", "describe", trimmed)
    assert cli.json("group", "describe", "g")["lag"] is None
    assert b"lag unknown" in cli("group", "describe", "g")
    assert b" ? " in cli("group", "list")
    for group in node.get("/v1/group?name=g"), *node.get("/v1/groups")["groups"]:
        assert (group["lag"], group["unknown_partitions"]) == (None, 1)
    assert list(map(math.isnan, lag_metric())) == [True]
    assert node.get("/v1/topics/t/export")["lag_records"] is None
    assert b" ? " in cli("export", "status")
    assert "t-1" in cli.error("flush")
    assert node.partition(topic)["tiered_end_offset"] == len(EVENTS)
    assert b"Not yet uploaded  UNKNOWN" in cli("status")

    cluster.start([3]).wait_whole()
    wait_until(lambda: listed(node, topic)["offsets"] == 20, "the total to be known again")


def test_without_a_controller_no_other_node_is_called_live(new_cluster):
    cluster = new_cluster().start().wait_whole()
    topic, node = cluster.create_topic("t", [[1, 2, 3]]), cluster[1]
    for number in (2, 3):
        cluster.signal(number, signal.SIGSTOP)
    wait_until(lambda: node.get("/v1/nodes")["controller"] is None, "the controller to be missed")

    status, cli = node.get("/v1/nodes"), Cli(node.address)
    assert [it["state"] for it in status["nodes"]] == ["live", "unknown", "unknown"]
    assert (status["leaderless_partitions"], status["under_replicated_partitions"]) == (None, None)
    assert listed(node, topic)["under_replicated_partitions"] is None
    assert b"every replica in sync" not in cli("cluster", "status")
    assert b"Controller        NONE" in cli("status")
    assert b"no controller" in cli.run("topic", "describe", topic).stderr
    for name in ("live_nodes", "leaderless_partitions", "under_replicated_partitions"):
        assert math.isnan(node.metric(f"tierlog_{name}")), name

    for number in (2, 3):
        cluster.signal(number, signal.SIGCONT)
    cluster.wait_whole()
    wait_until(lambda: b"Controller" not in cli("status"), "a controller")
