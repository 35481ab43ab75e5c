"""What an owner acknowledged after its last upload, when a restore has fenced it."""

import json

from harness import tools
from harness.events import events
from harness.raw import checked
from harness.transactions import Producer

EVENTS = list(events(100))
LATER = list(events(40, seed=1))
OTHER = list(events(7, seed=2))


def command(old, new, *flags):
    dirs = [f"--data-dir={path}" for path in old.data_dirs]
    return ["salvage", *dirs, "--server", new.address, *flags]


def salvage(old, new, *flags):
    return json.loads(tools.output(*command(old, new, "--json", *flags)))


def with_history(server, **options):
    topic = server.raw.create_topic(**options)
    server.raw.append(topic, EVENTS)
    server.flush()
    return topic


def test_a_deposed_owner_counts_its_records_and_one_command_copies_them(new_server, bucket, proxy):
    old = new_server(bucket=bucket.via(proxy.endpoint), data_dirs=2).start()
    local = old.raw.create_topic({"remote.storage.enable": "false"})
    topic = with_history(old, partitions=2)
    proxy.stop()
    new = new_server(args=["--restore"]).start()
    new.raw.append(topic, EVENTS)
    new.flush()

    old.raw.append(topic, LATER)
    old.raw.append(local, OTHER)
    producer = Producer(old.raw, "writer").init()
    for end in (producer.abort, producer.commit, producer.abort, lambda: None):
        producer.write(topic, OTHER, partition=1)
        end()
    old.raw.append(topic, LATER, 1)
    lines = old.directory / "lines"
    lines.write_text("key:value\n")
    flags = ["--key-separator=:", "--header=trace=1", "--server", old.address]
    tools.output("produce", "unheard-of", lines, *flags)
    original = tools.output("consume", "unheard-of", "--json", "--server", old.address)
    assert "another process is using it" in tools.error_message(*command(old, new))
    proxy.start()

    total = 2 * len(LATER) + 2 * len(OTHER) + 1
    for reason in (old.failure(), old.failed_start()):
        assert f" {total} acknowledged records" in reason and "tierlog salvage --data-dir" in reason
    disk = old.disk_contents()
    assert salvage(old, new, "--dry-run")["records"] == total
    assert "choose it with --topic" in tools.error_message(*command(old, new, "--to-topic=all"))
    report = salvage(old, new)
    assert (report["records"], report["copied_records"]) == (total, total)
    assert sum(row["uncommitted_records"] for row in report["topics"]) == len(OTHER)
    assert f"earlier runs had copied {total}" in tools.output(*command(old, new))

    copies = [new.raw.read(f"{topic}.salvaged", partition=index) for index in range(2)]
    assert copies == [LATER, OTHER + LATER] and new.raw.read(f"{local}.salvaged") == OTHER
    copy = tools.output("consume", "unheard-of.salvaged", "--json", "--server", new.address)
    assert "trace" in copy and copy.replace(".salvaged", "") == original
    salvage(old, new, "--topic", topic, "--to-topic", topic)
    assert new.raw.read(topic) == EVENTS + EVENTS + LATER
    assert old.disk_contents() == disk


def test_an_upload_that_the_disk_never_heard_of_is_not_copied_again(server, new_server):
    topic = with_history(server)
    server.raw.append(topic, LATER)
    server.kill()
    (server.partition_dir(topic) / "tier.state").unlink()
    new = new_server(args=["--restore"]).start()
    assert f" {len(LATER)} acknowledged records" in server.failed_start()
    salvage(server, new)
    assert new.raw.read(f"{topic}.salvaged") == LATER


def test_records_are_found_after_the_restored_service_has_deleted_their_offsets(server, new_server):
    topic = with_history(server)
    server.raw.append(topic, LATER)
    server.kill()
    new = new_server(args=["--restore"]).start()
    new.raw.append(topic, EVENTS)
    checked(new.raw.delete_records(topic, 200))
    salvage(server, new)
    assert new.raw.read(f"{topic}.salvaged") == LATER


def test_records_that_only_the_write_ahead_log_has_kept_are_copied(server, new_server):
    topic = with_history(server)
    server.raw.append(topic, OTHER[:1])
    segment = server.segment_files(topic)[-1]
    synced = segment.read_bytes()
    server.raw.append(topic, OTHER[1:])
    server.kill()
    segment.write_bytes(synced)
    new = new_server(args=["--restore"]).start()
    assert salvage(server, new)["copied_records"] == len(OTHER)
    assert new.raw.read(f"{topic}.salvaged") == OTHER


def test_damage_is_named_after_what_precedes_it_is_copied(server, new_server, tmp_path):
    topic = with_history(server)
    server.raw.append(topic, LATER)
    server.raw.append(topic, OTHER, per_batch=len(OTHER))
    server.kill()
    for wal in server.wal_files():  # It would mend the damage.
        wal.unlink()
    new = new_server(args=["--restore"]).start()
    segment = server.segment_files(topic)[-1]
    data = segment.read_bytes()
    segment.write_bytes(data[:-5] + bytes([data[-5] ^ 1]) + data[-4:])
    assert "may hold records" in server.failed_start()
    assert str(segment) in tools.error_message(*command(server, new))
    assert new.raw.read(f"{topic}.salvaged") == LATER
    segment.write_bytes(data + data[:30])
    assert salvage(server, new)["copied_records"] == len(OTHER)
    assert new.raw.read(f"{topic}.salvaged") == LATER + OTHER

    assert "no topic typo" in tools.error_message(*command(server, new, "--topic=typo"))
    assert "correct --data-dir" in tools.error_message("salvage", "--data-dir", tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_each_node_of_a_cluster_gives_what_no_other_has_given(new_cluster, new_server):
    cluster = new_cluster({"broker.session.timeout.ms": 30_000}, size=2).start().wait_whole()
    topic = cluster.create_topic("t", [[1, 2], [2, 1]])
    cluster[1].flush()
    cluster.raw.append(topic, LATER, 0)
    cluster.raw.append(topic, OTHER, 1)
    cluster.kill()
    new = new_server(args=["--restore"]).start()
    total = len(LATER + OTHER)
    for number, copied in ((1, total), (2, 0)):
        reason = cluster[number].failed_start()
        assert f" {total} acknowledged records" in reason and "on each other node" in reason
        assert salvage(cluster[number], new)["copied_records"] == copied
    assert [new.raw.read("t.salvaged", partition=index) for index in range(2)] == [LATER, OTHER]
