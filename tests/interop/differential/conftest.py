"""The two servers, which all scenarios share."""

from collections.abc import Iterator

import pytest

from harness.kafka import Kafka
from harness.minio import Minio
from harness.server import Tierlog

from .lab import KAFKA_SETTINGS, SETTINGS, Lab


@pytest.fixture(scope="session")
def apache_kafka(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Kafka]:
    with Kafka(tmp_path_factory.mktemp("kafka"), KAFKA_SETTINGS) as kafka:
        yield kafka


@pytest.fixture(scope="module")
def lab(
    apache_kafka: Kafka, minio: Minio, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Lab]:
    with Tierlog(tmp_path_factory.mktemp("tierlog"), minio.bucket(), SETTINGS) as server:
        yield Lab(apache_kafka.address, server.address)
        assert "panicked" not in server.logs()
