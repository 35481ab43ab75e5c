"""Server-side encryption, and the limits on upload and cold reads."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from harness.events import blobs, events
from harness.minio import KMS_KEY

UPLOAD = "remote.log.manager.copy.max.bytes.per.second"
COLD_READ = "remote.log.manager.fetch.max.bytes.per.second"
SSE, KEY_ID = "bucket.s3.sse", "bucket.s3.sse.kms.key.id"


@pytest.mark.parametrize("settings", [{SSE: "AES256"}, {SSE: "aws:kms", KEY_ID: KMS_KEY}])
def test_every_object_is_encrypted_and_reads_back(new_server, bucket, settings):
    server, written = new_server(settings).start(), list(blobs(9))
    topic = server.raw.create_topic({"export.enable": "true"})
    server.raw.append(topic, written, per_batch=32)
    server.post(f"/v1/topics/{topic}/export")
    server.offload(topic)
    assert server.raw.read(topic) == written
    server.raw.append(topic, written[:1])
    server.stop()

    keys = bucket.keys()
    assert {key.split("/")[0] for key in keys} == {"meta", "points", "tails", "topics", "export"}
    for key in keys:
        head = bucket.s3.head_object(Bucket=bucket.name, Key=key)
        assert head["ServerSideEncryption"] == settings[SSE], key
        assert head.get("SSEKMSKeyId", "").endswith(settings.get(KEY_ID, "")), key


def test_a_key_that_the_store_lacks_stops_the_first_start(new_server, minio, bucket):
    if minio.kind == "moto":
        pytest.skip("moto accepts any key")
    assert bucket.url in new_server({SSE: "aws:kms", KEY_ID: "another"}).failed_start()
    assert bucket.keys() == []


def test_encryption_that_would_not_happen_is_refused(new_server):
    assert "only with an s3:// bucket" in new_server({SSE: "AES256"}, bucket=None).failed_start()
    assert "needs bucket.s3.sse=aws:kms" in new_server({KEY_ID: KMS_KEY}).failed_start()


def alter(server, name, value):
    entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("broker", "1", incremental_configs=[entry])
    admin = AdminClient({"bootstrap.servers": server.address})
    admin.incremental_alter_configs([resource])[resource].result(30)


def test_uploads_wait_for_their_limit_until_it_is_lifted(new_server):
    server, written = new_server({UPLOAD: 1}).start(), list(events(600))
    topic = server.raw.create_topic({"segment.bytes": 16384})
    # The first upload, a tail, starts at once, and its time then holds back the rest.
    server.raw.append(topic, written)
    with ThreadPoolExecutor() as pool:
        flush = pool.submit(server.post, f"/v1/topics/{topic}/flush")
        with pytest.raises(TimeoutError):
            flush.result(0.5)
        assert server.partition(topic)["tiered_segments"] == 0
        assert server.raw.read(topic) == written
        alter(server, UPLOAD, 1 << 40)
        flush.result(60)
    assert server.partition(topic)["tiered_end_offset"] == len(written)


def test_a_replay_is_no_faster_than_its_limit(new_server):
    rate = 4 << 20
    server, written = new_server({COLD_READ: rate}).start(), list(blobs(6))
    topic = server.raw.create_topic()
    server.raw.append(topic, written, per_batch=8)
    server.offload(topic)
    began = time.monotonic()
    assert server.raw.read(topic) == written
    # The last request, of at most 2 MiB here, need not wait for its own time.
    assert time.monotonic() - began >= (server.partition(topic)["tiered_bytes"] - (2 << 20)) / rate
