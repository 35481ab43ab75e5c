"""Large uploads go unsigned only to a store that is shown to check their checksums."""

import pytest

from harness.events import blobs

LARGE = list(blobs(9))


def upload_and_replay(server, bucket):
    topic = server.raw.create_topic()
    server.raw.append(topic, LARGE, per_batch=32)
    server.offload(topic)
    assert server.raw.read(topic) == LARGE
    assert bucket.keys("probe/") == []
    head = bucket.s3.head_object(
        Bucket=bucket.name, Key=bucket.keys("topics/", ".log")[0], ChecksumMode="ENABLED"
    )
    return "x-amz-checksum-crc64nvme" in head["ResponseMetadata"]["HTTPHeaders"]


def test_minio_gets_checksums(server, bucket, minio):
    if minio.kind == "moto":
        pytest.skip("moto does not check checksums")
    assert upload_and_replay(server, bucket)


def test_a_store_that_refuses_them_gets_signed_payloads(proxied, proxy, bucket):
    server = proxied()
    proxy.fail("PUT", "^probe/", status=400)
    assert not upload_and_replay(server, bucket)
    assert "signed with SHA-256" in server.logs()
